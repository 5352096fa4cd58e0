"""The derivative of a supremum that may lie on a kink, as one over a ReLU network or another maximum often does."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jgnnlimit._core.program import with_rows
from jgnnlimit._core.smoothness import has_kink
from jgnnlimit._core.traced import Code
from jgnnlimit._distributions.base import Atomic
from jgnnlimit._graphs.kernels import kernel_code
from jgnnlimit._limits.solution import Query
from jgnnlimit._limits.suprema.below import Below, is_max, messages_at
from jgnnlimit._limits.suprema.cutting_planes import mixture, within
from jgnnlimit._limits.suprema.support import search_dim
from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions.offers import BuiltIn, is_ball, offers
from jgnnlimit._reductions.tiles import map_tiles

_MOST_PIECES = 1 << 15  # For one target, in the lowest layer.
_MOST_DIMENSIONS = 12  # The work for one peak grows like their fourth power.
_PEAKS_AT_ONCE = 1 << 14


def unknown_derivative(where: str = "for a maximum over samples, or over a mesh above the first layer") -> ValueError:
    return ValueError(
        "this derivative of the limit could be wrong: a supremum may lie on a kink, such as that of a ReLU or of a "
        f"maximum below it, and the term from that is not computed {where}. Use a smooth function or PowerMean, or "
        "differentiate the network on drawn graphs"
    )


def has_kinks(below: Below, *further: Code | None) -> bool:
    """Whether what a point sends, or one of the `further` functions, has a kink. It raises if that is out of reach."""
    model, program = below.model, below.solution.program
    if offers(model.distribution, Atomic) and model.noise is None:
        return False
    steps = [step for step in below.solution.steps_at_node(below.sent) if step.output in program.per_node]
    operations = [step.operation for step in steps]
    # A mean keeps a kink that its message has at the same place for many neighbours.
    codes = [each if isinstance(each, Code) else each.message if each.kind == "mean" else None for each in operations]
    if not (any(map(is_max, steps)) or any(map(has_kink, filter(None, [*codes, *further])))):
        return False
    if is_ball(model.kernel) and not program.precedes_neighbors(below.sent):
        raise unknown_derivative("above a layer of balls")  # Such a layer has no slope in its target.
    # Each max layer evaluates the one below it at dim + 1 points for each of its channels.
    lower = [step for step in program.steps if is_max(step) and step.output <= below.sent]
    widths = {step.layer: step.operation.width for step in lower if not step.operation.is_pooling}
    dim = search_dim(model) or model.distribution.dim
    if math.prod((dim + 1) * width for width in widths.values()) > _MOST_PIECES:
        raise unknown_derivative("above so many max layers of this width")
    if dim > _MOST_DIMENSIONS:
        raise unknown_derivative(f"in over {_MOST_DIMENSIONS} dimensions of latents and noise")
    return True


def refused(highest: Array, output: Below) -> Array:
    if has_kinks(output):
        raise unknown_derivative()
    return highest


def of_maxima(best: Array, pool: Any, query: Query, below: Below) -> Array:
    """A `Pool`'s maxima, as mixtures of the smooth pieces that meet at their maximisers."""
    model = below.model
    # The only kink of a built-in kernel is at y = x, which a pool tries by itself.
    may_add_kinks = query.connectivity.weights == "kernel" and not offers(model.kernel, BuiltIn)
    kernel = kernel_code(model.kernel, model.distribution.dim) if may_add_kinks else None
    return _mixtures(best, pool, query, below) if has_kinks(below, query.aggregation.message, kernel) else best


@jax.jit
def _mixtures(best: Array, pool: Any, query: Query, below: Below) -> Array:
    query = query.with_equal_rows()

    def objective(inputs: PyTree, places: Array, in_climb: bool) -> Array:
        query, below, x, own = inputs
        if in_climb:
            query = query._replace(aggregation=query.aggregation.with_true_slope)
        points = pool.at(below.model, places)
        sent = below.sent_at(points, nesting=max(below.nesting - 1, 0), in_climb=in_climb, follows_kinks=not in_climb)
        return messages_at(query, x, own, points, sent)

    def tile(rows: PyTree) -> Array:
        x, own, corners, best = rows

        def is_heard(places: Array) -> Array:
            points, targets = pool.at(below.model, places), with_rows(x, len(places))
            pair = query.connectivity.to_measure(x, x, jnp.ones(len(x))).pair
            weights, presence = jax.vmap(lambda x, y: pair((x, None), (y, None)))(targets, points.latents)
            return (points.masses > 0) & (weights * presence != 0)

        corners = within(corners.reshape(-1, *corners.shape[2:]), is_heard)
        found = mixture(objective, (query, below, x, own), corners, is_rough=below.has_maxima)
        at_peak, mixed = (values.reshape(best.shape).astype(best.dtype) for values in found)
        # The maximum is not at the peak if there is no neighbour, or if a point outside a ball offers more.
        return jnp.where(at_peak >= best - 0.01 * jnp.abs(best) - 1e-6, mixed, best)

    rows = query.targets, query.aggregation.own_rows(query.operands), pool.around_peaks(query, below), best
    return map_tiles(tile, rows, max(_PEAKS_AT_ONCE // best.shape[1], 1))
