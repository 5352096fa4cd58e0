"""Run a program on a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit import _checks
from jgnnlimit._core import eigenvectors
from jgnnlimit._core.aggregation import AggregationOp, EdgeView, has_loops, reduce_over
from jgnnlimit._core.program import LATENTS, NOISE, Program, Step, Values, with_rows
from jgnnlimit._graphs.drawn import BlockGraph, MergedBlocks
from jgnnlimit._graphs.graphs import DenseGraph, Graph
from jgnnlimit._graphs.sparse_graph import SparseGraph
from jgnnlimit._pytree import Function, PyTree
from jgnnlimit._reductions.dense import DenseEdges
from jgnnlimit._reductions.edges import Edges
from jgnnlimit._reductions.everyone import EveryoneEdges
from jgnnlimit._reductions.latent import BlockEdges
from jgnnlimit._reductions.sparse import SparseEdges


def run_on_graph(program: Program, graph: Graph, values: Values, wanted: Sequence[int]) -> list[Array]:
    """The `wanted` values at each node of a traced graph."""
    graphs = _by_layer(program, graph)

    def aggregate(step: Step, values: Values) -> Array:
        return aggregate_on(graphs.get(step.layer, graph), step.operation, *(values[index] for index in step.inputs))

    results = program.run(wanted, values, aggregate)
    return [with_rows(result, graph.size) for result in results] if program.per_node else results


def _by_layer(program: Program, graph: Graph) -> dict[int, Graph]:
    return dict(zip(program.hops, graph.for_layers(len(program.hops)), strict=True))


def outputs_from_latents(program: Program, graph: Graph) -> Array:
    """The output of a program that starts with the signal."""
    aggregations = [step.operation for step in program.aggregations]
    counting_nodes = "apply", "all_pairs", "eigenvectors"
    mergeable = not any(each.view or each.reverse or each.reduce in counting_nodes for each in aggregations)
    # Without noise, all nodes of a block have the same features, so one node can stand for them.
    if isinstance(graph, BlockGraph) and graph.noise is None and mergeable:
        return outputs_from_latents(program, MergedBlocks(graph))[graph.labels]
    return run_on_graph(program, graph, {LATENTS: graph.latents, NOISE: graph.noise}, program.outputs[-1:])[0]


def with_sparsity(graph: Graph, sparsity_at: Callable[[int], Any]) -> Graph:
    """A stored graph does not know the α of its draw. If its weights are all 0 or 1, it takes that of a model."""
    if graph.sparsity is not None or not isinstance(graph, DenseGraph | SparseGraph):
        return graph
    if (sparsity := sparsity_at(graph.size)) is None:
        return graph
    is_drawn = ((graph.weights == 0) | (graph.weights == 1)).all()
    return graph.with_fields(sparsity=jnp.where(is_drawn, sparsity, 1))


def explain_nan(outputs: Array, program: Program, graph: Graph, values: Values) -> None:
    """Outside `jit`, raise an error if a NaN in the program's outputs has a cause that can be named."""
    if not (_checks.is_concrete(outputs) and np.isnan(outputs).any()):
        return
    graphs = _by_layer(program, graph)

    def aggregate(step: Step, values: Values) -> Array:
        inputs, layer_graph = [values[index] for index in step.inputs], graphs.get(step.layer, graph)
        if step.operation.reduce == "softmax" and (lowest := _lowest_c(layer_graph, step.operation, *inputs)) < 0:
            raise ValueError(f"c must be positive, but it reaches {lowest:.4g}; for signed scores, pass logits=")
        result = aggregate_on(layer_graph, step.operation, *inputs)
        if step.operation.reduce == "eigenvectors" and np.isnan(result).any() and np.isfinite(inputs[0]).all():
            raise ValueError(
                f"found no {step.operation.width} eigenvectors: the graph is directed, k is above its rank or its "
                f"number of nodes, or the eigenvalues lie too close to converge in {eigenvectors.MOST_STEPS} steps"
            )
        return result

    program.run(program.outputs[-1:], values, aggregate)


@jax.jit
def _lowest_c(graph: Graph, aggregation: AggregationOp, sent: Array, *operands: Array) -> Array:
    scores, features = aggregation.on_edge(operands), with_rows(sent, graph.size)[:, : -aggregation.width]

    def negated(*edge: Array) -> Array:
        c, _ = scores(*edge)
        return jnp.zeros(1) if c is None else -c

    return -_edges(graph, aggregation).pair_max(negated, aggregation.own_rows(operands), features).max()


