"""How large must a graph be?

Each method inverts an error as a function of n. The bound is inverted by bisection. The prediction falls like 1 / √n on
a weighted graph, which gives n directly, and under Bernoulli edges it is inverted by the secant method. The simulation
has its own file.
"""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Literal, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray

from jgnnlimit import _checks
from jgnnlimit._graphs.kernels import gram
from jgnnlimit._limits.api import check_classes
from jgnnlimit._limits.base import Limit, Readout, check_readout, rounding
from jgnnlimit._limits.local_limit import LocalLimit
from jgnnlimit._limits.model_limit import ModelLimit
from jgnnlimit._limits.rules import Rule
from jgnnlimit._limits.support import cube_dim
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._models.neighbor_sampling import NeighborSampling
from jgnnlimit._progress import progress_bar
from jgnnlimit.theory._bound.aggregations import TooFewNodes
from jgnnlimit.theory._bound.constants import Constants
from jgnnlimit.theory._bound.proof import prove
from jgnnlimit.theory._coverage import SIMULATE, has_tails, model_of
from jgnnlimit.theory._paper import VolumeRetention
from jgnnlimit.theory._predict.prediction import LEAST_DEGREE, Prediction, check_predictable, predict
from jgnnlimit.theory._size_search.result import Size
from jgnnlimit.theory._size_search.simulation import cannot_tell, simulated_size
from jgnnlimit.theory._size_search.trials import Target

_LARGEST = 10**100
# Under Bernoulli edges n enters float32, so the search stops here.
_LARGEST_PREDICTED = 1e30
# A graph of _TYPICAL_NODES nodes is too small to hold outliers. They are taken to set the MAE if the size found is
# _OUTLIER_FACTOR times above the size that is extrapolated from that graph.
_TYPICAL_NODES = 32
_OUTLIER_FACTOR = 1.5
_OUTLIERS = (
    "rare nodes in the tail of P may set the MAE, and the prediction describes those poorly, so more graphs than rho "
    f"may fail at this size; {SIMULATE}"
)


class Options(TypedDict, total=False):
    draws: int
    rule: Rule | None
    constants: Mapping[str, Constants] | None
    retention: VolumeRetention | None
    seconds: float
    largest: int
    progress: bool


_OPTIONS = {
    "prediction": {"draws", "rule", "progress"},
    "simulation": {"seconds", "largest", "progress"},
    "bound": {"constants", "retention"},
}


