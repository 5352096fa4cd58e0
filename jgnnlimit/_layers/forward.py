"""Run a network's Python, to trace it into a program: for one graph, or for a single node and so for any graph.

A limit needs the program of a single node, which is right only if each layer treats the nodes' rows separately. The
package's layers do. A user's layer is tested on a small random graph: traced for one node and for all rows at once, it
must give the same outputs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit import _checks
from jgnnlimit._core.aggregation import EdgeView
from jgnnlimit._core.neighborhood import Neighborhood
from jgnnlimit._core.program import FEATURES, LATENTS, NOISE, Program, naming
from jgnnlimit._core.tracing import record, trace_program
from jgnnlimit._graphs.graphs import DenseGraph, Graph
from jgnnlimit._graphs.on_graph import aggregate_on, explain_nan, neighbor_count, run_on_graph
from jgnnlimit._layers.functions import check_not_training, modules_in
from jgnnlimit._pytree import Function

Signal = Callable[..., Array]
# For a view of the edges, the number of neighbours that an `Aggregation` layer is handed.
Count = Callable[[EdgeView | None], int]
_TRIAL_NODES = 7


class Network(Protocol):
    """A pytree of layers, each with a method `aggregate`."""

    @property
    def layers(self) -> Any: ...


def count_on(size: int, self_loops: bool) -> Count:
    return functools.partial(neighbor_count, size, self_loops)


def trace_for_graph(net: Network, graph: Graph, features: Array) -> Program:
    """The layers see all of the graph's rows at once, so they may also mix them."""
    inputs = jax.tree.map(lambda rows: jax.ShapeDtypeStruct(rows.shape, rows.dtype), (graph.latents, None, features))
    return _trace(net, None, inputs, graph.dtype, count_on(graph.size, graph.self_loops), one_node=False)


def run_on_padded(net: Network, graph: Graph, features: Array) -> list[Array]:
    """The features at each depth, which are 0 at the padding. A layer that mixed rows would see it, and is refused."""
    rows = graph.latents, graph.filled(features)  # The features take the place of a node's noise.
    shapes = [jax.ShapeDtypeStruct((1, part.shape[1]), part.dtype) for part in rows]
    program = trace_for_nodes(net, Function(_second), shapes, graph.dtype, count_on(graph.size, graph.self_loops))
    inputs = dict(zip((LATENTS, NOISE), rows, strict=True))
    outputs = run_on_graph(program, graph, inputs, program.outputs)
    explain_nan(outputs[-1], program, graph, inputs)
    return [jnp.where(graph.node_mask[:, None], each, 0) for each in outputs]


def _second(x: Array, features: Array) -> Array:
    return features


def run_without_tracing(net: Network, graph: Graph, features: Array) -> list[Array]:
    """The features at each depth, with each aggregation computed as soon as a layer asks for it."""

    def aggregate(layer: int, *operands: Any) -> Array:
        return aggregate_on(graph, *operands)

    with jax.default_matmul_precision("highest"):
        return _forward(net, features, graph.latents, aggregate, graph.dtype, count_on(graph.size, graph.self_loops))


def trace_for_nodes(
    net: Network, signal: Signal, node_shapes: Sequence[Any], weight_dtype: Any, count: Count
) -> Program:
    """The program of a single node, from its latent point and its noise. It serves every graph, and the limit.

    `node_shapes` are the shapes of those two, with one row each, and with None for a model without noise.
    """
    check_not_training(signal, "the signal", "its eval()")
    inputs = *node_shapes, None
    try:
        program = _trace(net, signal, inputs, weight_dtype, count, one_node=True)
    except (TypeError, ValueError) as error:
        _check_not_stacked(net, lambda one: _trace(one, signal, inputs, weight_dtype, count, one_node=True), error)
        raise
    if not any(hasattr(part, "runs_user_code") and part.runs_user_code() for part in modules_in(net.layers)):
        return program
    # A psi may read the target's own values, as a shift that keeps exp from overflowing. It then needs each edge.
    for psi_at_target in False, True:
        if (mixing := _first_mixing_layer(net, signal, node_shapes, weight_dtype, psi_at_target)) is None:
            if psi_at_target:
                return _trace(net, signal, inputs, weight_dtype, count, one_node=True, psi_at_target=True)
            return program
    raise ValueError(
        f"layers[{mixing}] mixes the rows of different nodes, or uses their number, so it has no limit, and would "
        'see any padding. To pool over the nodes, use neighbors.view("everyone").mean(psi) or .max(psi)'
    )


