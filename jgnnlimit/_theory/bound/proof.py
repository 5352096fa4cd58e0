"""A proved bound on the MAE. The proof is in docs/proof.md, whose notation this follows.

As in the paper's Theorems 6.1 and 6.2, it goes by induction over the layers, each of which gets an equal share of the
probability of failure. The features start with no error. Each layer carries the error of its input through its
functions by interval arithmetic, and adds that of sampling the neighbours.
"""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from jax import Array

from jgnnlimit import _checks
from jgnnlimit._distributions.base import Atomic
from jgnnlimit._layers.layers import Attention, Conv, MaxConv, MessageLayer, NormalizedConv, SymmetricConv
from jgnnlimit._layers.network import Layer
from jgnnlimit._layers.spectral import GraphFilter
from jgnnlimit._layers.wrappers import Update, View
from jgnnlimit._limits.limit import Limit
from jgnnlimit._limits.setup import Setup
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._reductions.offers import offers
from jgnnlimit._theory.bound.aggregations import Features, Setting, aggregate
from jgnnlimit._theory.bound.constants import Constants, KernelFacts, Prover, kernel_facts, support
from jgnnlimit._theory.bound.intervals import Interval, add, hull
from jgnnlimit._theory.coverage import SIMULATE, check_weighted, model_of
from jgnnlimit._theory.paper import VolumeRetention

# Up to this many atoms, a signal with noise is enclosed at each atom, which is tighter than on a box around them.
_MOST_ATOMS = 256


class Bound(NamedTuple):
    error: float
    without_sampling: float  # What the ranges alone give, at any n.


def mae_bound(
    lim: Limit,
    n: int,
    *,
    rho: float = 0.05,
    constants: Mapping[str, Constants] | None = None,
    retention: VolumeRetention | None = None,
) -> float:
    """A number that the MAE of a weighted graph of n nodes exceeds with probability at most `rho`.

    It covers `Conv`, `NormalizedConv`, `SymmetricConv`, `Attention`, `MaxConv` and `GraphFilter` in any order, also
    inside `Update` and `View`, against the exact limit. Ranges and Lipschitz constants come from interval arithmetic. A
    warning says if the bound is no better than the range of the outputs.

    Args:
        lim: The limit on a model without Bernoulli edges.
        n: The number of nodes.
        rho: The probability of failure.
        constants: What interval arithmetic cannot prove; an error names the entry to supply. Names are "signal",
            "kernel", "distribution" and "noise" (the boxes around their supports), and paths to a layer's functions,
            such as "layers[0].psi", "layers[0].logits" (which is ln c) or "layers[1].activation".
        retention: For max layers on a distribution that `volume_retention` does not know.

    Raises:
        ValueError: If a layer, the model or a missing constant leaves no proof, or n is so small that a node may be
            isolated.

    Examples:
        >>> lim = jg.limit(jg.Conv(lambda z: z), jg.block_model(np.ones((2, 2))), lambda x: x)
        >>> round(jg.theory.mae_bound(lim, 10_000), 3)
        0.025
    """
    bound = prove(lim, n, rho, constants, retention)
    if bound.error >= bound.without_sampling > 0:
        warnings.warn(
            f"at n = {n} the bound, {bound.error:.4g}, is only what the range of the outputs gives, and says nothing "
            f"of convergence; use predict_mae, or {SIMULATE}",
            stacklevel=2,
        )
    return bound.error


def prove(
    lim: Setup, n: int, rho: float, constants: Mapping[str, Constants] | None, retention: VolumeRetention | None
) -> Bound:
    """Do the work of `mae_bound`, and leave its warning to the caller."""
    model = check_weighted(model_of(lim), "mae_bound")
    n, rho = _checks.integer(n, "n", minimum=2), _checks.probability(rho, "rho")
    if not _checks.is_concrete(lim):
        raise TypeError("mae_bound runs on the host, outside jit, vmap and grad")
    # The proof reads the Python functions, so they must still be those from which the limit was traced.
    lim.trace_again()
    layers = {f"layers[{index}]": layer for index, layer in enumerate(lim.net.layers)}
    names = {"signal", "kernel", "distribution", "noise"}.union(*(_function_names(*named) for named in layers.items()))
    if unknown := set(constants or {}) - names:
        raise ValueError(f"constants has unknown names {sorted(unknown)}; the choices are {sorted(names)}")
    prover = Prover(constants or {})
    domain = support(model.distribution, prover, "distribution")
    kernel, underflow = kernel_facts(model, domain, prover), float(np.finfo(lim.point.dtype).tiny) ** 0.5
    setting = Setting(model, domain, kernel, model.self_loops, n, rho / len(layers), underflow, retention, prover)
    smooth = _signal(lim, model, domain, prover)
    no_error = smooth._replace(gap=np.zeros_like(smooth.gap))
    features = Features(error=no_error, smooth=smooth, worst=no_error)
    for name, layer in layers.items():
        features = _layer(name, layer, features, setting)
    return Bound(float(features.error.gap.max()), float(features.worst.gap.max()))


