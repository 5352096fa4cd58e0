"""How large must a graph be? The bound, the prediction and the simulation each invert an error as a function of n."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Literal, TypedDict, Unpack

import jax
from jaxtyping import PRNGKeyArray

from jgnnlimit import _checks
from jgnnlimit._limits.distances import check_classes
from jgnnlimit._limits.limit import Limit
from jgnnlimit._limits.local_limit import LocalLimit
from jgnnlimit._limits.means.rules import Rule
from jgnnlimit._limits.setup import Setup
from jgnnlimit._limits.solver import Readout, check_readout
from jgnnlimit._models.neighbor_sampling import NeighborSampling
from jgnnlimit._progress import progress_bar
from jgnnlimit._sizing.predicted import Predictor, confirmed_size
from jgnnlimit._sizing.result import Size
from jgnnlimit._sizing.simulation import simulated_size
from jgnnlimit._sizing.trials import Clock, Target, Trials
from jgnnlimit._theory.bound.aggregations import TooFewNodes
from jgnnlimit._theory.bound.constants import Constants
from jgnnlimit._theory.bound.proof import prove
from jgnnlimit._theory.coverage import SIMULATE, model_of
from jgnnlimit._theory.paper import VolumeRetention
from jgnnlimit._theory.predict.prediction import check_predictable

_LARGEST = 10**100


class Options(TypedDict, total=False):
    draws: int
    rule: Rule | None
    constants: Mapping[str, Constants] | None
    retention: VolumeRetention | None
    seconds: float
    largest: int
    progress: bool


_OPTIONS = {
    "auto": {"draws", "rule", "seconds", "largest", "progress"},
    "prediction": {"draws", "rule", "progress"},
    "simulation": {"seconds", "largest", "progress"},
    "bound": {"constants", "retention"},
}


def required_size(
    lim: Limit | LocalLimit,
    epsilon: float | None = None,
    *,
    rho: float = 0.05,
    method: Literal["auto", "prediction", "simulation", "bound"] = "auto",
    key: PRNGKeyArray | None = None,
    readout: Readout | None = None,
    agreement: float | None = None,
    **options: Unpack[Options],
) -> Size:
    """The number of nodes from which the MAE is at most `epsilon` with probability 1 - `rho`.

    By default the answer is measured on drawn graphs. If those would be too large, it is predicted, and the prediction
    is checked on the largest graphs that are affordable.

    | `method` | serves | `options` |
    |---|---|---|
    | "auto" | every network and model | those of the next two |
    | "simulation" | the same, and never predicts | `seconds=60`, `largest=2**20`, `progress=True` |
    | "prediction" | networks of means; draws no graph | `draws` and `rule`, as in `predict_mae`; `progress` |
    | "bound" | weighted graphs, with a proof; far larger | `constants` and `retention`, as in `mae_bound` |

    Graphs of at most `largest` nodes are drawn until the answer is sharp, or about `seconds` have passed. What is
    affordable depends on the machine, so the same `key` may give another answer. An `agreement`, a `local_limit` and
    `NeighborSampling` have no prediction, and are always simulated. For the last, the size is a fan-out.

    Args:
        lim: The limit that graphs should be close to.
        epsilon: The largest error allowed, at any node and in any channel.
        rho: The share of graphs that may fail. Below 0.001 only the bound serves.
        method: See above.
        key: Decides the prediction's draws or the simulation's graphs; `jax.random.key(0)` by default.
        readout: With "mean" or "max", the error of the output pooled over the nodes takes the place of the MAE.
        agreement: In place of `epsilon`, the least share of nodes whose class is the limit's; see `jg.agreement`.
        **options: See above.

    Returns:
        An `int` with three fields. `basis` is "measured", "predicted" or "proved". If measured, `interval` holds the
        least size that suffices. If predicted, `checked` is the size of the graphs that bore the prediction out.

    Raises:
        ValueError: If no size is shown to suffice in the time given, or the method does not cover the set-up.

    Examples:
        >>> lim = jg.limit(jg.Conv(lambda z: z), jg.block_model(np.ones((2, 2))), lambda x: x)
        >>> n = jg.theory.required_size(lim, 0.001, largest=1024)
        >>> round(n, -6), n.basis, n.checked
        (1000000, 'predicted', 1024)
    """
    if (epsilon is None) == (agreement is None):
        raise TypeError("required_size takes either epsilon or agreement")
    model, rho = model_of(lim), _checks.probability(rho, "rho")
    if epsilon is not None:
        epsilon = float(_checks.positive(epsilon, "epsilon"))
    if agreement is not None:
        agreement = _checks.share(agreement, "agreement")
        check_classes(lim)
    if method == "prediction" and (agreement or isinstance(lim, LocalLimit) or isinstance(model, NeighborSampling)):
        method = "simulation"
    if method not in _OPTIONS:
        raise ValueError(f'method must be "auto", "prediction", "simulation" or "bound", got {method!r}')
    if unknown := sorted(set(options) - _OPTIONS[method]):
        raise TypeError(f'method="{method}" takes the options {sorted(_OPTIONS[method])}, not {unknown}')
    if not _checks.is_concrete(lim, key):
        raise TypeError("required_size runs on the host, outside jit, vmap and grad")
    readout = None if readout is None else check_readout(readout)
    target = Target(epsilon, agreement, rho, readout)
    if method == "bound":
        if agreement is not None:
            raise ValueError(f"the bound takes epsilon, and no agreement; {SIMULATE}")
        if readout is not None:
            raise ValueError(f'the bound takes no readout; end the network with View(..., "everyone"), or {SIMULATE}')
        bound = functools.partial(_bound, lim, rho, options.get("constants"), options.get("retention"))
        return Size(_smallest_sufficient(lambda n: bound(n) <= target.tolerance), basis="proved")
    if rho < 0.001:
        raise ValueError(f'draws cannot resolve a tail of rho = {rho}; use method="bound"')
    key = jax.random.key(0) if key is None else _checks.one_key(key)
    seconds, smallest = float(_checks.positive(options.get("seconds", 60), "seconds")), model.smallest_size()
    largest = _checks.integer(options.get("largest", 1 << 20), "largest", minimum=2, maximum=1 << 24)
    sizes = range(smallest, int(min(largest, model.full_size)) + 1)
    if not sizes and method != "prediction":
        raise ValueError(f"largest must be at least {smallest}, the model's smallest size, got {largest}")
    draws = options.get("draws", max(1000, math.ceil(20 / rho)))  # At least 20 draws then lie beyond the quantile.
    with progress_bar(None if method == "prediction" else seconds, shown=options.get("progress", True)) as advance:
        predictor = Predictor(lim, target, key, draws, options.get("rule"), advance)
        if method == "prediction":
            check_predictable(lim, readout)
            n, prediction = predictor.size(target.tolerance)
            prediction.check()
            return Size(n, basis="predicted")
        if method == "auto" and _has_prediction(lim, target):
            return confirmed_size(predictor, sizes, seconds)
        return simulated_size(Trials(lim, key, target, Clock(seconds, advance)), sizes)


def _has_prediction(lim: Setup, target: Target) -> bool:
    try:
        check_predictable(lim, target.readout)
    except ValueError:
        return False
    return target.agreement is None


def _bound(
    lim: Setup, rho: float, constants: Mapping[str, Constants] | None, retention: VolumeRetention | None, n: int
) -> float:
    try:
        return prove(lim, n, rho, constants, retention).error
    except TooFewNodes:
        return math.inf


def _smallest_sufficient(suffices: Callable[[int], bool]) -> int:
    """The smallest n that suffices, to a thousandth when it is large."""
    if not suffices(_LARGEST):
        raise ValueError(f"the bound stays above epsilon up to n = 10^100; {SIMULATE}")
    low, high = 1, _LARGEST
    while high - low > max(1, high // 1000):
        middle = max(math.isqrt(low * high), low + 1)
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high
