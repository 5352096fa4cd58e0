"""Compare a converted network with its module, and the guessed call with others that the user may mean."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from jgnnlimit._graphs.as_graph import as_graph
from jgnnlimit._graphs.graphs import Graph
from jgnnlimit._pyg.calls import INPUTS, Example, example
from jgnnlimit._pyg.network import ConvertedNetwork
from jgnnlimit._pyg.running import FAILURES, Invocation, Recording, edge_attr_shapes_of

_NODES = 12
_TOLERANCE = 1e-3  # Outputs that differ by less than this share of their size are equal, unless all is float64.
Arrays = dict[str, Any]


def check_equal(net: ConvertedNetwork, recording: Recording) -> Example:
    """Raise an error unless the network has the module's values and gradients on a small graph. Return that graph."""
    invocation, tape = recording.invocation, recording.tape
    graph = _with_edge_attr(invocation, example(_NODES, recording.widths))
    # A logarithm of a negative feature or the direction of a loop gives NaN, so such a module gets neither.
    if not np.isfinite(expected := invocation.run(graph)).all():
        is_no_loop = graph.edge_index[0] != graph.edge_index[1]
        kept = graph.edge_index[:, is_no_loop], graph.edge_weight[is_no_loop], graph.edge_attr[is_no_loop]
        graph = Example(np.abs(graph.x), graph.pos, *kept)
        expected = invocation.run(graph)
    if not np.isfinite(expected).all():
        raise ValueError("the module gives NaN or inf on a small graph, so the conversion cannot be checked")

    # With an autograd Function, every derivative through it is an error already.
    has_gradient = all(value.operation != "without_backward" for value in tape.program)
    weights = {name: np.asarray(net.weights[name][...]) for name in tape.parameters & net.weights.keys()}
    cotangent = np.random.default_rng(0).normal(size=expected.shape)
    edges: Arrays = {"edge_index": graph.edge_index, "edge_weight": graph.edge_weight}
    ours = as_graph(**edges, latents=graph.pos, self_loops="keep", directed="keep")

    # This runs once or twice on a few nodes, so optimising it would take longer than it saves.
    @functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    def run(ours: Graph, weights: Arrays, x: Array) -> tuple[Array, Any]:
        def forward(weights: Arrays, x: Array) -> Array:
            changed = {name: nnx.Param(weight) for name, weight in weights.items()}
            return ConvertedNetwork(net.plans, {**net.weights, **changed})(ours, x)

        if not has_gradient:
            return forward(weights, x), None
        out, pullback = jax.vjp(forward, weights, x)
        rows = cotangent.reshape(-1, out.shape[1])  # After pooling there is one, which stands for all of ours.
        return out, pullback(np.pad(rows, [(0, len(out) - len(rows)), (0, 0)]).astype(out.dtype))

    out = np.asarray(run(ours, weights, graph.x)[0])
    tolerance = 1e-8 if out.dtype == np.float64 and not tape.has_float32 else _TOLERANCE
    gap = np.abs(out - expected.reshape(-1, out.shape[1])).max()
    if not gap <= tolerance * np.abs(expected).max():
        raise ValueError(
            f"cannot convert the module: on a small graph the conversion differs from it by {gap:.3g}. It may use the "
            "number of nodes or edges, draw random numbers, or keep a state between calls"
        )
    if has_gradient:
        _check_gradients(functools.partial(run, ours), invocation, graph, weights, cotangent, 10 * tolerance)
    return graph


