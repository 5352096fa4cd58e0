"""Compare a converted network with its module, and the guessed call with others that the user may mean."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from jgnnlimit._graphs.as_graph import as_graph
from jgnnlimit._layers.network import MPGNN
from jgnnlimit._pyg.calls import INPUTS, Call, Example, example
from jgnnlimit._pyg.running import FAILURES, Invocation, Recording, edge_attr_shapes_of

_NODES = 12


def check_equal(net: MPGNN, recording: Recording) -> Example:
    """Raise an error unless the network equals the module on a small graph, and return that graph."""
    invocation, graph = recording.invocation, _with_edge_attr(recording.invocation, example(_NODES, recording.widths))
    # A logarithm of a negative feature or the direction of a loop gives NaN, so such a module gets neither.
    if not np.isfinite(expected := invocation.run(graph)).all():
        is_no_loop = graph.edge_index[0] != graph.edge_index[1]
        kept = graph.edge_index[:, is_no_loop], graph.edge_weight[is_no_loop], graph.edge_attr[is_no_loop]
        graph = Example(np.abs(graph.x), graph.pos, *kept)
        expected = invocation.run(graph)
    if not np.isfinite(expected).all():
        raise ValueError("the module gives NaN or inf on a small graph, so the conversion cannot be checked")
    ours = as_graph(
        edge_index=graph.edge_index,
        edge_weight=graph.edge_weight,
        latents=graph.pos,
        self_loops="keep",
        directed="keep",
    )
    out = np.asarray(net(ours, graph.x))
    tolerance = 1e-8 if out.dtype == np.float64 and not recording.tape.has_float32 else 1e-3
    gap = np.abs(out - expected.reshape(-1, out.shape[1])).max()
    if not gap <= tolerance * np.abs(expected).max():
        raise ValueError(
            f"cannot convert the module: on a small graph the conversion differs from it by {gap:.3g}. It may use the "
            "number of nodes or edges, draw random numbers, or keep a state between calls"
        )
    return graph


def _with_edge_attr(invocation: Invocation, graph: Example) -> Example:
    if invocation.edge_attr is None:
        return graph
    values = jax.jit(jax.vmap(invocation.edge_attr))(*graph.pos[graph.edge_index])
    return graph._replace(edge_attr=np.reshape(values, graph.edge_attr.shape))


def cautions(recording: Recording, graph: Example) -> Iterator[str]:
    """The warnings that a conversion deserves."""
    for name in sorted(recording.tape.custom_derivatives):
        yield f"the backward of {name} is not converted, so the network has the gradient of its forward"
    if not recording.invocation.is_named:
        yield from _other_calls(recording.invocation, graph)


def _other_calls(invocation: Invocation, graph: Example) -> Iterator[str]:
    """A sentence for each other call of `forward` that gives another result than the one that was guessed."""
    call, expected = invocation.call, invocation.run(graph)

    def differs(other: Call, graph: Example, expected: np.ndarray = expected) -> bool:
        try:
            out = dataclasses.replace(invocation, call=other).run(graph)
        except FAILURES:
            return False
        tolerance = 1e-5 * np.abs(expected).max()  # Above the rounding of float32.
        return out.shape != expected.shape or not np.abs(out - expected).max() <= tolerance

    def advice(other: Call) -> str:
        return f"If that is how you call it, give from_pyg inputs={other.inputs}; if not, inputs={call.inputs}"

    # PyG's own layers use the names in INPUTS. In a user's, another name may stand for the weights or the batch.
    is_from_pyg = type(invocation.module).forward.__module__.startswith("torch_geometric")
    guesses = [] if is_from_pyg else ["edge_weight", "batch"]
    for parameter in (parameter for parameter in call.optional if parameter not in (*call.passed, "adj_t")):
        names = [parameter] if parameter in INPUTS else guesses
        others, graphs = [call.passing(parameter, name) for name in names], _variants(invocation, parameter, graph)
        if changed := [other for other in others if any(differs(other, each) for each in graphs)]:
            yield f"forward gives another result if it is passed {parameter}, which it was not. {advice(changed[0])}"
    if "edge_weight" in call.passed and "edge_weight" in call.optional:
        other, unweighted = call.passing("edge_weight", None), graph._replace(edge_weight=1 + 0 * graph.edge_weight)
        if differs(other, unweighted, invocation.run(unweighted)):
            yield f"forward was passed edge_weight, and gives another result without it than with ones. {advice(other)}"
    if call.passed.get("adj_t") == "edge_index" and differs(other := call.passing("adj_t", "adj_t"), graph):
        yield (
            "forward was passed an edge_index as adj_t, and gives another result for a sparse matrix with weights or "
            f"loops. {advice(other)}"
        )
    if call.passed.get("pos") == "x":
        other = call.passing("pos", "pos")
        yield f"forward was passed the features as pos, and not the graph's latent points. {advice(other)}"


def _variants(invocation: Invocation, parameter: str, graph: Example) -> list[Example]:
    """The graph, with each width that this parameter may have."""
    if parameter == "edge_attr":
        shapes = [*edge_attr_shapes_of(invocation.module), graph.x.shape[1:]]
        return [graph._replace(edge_attr=np.multiply.outer(graph.edge_weight, np.ones(shape))) for shape in shapes]
    if parameter == "pos":
        return [graph._replace(pos=np.random.default_rng(0).random((len(graph.x), dim))) for dim in (3, 2, 1)]
    return [graph]
