"""The paper's assumptions, measured for any layer.

The layer is evaluated at a few points of the support, on neighbourhoods whose nodes lie at those same points. The
bounded difference is the range of the output as one neighbour moves over the points, and the Lipschitz constants are
norms of its Jacobian. The bias is a Monte Carlo mean over random neighbourhoods.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgnnlimit import _checks
from jgnnlimit._core.program import Program, Step
from jgnnlimit._distributions.base import Cube
from jgnnlimit._graphs.kernels import gram
from jgnnlimit._layers.forward import Signal
from jgnnlimit._layers.network import MPGNN, LayerLike
from jgnnlimit._limits.limit import limit
from jgnnlimit._limits.suprema.support import cover, place
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._pytree import as_pytree
from jgnnlimit._reductions.dense import DenseEdges
from jgnnlimit._reductions.edges import Edges
from jgnnlimit._reductions.offers import offers
from jgnnlimit._study.result import fit_slope, rounding_floor
from jgnnlimit._study.run import check_sizes
from jgnnlimit._theory.counterpart import draw_neighbors, on_multiset, on_sample, program_for, single_layer
from jgnnlimit._theory.coverage import check_weighted, has_tails

_POINTS = 16  # Where the layer is evaluated, and the places that one neighbour is moved to.


@dataclasses.dataclass(frozen=True)
class Assumptions:
    """Estimates from below, found by search, with one value for each of `sizes`.

    - `bounded_differences` (D_n, Definition 6.1) and `difference_slope`, its log-log slope at the largest sizes.
    - `bias` (a_{n-1}, eq. 14), its `bias_error`, and `bias_slope`, which is NaN where the bias is within that error.
    - `own_lipschitz` (μ) and `multiset_lipschitz` (λ) of Assumption 6.1.
    - `corollary_applies`: whether D_n = o(1/√(n ln n)) and a_n → 0 look true, as Corollary 6.1.1 asks.
    """

    sizes: np.ndarray
    bounded_differences: np.ndarray
    difference_slope: float
    bias: np.ndarray
    bias_error: np.ndarray
    bias_slope: float
    own_lipschitz: np.ndarray
    multiset_lipschitz: np.ndarray
    corollary_applies: bool


def measure_assumptions(
    layer: MPGNN | LayerLike,
    model: RandomGraphModel,
    signal: Signal,
    key: Array,
    *,
    sizes: Sequence[int] = (65, 257, 1025),
    draws: int = 2048,
) -> Assumptions:
    """Measure D_n, a_n, μ and λ of one layer on `signal`, and fit how they scale with n.

    They are suprema, and a search finds them only from below. The bias is averaged over `draws` neighbourhoods. In a
    ratio, D_n falls only once n is well above the largest weight over the smallest, so a narrow kernel or sharp
    attention needs larger `sizes`. For a deeper layer, pass the limit of the layers below as the signal.
    """
    net, model, signal = single_layer(layer), check_weighted(model, "measure_assumptions"), as_pytree(signal, "signal")
    if model.noise is not None or has_tails(model.distribution):
        kind = "a Normal distribution" if model.noise is None else "noise"
        raise ValueError(f"measure_assumptions searches the paper's model, on a compact space, and not one with {kind}")
    ns, draws = np.array(sorted(check_sizes(sizes, model))), _checks.integer(draws, "draws", minimum=64)
    if len(ns) < 2:
        raise ValueError("sizes must hold at least two sizes, to fit a slope")
    points_key, search_key, bias_key = jax.random.split(key, 3)
    x = model.distribution.sample(points_key, _POINTS)
    if offers(model.distribution, Cube):  # Extremes are most often on the boundary.
        covering = place(model, cover(model.distribution.cube_dim, _POINTS))
        x = jnp.where(covering.masses[:, None] > 0, covering.latents, x)  # A point outside the support has no mass.
    traced, features = model.traced(_POINTS), _checks.on_rows(signal, x, "signal")
    weights, counts = gram(traced.kernel, x, x).astype(x.dtype), (ns - 1).tolist()

    def varying(x: Array) -> Array:
        """A stand-in for the signal. The search moves each node's features, so they must not trace as a constant."""
        return jnp.full_like(features[0], x[0])

    found = [
        _search(program_for(net, traced, as_pytree(varying, "signal"), m), features, weights, search_key, m)
        for m in counts
    ]
    differences, own, multiset = np.array(found).T
    try:
        bias, error = _bias(net, model, signal, x, bias_key, ns, draws)
    except ValueError as cause:
        if "has no limit" not in str(cause):
            raise
        bias, error = np.full(len(ns), np.inf), np.zeros(len(ns))
    significant = np.isfinite(bias) & (bias > error)
    bias_slope = float(fit_slope(ns[significant] - 1, bias[significant])) if significant.sum() >= 2 else np.nan
    # A sequence counts as tending to 0 if its log-log slope is below -0.05. So does a bias with a slope of NaN.
    shrinks = not differences.any() or fit_slope(ns[-2:] - 1, (differences * np.sqrt(ns * np.log(ns)))[-2:]) < -0.05
    applies = bool(shrinks and np.isfinite(bias).all() and not bias_slope > -0.05)
    slope = float(fit_slope(ns[-2:] - 1, differences[-2:]))
    return Assumptions(ns, differences, slope, bias, error, bias_slope, own, multiset, applies)