def neighbor_count(size: Any, self_loops: bool, view: EdgeView | None) -> int:
    """How many of a graph's nodes may be neighbours of one."""
    return size - (not has_loops(view, self_loops))


@jax.jit
def aggregate_on(graph: Graph, aggregation: AggregationOp, sent: Array, *operands: Array) -> Array:
    """One row for each node, or a single row if the aggregation is a pooling."""
    edges, sent = _edges(graph, aggregation), graph.filled(with_rows(sent, graph.size))
    if aggregation.reduce == "apply" and not isinstance(edges, SparseEdges):
        graph.check_unpadded("an Aggregation")
    # On a GPU the default precision rounds products to ten bits, more than the errors being measured.
    with jax.default_matmul_precision("highest"):
        if aggregation.reduce == "eigenvectors":
            result = eigenvectors.on_nodes(edges, graph.node_mask, sent, aggregation.width).astype(aggregation.dtype)
        else:
            result = reduce_over(edges, aggregation, sent, operands)
    if aggregation.reduce == "all_pairs":
        pairs = neighbor_count(graph.size if graph.count is None else graph.count, graph.self_loops, aggregation.view)
        result = (result / pairs / (1 if graph.sparsity is None else graph.sparsity)).astype(result.dtype)
    return result if aggregation.is_pooling else graph.filled(result)


def _edges(graph: Graph, aggregation: AggregationOp) -> Edges:
    """The graph's edges as this aggregation sees them: under its view, and perhaps reversed or without weights."""
    if aggregation.view == "everyone" or aggregation.is_pooling:
        targets = 1 if aggregation.is_pooling else graph.size
        return EveryoneEdges(targets, graph.node_mask.astype(aggregation.dtype), graph.count)
    edges = graph.as_edges(None if aggregation.view is None else aggregation.view != "no_loops")
    if aggregation.reverse:
        edges = _reversed(edges)
    if not aggregation.weighted:
        return _unweighted(edges)
    # Under "unit_loops" an added loop must have weight 1. In a list of edges, and among Bernoulli edges, it has.
    if aggregation.view != "unit_loops" or graph.self_loops or isinstance(edges, SparseEdges):
        return edges
    if isinstance(edges, DenseEdges):
        return edges.replace(weights=jnp.fill_diagonal(edges.weights, 1, inplace=False))
    return _UnitLoops(graph.as_edges(False)) if edges.complete else edges


def _reversed(edges: Edges) -> Edges:
    """The same edges the other way round. Only lists and matrices can be directed, so others stay as they are."""
    if isinstance(edges, SparseEdges):
        is_used = edges.receivers < edges.size
        senders, receivers = jnp.where(is_used, edges.receivers, 0), jnp.where(is_used, edges.senders, edges.size)
        return edges.replace(senders=senders, receivers=receivers)
    if isinstance(edges, DenseEdges):
        return edges.replace(weights=edges.weights.T, presence=None if edges.presence is None else edges.presence.T)
    return edges


def _unweighted(edges: Edges) -> Edges:
    if isinstance(edges, SparseEdges | DenseEdges):
        return edges.replace(weights=jnp.where(jnp.isnan(edges.weights), edges.weights, 1))
    if not edges.complete:  # Drawn edges have weight 1 already.
        return edges
    # All nodes form one block, which takes linear time.
    atom, labels = jnp.zeros((1, 1), edges.masses.dtype), jnp.zeros(len(edges.masses), "int32")
    options = {"skip_self": edges.skip_self, "active": edges.active, "mesh": edges.mesh}
    return BlockEdges(Function(_one), atom, labels, edges.masses, side=getattr(edges, "side", None), **options)


def _one(x: Array, y: Array) -> float:
    return 1.0


class _UnitLoops(Edges):
    """The edges of a complete graph without loops, and a loop of weight 1 at each node."""

    def __init__(self, base: Edges) -> None:
        self.base, self.targets, self.sources = base, base.targets, base.sources
        self.masses, self.active, self.mesh = base.masses, base.active, base.mesh

    def pair(self, target: PyTree, source: PyTree) -> tuple[Array, Array]:
        weight, distinct = self.base.pair(target, source)
        return jnp.where(distinct, weight, 1), jnp.bool(True)

    def sums(self, messages: Array) -> Array:
        return self.base.sums(messages) + messages

    def mean(self, messages: Array) -> Array:
        return self.sums(messages) / self.masses.sum()