def _check_gradients(
    run: Callable[..., Any],
    invocation: Invocation,
    graph: Example,
    weights: Arrays,
    cotangent: np.ndarray,
    tolerance: float,
) -> None:
    """Compare the gradients in the features and in each weight. Rounding may cross a kink, so a miss is tried again."""
    rng = np.random.default_rng(1)

    def moved(array: np.ndarray) -> np.ndarray:
        """Weights that start at 0 would hide the layers before them, and make all neighbours tie for a maximum."""
        return np.asarray(array + rng.normal(0, 0.01, array.shape), array.dtype)

    for _ in range(2):
        at, x = jax.tree.map(moved, (weights, graph.x))
        try:
            theirs = invocation.gradients(graph._replace(x=x), at, cotangent)
        except RuntimeError:  # PyTorch has no gradient of this module to compare with.
            return
        ours = jax.tree.map(np.asarray, run(at, x)[1])
        # A gradient that is truly 0, as that of a bias before a normalisation, holds the rounding of the larger ones.
        least = 0.01 * max(np.abs(gradient).max(initial=0) for gradient in jax.tree.leaves(theirs))
        pairs = {name: (ours[0][name], theirs[0][name]) for name in theirs[0]} | {"the features": (ours[1], theirs[1])}
        wrong = [
            name
            for name, (found, right) in pairs.items()
            if (np.abs(found - right) > tolerance * np.abs(right).max(initial=least)).any()
        ]
        if not wrong:
            return
    raise ValueError(
        f"cannot convert the module: on a small graph the conversion's gradient in {wrong[-1]} differs from PyTorch's. "
        "The module may have a backward hook, or neighbours that tie for a maximum; remove the hook, or write the "
        "operation that makes the difference in others"
    )


def _with_edge_attr(invocation: Invocation, graph: Example) -> Example:
    if invocation.edge_attr is None:
        return graph
    values = jax.jit(jax.vmap(invocation.edge_attr))(*graph.pos[graph.edge_index])
    return graph._replace(edge_attr=np.reshape(values, graph.edge_attr.shape))


def check_call_is_clear(invocation: Invocation, graph: Example) -> None:
    """Refuse a call that the user has not named, if passing or leaving out an optional argument changes the result."""
    call, expected = invocation.call, invocation.run(graph)

    def compare(parameter: str, name: str | None, graph: Example, expected: np.ndarray) -> None:
        other = call.passing(parameter, name)
        try:
            out = dataclasses.replace(invocation, call=other).run(graph)
        except FAILURES:
            return
        if out.shape != expected.shape or not np.abs(out - expected).max() <= _TOLERANCE * np.abs(expected).max():
            # `inputs` reaches a parameter of another name only by its position.
            can_be_named = parameter in INPUTS or (*call.required, *call.optional).index(parameter) == len(call.passed)
            way = f"inputs={other.inputs}" if can_be_named else f"a module that wraps this one and passes {parameter}"
            raise ValueError(
                f"the result of forward depends on whether it is passed {parameter}; say how you call it, by giving "
                f"from_pyg inputs={call.inputs}, or {way}"
            )

    for parameter in (parameter for parameter in call.optional if parameter not in (*call.passed, "adj_t")):
        if parameter.startswith("return_"):  # As `return_attention_weights` does, it only adds to the result.
            continue
        # A parameter of another name may stand for the weights, the edges' features or the batch.
        for name in [parameter] if parameter in INPUTS else ["edge_weight", "edge_attr", "batch"]:
            for variant in _variants(invocation, name, graph):
                compare(parameter, name, variant, expected)
    if "edge_weight" in call.passed and "edge_weight" in call.optional:
        unweighted = graph._replace(edge_weight=np.ones_like(graph.edge_weight))
        compare("edge_weight", None, unweighted, invocation.run(unweighted))


def _variants(invocation: Invocation, name: str, graph: Example) -> list[Example]:
    """The graph, with each width that this input may have."""
    if name == "edge_attr":
        shapes = [*edge_attr_shapes_of(invocation.module), graph.x.shape[1:]]
        return [graph._replace(edge_attr=np.multiply.outer(graph.edge_weight, np.ones(shape))) for shape in shapes]
    if name == "pos":
        return [graph._replace(pos=np.random.default_rng(0).random((len(graph.x), dim))) for dim in (3, 2, 1)]
    return [graph]