def _function_names(name: str, layer: Layer) -> set[str]:
    """The names under which a user may supply constants. A subclass is refused, as it may compute anything."""
    if type(layer) is Update or type(layer) is View:
        parts = ["own", "combine", "activation"] if type(layer) is Update else []
        return {f"{name}.{part}" for part in parts} | _function_names(f"{name}.layer", layer.layer)
    if type(layer) is GraphFilter:
        return set()
    if type(layer) not in (Conv, NormalizedConv, SymmetricConv, Attention, MaxConv):
        raise ValueError(f"mae_bound has no proof for {name}, a {type(layer).__name__}; use predict_mae, or {SIMULATE}")
    return {f"{name}.psi", f"{name}.logits"}


def _signal(lim: Setup, model: RandomGraphModel, domain: Interval, prover: Prover) -> Interval:
    """Enclose the signal, with its Lipschitz constant as the gap. On atoms that is infinite, as none is needed."""

    def signal(*point_and_noise: Array) -> Array:
        return _checks.floating(lim.signal(*point_and_noise))

    noise = [] if model.noise is None else [support(model.noise, prover, "noise")]
    if offers(model.distribution, Atomic) and "signal" not in prover.supplied:
        atoms = model.distribution.points
        if not noise:
            values = np.asarray(_checks.on_rows(lim.signal, atoms, "signal"), float)
            return Interval(values.min(0), values.max(0), np.full(values.shape[1], np.inf))
        if len(atoms) <= _MOST_ATOMS:
            return hull([prover.enclose("signal", functools.partial(signal, atom), *noise) for atom in atoms], np.inf)
    return prover.enclose("signal", signal, domain, *noise)


def _layer(name: str, layer: Layer, features: Features, setting: Setting) -> Features:
    """Carry the bounds on a layer's input to its output."""
    if isinstance(layer, View):
        return _layer(f"{name}.layer", layer.layer, features, _viewed(layer, setting))
    if isinstance(layer, MessageLayer):
        return aggregate(name, layer, features, setting)

    def through(part: str, function: Callable[..., Array], *inputs: Features) -> Features:
        """Carry the bounds through one of the functions that a layer applies at each node."""
        by_field = zip(*inputs, strict=True)  # The inputs' `error`, then their `smooth`, then their `worst`.
        out = Features(*(setting.prover.enclose(f"{name}.{part}", function, *arguments) for arguments in by_field))
        error, worst = (x._replace(gap=np.minimum(x.gap, x.high - x.low)) for x in (out.error, out.worst))
        setting.prover.require(error.gap, f"the Lipschitz constant or the range of {name}.{part}")
        return Features(error, out.smooth, worst)

    if isinstance(layer, GraphFilter):  # Each shift is a conv of its own, and they share the probability of failure.
        powers, shifts = [features], layer.taps.shape[0] - 1
        for _ in range(shifts):
            powers.append(aggregate(name, Conv(lambda z: z), powers[-1], setting._replace(rho=setting.rho / shifts)))
        return through("taps", layer.combine, *powers)
    assert isinstance(layer, Update)
    result = _layer(f"{name}.layer", layer.layer, features, setting)
    if layer.own is not None:
        result = Features(*map(add, result, through("own", layer.own, features)))
    if layer.combine is not None:
        result = through("combine", layer.combine, features, result)
    return result if layer.activation is None else through("activation", layer.activation, result)


def _viewed(layer: View, setting: Setting) -> Setting:
    """The setting inside a view. A bound with loops holds without them too, and "all_pairs" changes nothing here."""
    if layer.view == "everyone":
        return setting._replace(kernel=KernelFacts(low=1.0, high=1.0, lipschitz=0.0, degree=1.0), loops=True)
    return setting._replace(loops=setting.loops or layer.view == "loops")
