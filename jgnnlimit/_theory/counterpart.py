"""The continuous counterpart of any layer, by the paper's Definition 5.1."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike

from jgnnlimit import _checks
from jgnnlimit._core.aggregation import reduce_over
from jgnnlimit._core.program import LATENTS, Program, Step, Values, with_rows
from jgnnlimit._layers.forward import Signal, trace_for_nodes
from jgnnlimit._layers.network import MPGNN, LayerLike, as_network
from jgnnlimit._limits.points import Connectivity
from jgnnlimit._limits.status.settling import change_shrinks
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._pytree import as_pytree
from jgnnlimit._reductions.edges import Edges
from jgnnlimit._reductions.everyone import EveryoneEdges

_MOST_NEIGHBORS, _MOST_VALUES = 1 << 22, 1 << 24


@struct.dataclass
class Counterpart:
    """An estimate of F_{P,m}: its `value` and `standard_error` at each point, and whether it `settles` as m grows."""

    value: Array
    standard_error: Array
    settles: Array


def single_layer(layer: MPGNN | LayerLike) -> MPGNN:
    net = as_network(layer) if isinstance(layer, MPGNN) else MPGNN([layer])
    if len(net.layers) != 1:
        raise ValueError("layer must be one layer; for a deeper one, pass the limit of those below it as the signal")
    return net


def program_for(net: MPGNN, model: RandomGraphModel, signal: Signal, neighbors: int) -> Program:
    """The program of one layer that is given so many neighbours."""
    shapes = model.node_shapes()
    return trace_for_nodes(net, signal, shapes, shapes[0].dtype, lambda view: neighbors)


def draw_neighbors(model: RandomGraphModel, key: Array, count: int) -> tuple[Array, Array]:
    """Latent points, and the random tags that decide their Bernoulli edges, from the same keys as in `model.draw`."""
    return model.draw_nodes(key, count)[0], jax.random.bits(jax.random.fold_in(key, 2**31 - 1), (count, 2), "uint32")


def on_sample(program: Program, model: RandomGraphModel, x: Array, neighbors: Array, tags: Array) -> Array:
    """A one-layer program at the points x, each of which has the same sample of `neighbors`."""

    def edges(step: Step) -> Edges:
        return Connectivity(model, step.operation).to_sample(x, neighbors, tags)

    return on_multiset(program, edges, {LATENTS: x}, {LATENTS: neighbors}, len(neighbors))


def on_multiset(program: Program, edges: Callable[[Step], Edges], own: Values, others: Values, count: int) -> Array:
    """A one-layer program at the nodes with the values `own`, whose `count` neighbours have the values `others`."""

    def at_neighbors(step: Step, values: Values) -> Array:
        if not step.operation.is_pooling:
            raise ValueError(
                "symmetric normalisation reads the neighbours' degrees, so it is no function of one multiset"
            )
        return aggregate(step, values)

    def aggregate(step: Step, values: Values) -> Array:
        aggregation, operands = step.operation, [values[index] for index in step.inputs[1:]]
        if aggregation.view is not None:
            raise ValueError("a view reads other edges than the node's own, so it is no function of one multiset")
        sent = with_rows(program.run(step.inputs[:1], others, at_neighbors)[0], count)
        chosen = EveryoneEdges(1, jnp.ones(count)) if aggregation.is_pooling else edges(step)
        divisor = count if aggregation.reduce == "all_pairs" else 1
        with jax.default_matmul_precision("highest"):
            return reduce_over(chosen, aggregation, sent, operands) / divisor

    rows = len(next(iter(own.values())))
    return with_rows(program.run(program.outputs[-1:], own, aggregate, lambda step: step.inputs[1:])[0], rows)


def counterpart(
    layer: MPGNN | LayerLike,
    model: RandomGraphModel,
    signal: Signal,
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
    neighbors = _checks.integer(neighbors, "neighbors", minimum=1, maximum=_MOST_NEIGHBORS)
    draws = _checks.integer(draws, "draws", minimum=2, maximum=max(_MOST_VALUES // len(x), 2))
    if model.noise is not None:
        raise ValueError("counterpart takes a model without noise; limit serves one with noise")
    net, signal = single_layer(layer), as_pytree(signal, "signal")
    results = []
    for count in neighbors, max(neighbors // 16, 1):
        traced = model.traced(count)
        programs = [program_for(net, traced, signal, size) for size in (count, 2 * count)]
        results.append(_once_and_twice(*programs, traced, x, jax.random.split(key, draws), count))
    (values, twice), (few, few_twice) = results
    settles = change_shrinks(few_twice - few, twice - values, values)
    return Counterpart(values.mean(0), values.std(0, ddof=1) / draws**0.5, settles)


@functools.partial(jax.jit, static_argnames="count")
def _once_and_twice(
    once: Program, twice: Program, model: RandomGraphModel, x: Array, keys: Array, count: int
) -> tuple[Array, Array]:
    """For each key, the output on a sample of neighbours, and on that sample with each of them listed twice."""

    def outputs(key: Array) -> tuple[Array, Array]:
        sample = draw_neighbors(model, key, count)
        doubled = (jnp.concatenate([part, part]) for part in sample)
        return on_sample(once, model, x, *sample), on_sample(twice, model, x, *doubled)

    return lax.map(outputs, keys)