@functools.partial(jax.jit, static_argnames="count")
def _search(program: Program, features: Array, weights: Array, key: Array, count: int) -> Array:
    """D_n, μ and λ over neighbourhoods of `count` nodes that lie at one point, at two, or at random ones."""
    # A neighbourhood is a row of `count` indices into the points.
    each_point = jnp.arange(len(features))[:, None]
    scattered = jax.random.randint(key, (len(features), count), 0, len(features))
    halves = jnp.where(jnp.arange(count) % 2, each_point, scattered[:, :1])
    neighborhoods = jnp.concatenate([jnp.broadcast_to(each_point, scattered.shape), halves, scattered])

    def F(own: Array, others: Array, weights: Array) -> Array:
        """The paper's F: the layer's output for the features `own` and the multiset of the `others`."""

        def edges(step: Step) -> Edges:
            return DenseEdges(weights if step.operation.weighted else 1 + 0 * weights, jnp.ones(weights.shape, bool))

        return on_multiset(program, edges, {program.outputs[0]: own}, {program.outputs[0]: others}, len(others))

    def measure(neighborhood: Array) -> Array:
        def with_last_at(point: Array) -> Array:
            moved = neighborhood.at[-1].set(point)
            return F(features, features[moved], weights[:, moved])

        def lipschitz_constants(own: Array, own_weights: Array) -> Array:
            """μ and λ at one node. The Jacobian by features has the axes (output, neighbour, channel)."""
            differentiate = jax.jacrev(lambda u, z, w: F(u[None], z, w[None])[0], (0, 1, 2))
            jacobians = differentiate(own, features[neighborhood], own_weights)
            by_own, by_features, by_weights = map(jnp.abs, jacobians)
            # Each neighbour may spend its distance ‖Δz‖∞ + |Δw| on its features or on its weight.
            return jnp.stack([by_own.sum(1).max(), jnp.maximum(by_features.sum(2), by_weights).sum(1).max()])

        outputs = jax.vmap(with_last_at)(each_point[:, 0])
        ranges, floors = jnp.ptp(outputs, 0), rounding_floor(outputs.dtype.name, jnp.abs(outputs).max(0))
        difference = jnp.where(ranges <= floors, 0, ranges).max()
        return jnp.append(difference, jax.vmap(lipschitz_constants)(features, weights[:, neighborhood]).max(0))

    return lax.map(measure, neighborhoods).max(0)


def _bias(
    net: MPGNN, model: RandomGraphModel, signal: Signal, x: Array, key: Array, ns: np.ndarray, draws: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each size, the largest bias at the points x, and a margin of four standard errors plus the limit's error."""
    lim = limit(net, model, signal)
    exact, own_error = np.asarray(lim(x), float), float(lim.error(x))
    only_means = not (lim.program.uses("max") or lim.program.uses("apply"))
    bias, error = [], []
    for n in ns:
        count, group = int(n) - 1, draws // 16  # `_grouped` draws 16 groups, each of `group` neighbourhoods.
        traced = model.traced(group * count)
        programs = [program_for(net, traced, signal, size) for size in (count, group * count)]
        means, unions = (np.asarray(a, float) for a in _grouped(*programs, traced, x, key, count, group))
        # In a layer of means, the output on a group's union has nearly the sampling error of the group's mean output,
        # so it serves as a control variate. Such a bias falls like 1 / n, so the union keeps 1 / group of it.
        gaps = (means - unions) / (1 - 1 / group) if only_means else means - exact
        bias.append(np.abs(gaps.mean(0)).max())
        error.append(4 * gaps.std(0, ddof=1).max() / np.sqrt(len(gaps)) + own_error)
    return np.array(bias), np.array(error)


@functools.partial(jax.jit, static_argnames=("count", "group"))
def _grouped(
    on_part: Program, on_union: Program, model: RandomGraphModel, x: Array, key: Array, count: int, group: int
) -> tuple[Array, Array]:
    """For 16 groups of neighbourhoods: the mean output, and the output on their union."""

    def one(key: Array) -> tuple[Array, Array]:
        union = draw_neighbors(model, key, group * count)
        parts = jax.tree.map(lambda rows: rows.reshape(group, count, -1), union)
        means = jax.vmap(functools.partial(on_sample, on_part, model, x))(*parts).mean(0)
        return means, on_sample(on_union, model, x, *union)

    return lax.map(one, jax.random.split(key, 16))