def required_size(
    lim: Limit,
    epsilon: float | None = None,
    *,
    rho: float = 0.05,
    method: Literal["prediction", "simulation", "bound"] = "prediction",
    key: PRNGKeyArray | None = None,
    readout: Readout | None = None,
    agreement: float | None = None,
    **options: Unpack[Options],
) -> Size:
    """The number of nodes from which the MAE is at most `epsilon` with probability 1 - `rho`.

    | `method` | serves | `options` |
    |---|---|---|
    | "prediction" | networks of means, at any size | `draws` and `rule`, as in `predict_mae`; `progress` |
    | "simulation" | every network and model | `seconds=60`, `largest=2**20`, `progress=True` |
    | "bound" | weighted graphs, with a proof; far larger | `constants` and `retention`, as in `mae_bound` |

    A simulation draws graphs of at most `largest` nodes, until the answer is sharp or about `seconds` have passed. If
    the time runs out, the same `key` may give another answer. It warns if it had to extrapolate, and refines a limit
    that is too coarse. An `agreement`, a `local_limit` and `NeighborSampling` have no prediction, and are always
    simulated. For the last, the size is a fan-out.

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
        An `int` with two fields. `basis` is "predicted", "measured", "extrapolated" or "proved". `interval` is a
        simulation's 95% interval, and otherwise None.

    Raises:
        ValueError: If the method does not cover the network or the model, or the error does not fall with n.

    Examples:
        >>> lim = jg.limit(jg.Conv(lambda z: z), jg.block_model(np.ones((2, 2))), lambda x: x)
        >>> n = jg.theory.required_size(lim, 0.01)
        >>> round(n, -4), n.basis
        (10000, 'predicted')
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
        raise ValueError(f'method must be "prediction", "simulation" or "bound", got {method!r}')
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
        raise ValueError(f'the {method} cannot resolve a tail of rho = {rho}; use method="bound"')
    key, shown = jax.random.key(0) if key is None else _checks.one_key(key), options.get("progress", True)
    if method == "simulation":
        return simulated_size(lim, target, key, options.get("seconds", 60), options.get("largest", 1 << 20), shown)
    draws = options.get("draws", max(1000, math.ceil(20 / rho)))  # At least 20 draws then lie beyond the quantile.
    with progress_bar(None, shown=shown) as advance:
        n = _predicted_size(check_predictable(lim, readout), target, key, draws, options.get("rule"), advance)
    return Size(n, basis="predicted")


def _predicted_size(
    lim: ModelLimit, target: Target, key: Array, draws: int, rule: Rule | None, advance: Callable[[float, str], None]
) -> int:
    epsilon, rho, readout = target.tolerance, target.rho, target.readout
    x, noise = lim.traced_model.draw_nodes(key, 64)
    if lim.notes and np.isinf(lim.error(x, noise)):
        raise cannot_tell(lim)
    floor = 8 * rounding(lim(x, noise))  # A value of √n MAE below this cannot be told from rounding.

    def quantile_at(n: int) -> tuple[float, Prediction]:
        """The 1 - rho quantile of the error on n nodes, and the prediction that it comes from."""
        advance(1, f"predicting at n = {n}")
        prediction = predict(lim, key, n, draws=draws, rule=rule, readout=readout)
        quantile = float(np.quantile(prediction.errors, 1 - rho))
        if not math.isfinite(quantile):
            raise ValueError(
                " ".join(["the prediction is NaN or infinite; check that the limit is finite.", *lim.notes])
            )
        if quantile * math.sqrt(n) <= floor:
            raise ValueError(
                "the predicted MAE is 0 to first order, which says nothing of rare blocks, kinks or higher orders; "
                f"{SIMULATE}"
            )
        return quantile, prediction

    # If P is unbounded, or known only from samples, the worst node may be an outlier. Pooling leaves no worst node.
    unbounded = has_tails(lim.model.distribution) or cube_dim(lim.model.distribution) is None
    may_be_outlier = unbounded and readout is None and lim.program.outputs[-1] in lim.program.per_node
    if lim.model.edges is not None:
        n = _size_for_bernoulli(quantile_at, epsilon, lim.model.smallest_size())
        if may_be_outlier:
            warnings.warn(_OUTLIERS, stacklevel=3)
        if readout is None and not _outgrows_logarithm(lim.model, n):
            warnings.warn(
                f"the mean degree does not outgrow ln n, so the MAE need not fall: n = {n} suffices, and larger graphs "
                "may not",
                stacklevel=3,
            )
        return n

    def size_from(n: int) -> int:
        """The size that suffices if the error falls like 1 / √n from its value at this n."""
        return max(math.ceil(n * (quantile_at(n)[0] / epsilon) ** 2), 2)

    # √n MAE changes slowly with n, so a second prediction, at the size that the first one gives, settles it.
    least = _well_connected(lim, x, rho)
    first_guess = min(size_from(max(least, 512)), 1 << 20)
    n = max(size_from(max(first_guess, least)), least)
    # If typical nodes set the MAE, the constant in front of 1 / √n is about the same in a graph that holds only those.
    if may_be_outlier and size_from(max(n, 512)) > _OUTLIER_FACTOR * size_from(_TYPICAL_NODES):
        warnings.warn(_OUTLIERS, stacklevel=3)
    return n


def _size_for_bernoulli(quantile_at: Callable[[int], tuple[float, Prediction]], epsilon: float, smallest: int) -> int:
    """The size at which the quantile is at most epsilon, and all nodes expect enough neighbours for the prediction.

    Both conditions are solved by secants in ln n, as the sparsity may fall with n in any way.
    """
    n, before = max(4096.0, smallest), None  # `before` holds the previous n and its shortfall.
    slopes = np.array([-1.0, -1.0])  # The slopes of the shortfall in ln n. These are the ones of a constant sparsity.
    for _ in range(12):
        quantile, prediction = quantile_at(math.ceil(n))
        degree = math.inf if prediction.least_degree is None else float(prediction.least_degree)
        # For each of the two conditions, the logarithm of the factor by which n is too small at a constant sparsity.
        shortfall = np.array([2 * math.log(quantile / epsilon), math.log(LEAST_DEGREE / min(degree, 1e30))])
        if before is not None:  # The clip keeps a noisy secant from stalling the search or turning it round.
            slopes = np.clip((shortfall - before[1]) / math.log(n / before[0]), -4, -0.05)
        steps = -shortfall / slopes
        before, n = (n, shortfall), max(n * math.exp(min(steps.max(), 12)), smallest)
        if abs(math.log(n / before[0])) < 0.1:
            if steps[1] > steps[0] and n > smallest:  # The degree sets the size, and the error does not.
                warnings.warn(
                    f"the prediction holds only from n = {math.ceil(n)}, where all nodes expect {LEAST_DEGREE} "
                    f"neighbours, and fewer nodes may do; {SIMULATE}",
                    stacklevel=4,
                )
            prediction.warn_if_not_normal(stacklevel=4)
            return math.ceil(n)
        if n > _LARGEST_PREDICTED:
            raise ValueError(f"the predicted MAE stays above epsilon, as degrees grow too slowly with n; {SIMULATE}")
    raise ValueError(f"the search for the size at which the predicted MAE is epsilon does not settle; {SIMULATE}")


def _outgrows_logarithm(model: RandomGraphModel, n: int) -> bool:
    """Whether the mean degree over ln n still grows between n and 1000 n."""
    assert model.edges is not None
    if not model.has_sparsity_at(1000 * n):
        return True
    here, beyond = (float(model.edges.at(size)) * size / math.log(size) for size in (n, 1000 * n))
    return beyond > 1.01 * here


def _well_connected(lim: ModelLimit, x: Array, rho: float) -> int:
    """The size from which every node has ln(n / rho) neighbours in effect, as the central limit theorem needs.

    The nodes looked at are the sample `x`, and the rule's points of least mass, which tend to be the worst connected.
    """
    nodes = lim.methods["mean"].points(lim.traced_model)
    points, masses = nodes.latents, nodes.latent_masses()
    if not has_tails(lim.model.distribution):  # A rule reaches further into a tail than any graph does.
        lightest = jnp.argsort(jnp.where(masses > 0, masses, 2))[: min(int((masses > 0).sum()), 64)]
        x = jnp.concatenate([x, points[lightest]])
    weights = np.asarray(gram(lim.traced_model.kernel, points, x), float)
    means, squares = np.asarray(masses) @ weights, np.asarray(masses) @ weights**2
    # Under the weights w, n nodes count as n E[w]² / E[w²] equal ones. This is Kish's effective sample size.
    share = (means[squares > 0] ** 2 / squares[squares > 0]).min(initial=1)
    return _smallest_sufficient(lambda n: n * share >= math.log(n / rho))


def _bound(
    lim: Limit, rho: float, constants: Mapping[str, Constants] | None, retention: VolumeRetention | None, n: int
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
