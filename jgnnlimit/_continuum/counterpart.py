"""The continuous counterpart of any layer, by the paper's Definition 5.1."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike

from jgnnlimit import _checks
from jgnnlimit._continuum.stages import edges_to_sample
from jgnnlimit._graphs.models import RandomGraphModel
from jgnnlimit._layers.network import MPGNN, apply_layer, as_network
from jgnnlimit._pytree import as_pytree
from jgnnlimit._reductions.neighborhood import Neighborhood


@struct.dataclass
class Counterpart:
    """An estimate of F_{P,m}: its `value` and `standard_error` at each point, and whether it `settles` as m grows."""

    value: Array
    standard_error: Array
    settles: Array


class SampleNeighborhood(Neighborhood):
    def _degrees(self) -> tuple[Array, Array]:
        raise ValueError("symmetric normalisation reads the neighbours' degrees, so it is no function of one multiset")


def single_layer(layer: Any) -> MPGNN:
    net = as_network(layer) if isinstance(layer, MPGNN) else MPGNN([layer])
    if len(net.layers) != 1:
        raise ValueError("layer must be one layer; for a deeper one, pass the limit of those below it as the signal")
    return net


def draw_neighbors(model: RandomGraphModel, signal: Any, key: Array, count: int) -> tuple[Array, Array, Array]:
    points = model.distribution.sample(key, count)
    tags = jax.random.bits(jax.random.fold_in(key, 2**31 - 1), (count, 2), "uint32")
    return points, _checks.on_rows(signal, points, "signal"), tags


def on_sample(net: MPGNN, model: RandomGraphModel, x: Array, own: Array, neighbors: tuple[Array, ...]) -> Array:
    points, features, tags = neighbors
    return apply_layer(net, 0, SampleNeighborhood(edges_to_sample(model, x, points, tags), own, features))


def counterpart(
    layer: Any,
    model: RandomGraphModel,
    signal: Any,
    x: ArrayLike,
    key: Array,
    *,
    neighbors: int = 1024,
    draws: int = 32,
) -> Counterpart:
    """Estimate F_{P,m}(x) = E F(f(x), {(f(X_k), W(x, X_k))}) from `draws` samples of m = `neighbors` neighbours.

    `x` has shape (points, dim). A layer with a limit depends, for large m, only on the neighbours' empirical measure,
    so listing each neighbour twice changes its output less and less. `settles` is False when that change does not
    shrink between m / 16 and m, as for a sum or a log-sum-exp.
    """
    x = _checks.matrix(x, "x", "(points, dim)")
    if x.shape[1] != model.distribution.dim:
        raise ValueError(f"x must have shape (points, {model.distribution.dim}), got {x.shape}")
    neighbors, draws = _checks.integer(neighbors, "neighbors", minimum=1), _checks.integer(draws, "draws", minimum=2)
    return _estimate(single_layer(layer), model, as_pytree(signal, "signal"), x, key, neighbors, draws)


@functools.partial(jax.jit, static_argnames=("count", "draws"))
def _estimate(net: MPGNN, model: Any, signal: Any, x: Array, key: Array, count: int, draws: int) -> Counterpart:
    own = _checks.on_rows(signal, x, "signal")

    def once(key: Array, count: int) -> tuple[Array, Array]:
        sample = draw_neighbors(model, signal, key, count)
        value = on_sample(net, model, x, own, sample)
        twice = on_sample(net, model, x, own, jax.tree.map(lambda a: jnp.concatenate([a, a]), sample))
        return value, jnp.abs(twice - value)

    keys = jax.random.split(key, draws)
    values, change = lax.map(lambda key: once(key, count), keys)
    _, earlier = lax.map(lambda key: once(key, max(count // 16, 1)), keys)
    rounding = 1000 * jnp.finfo(values.dtype).eps * jnp.abs(values).mean((0, 1))
    settles = change.mean((0, 1)) <= jnp.maximum(0.9 * earlier.mean((0, 1)), rounding)
    return Counterpart(values.mean(0), values.std(0, ddof=1) / draws**0.5, settles.all())