def _check_not_stacked(net: Network, trace: Callable[[Network], Program], error: Exception) -> None:
    """Explain the `error` of a network whose weights all have one more axis, if it runs without that axis."""
    leading = {jnp.shape(weights)[:1] for weights in jax.tree.leaves(net)}
    if len(leading) != 1 or leading == {()}:
        return
    try:
        trace(jax.tree.map(lambda weights: weights[0], net))
    except (TypeError, ValueError):
        return
    raise ValueError(
        f"net is a stack of {leading.pop()[0]} networks; take them one at a time with vmap, as in "
        "jax.vmap(lambda net: limit(net, model, signal)(x))(nets)"
    ) from error


def _trace(
    net: Network,
    signal: Signal | None,
    inputs: Sequence[Any],
    weight_dtype: Any,
    count: Count,
    one_node: bool,
    psi_at_target: bool = False,
) -> Program:
    def forward(trainables: tuple[Network, Signal | None], inputs: Sequence[Any]) -> list[Array]:
        net, signal = trainables
        features = inputs[FEATURES] if signal is None else signal_at(signal, inputs[LATENTS], inputs[NOISE])
        return _forward(net, features, inputs[LATENTS], record, weight_dtype, count, psi_at_target)

    return trace_program(forward, (net, signal), inputs, one_node=one_node)


def _forward(
    net: Network,
    features: Array,
    latents: Array | None,
    aggregate: Callable[..., Array],
    weight_dtype: Any,
    count: Count,
    psi_at_target: bool = False,
) -> list[Array]:
    """The features at each depth."""
    history = [features]
    for index, layer in enumerate(net.layers):
        neighbors = Neighborhood(
            tuple(history), latents, functools.partial(aggregate, index), weight_dtype, count, psi_at_target
        )
        with naming(index):
            check_not_training(layer, "psi", "net.eval()")
            history.append(layer.aggregate(neighbors))
            if jnp.ndim(history[-1]) != 2:
                raise ValueError(f"a layer must return shape (nodes, width), got {jnp.shape(history[-1])}")
    return history


def signal_at(signal: Signal, latents: Array, noise: Array | None) -> Array:
    return _checks.on_rows(signal, latents, "signal", *([] if noise is None else [noise]))


def _first_mixing_layer(
    net: Network, signal: Signal, node_shapes: Sequence[Any], weight_dtype: Any, psi_at_target: bool
) -> int | None:
    """The first layer whose output differs when it is traced for one node and for all rows, on a small random graph.

    Data flow cannot tell this, as the mixing may cancel: a softmax may subtract the largest entry of all rows.
    """
    rng = np.random.default_rng(0)
    weights = rng.uniform(0.1, 0.5, (_TRIAL_NODES, _TRIAL_NODES)).astype(weight_dtype)
    with jax.core.eval_context():  # The trial needs numbers, also under jit, where random ones replace the tracers.
        graph = DenseGraph(weights + weights.T)
    count, stand_ins = count_on(graph.size, graph.self_loops), dict[int, np.ndarray]()
    rows = [shape and jax.ShapeDtypeStruct((_TRIAL_NODES, shape.shape[1]), shape.dtype) for shape in node_shapes]
    programs = (
        _trace(net, signal, (*node_shapes, None), weight_dtype, count, one_node=True, psi_at_target=psi_at_target),
        _trace(net, signal, (*rows, None), weight_dtype, count, one_node=False),
    )

    def concrete(value: Any) -> Any:
        if _checks.is_concrete(value):
            return value
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return jnp.broadcast_to(jax.random.key(0), value.shape)
        return stand_ins.setdefault(id(value), rng.uniform(0.5, 1, value.shape).astype(value.dtype))

    with jax.core.eval_context(), np.errstate(invalid="ignore"):
        one_node, all_rows = jax.tree.map(concrete, programs)
        for layer in range(one_node.depth):
            # Both programs get the same random features at all depths up to this layer, in three ranges.
            for low, high in (0.1, 1), (-1, 1), (-100, 100):
                drawn = {
                    index: rng.uniform(low, high, (_TRIAL_NODES if index in one_node.per_node else 1, width))
                    for index, width in zip(one_node.outputs[: layer + 1], one_node.widths, strict=False)
                }
                repeated = {  # `all_rows` numbers its values differently, and repeats a pooled one for each node.
                    other: np.resize(drawn[index], (_TRIAL_NODES, drawn[index].shape[1]))
                    for index, other in zip(one_node.outputs[: layer + 1], all_rows.outputs, strict=False)
                }
                drawn[LATENTS] = repeated[LATENTS] = rng.uniform(low, high, rows[LATENTS].shape)
                found = np.asarray(run_on_graph(one_node, graph, drawn, [one_node.outputs[layer + 1]])[0])
                expected = np.asarray(run_on_graph(all_rows, graph, repeated, [all_rows.outputs[layer + 1]])[0])
                scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(0)
                if found.shape != expected.shape or (np.abs(found - expected) > 1e-3 * scale).any():
                    return layer
    return None
