"""The graphs on which a network runs under the neighbour loaders of DGL and PyTorch Geometric.

DGL samples one block for each layer, independently. PyTorch Geometric samples a node's edges once, at the hop that
first reaches it, and runs all layers on that subgraph. If all hops have the same fan-out, it does not matter which hop
that is. Under either rule, a seed node's output then has the same law in a batch of any size, and one draw on the whole
graph serves all nodes. Only a network that sees the rest of its batch has to be run on batches.
"""

import collections
import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit._core.aggregation import AggregationOp
from jgnnlimit._core.program import LATENTS, Program, Step, Values
from jgnnlimit._graphs.on_graph import aggregate_on, outputs_from_latents
from jgnnlimit._graphs.sparse_graph import SparseGraph
from jgnnlimit._models.neighbor_sampling import NeighborSampling

LoaderName = Literal["pyg", "dgl"]


@dataclasses.dataclass(frozen=True)
class Loader:
    """A rule of sampling, which takes `hops` fan-outs."""

    name: LoaderName
    hops: int
    needs_equal_fanouts: bool = True
    batch_size: int | None = None  # None if the batch does not matter.

    def run(
        self, program: Program, model: NeighborSampling, nodes: Array, fanouts: Array, key: Array
    ) -> tuple[Array, Array]:
        """The outputs at these nodes in one draw, and which of them were its seed nodes."""
        if self.batch_size is None:
            if self.needs_equal_fanouts:  # A layer that only counts degrees gets that fan-out too.
                fanouts = jnp.full(len(program.hops), fanouts[0])
            whole = model.draw_layers(key, fanouts) if self.name == "dgl" else model.draw(key, 0, fanouts[0], None)
            return outputs_from_latents(program, whole)[nodes], jnp.ones(len(nodes), bool)
        order_key, batch_key, edge_key = jax.random.split(key, 3)
        batches = jax.random.permutation(order_key, len(nodes)) // self.batch_size
        # An epoch's last batch may be smaller. Each batch is picked in proportion to its size.
        is_seed = batches == jax.random.choice(batch_key, batches)
        graph = model.draw(edge_key, 0, fanouts[0], None)
        reached = jnp.zeros(graph.size, bool).at[nodes].set(is_seed)
        for _ in range(self.hops):
            kept = reached.at[graph.receivers].get(mode="fill", fill_value=False)
            reached = reached.at[graph.senders].max(kept)
        # The nodes of the subgraph come first, and the others are padding.
        order = jnp.argsort(~reached)
        places = jnp.argsort(order).astype(graph.senders.dtype)
        subgraph = graph.replace(
            senders=places[graph.senders],
            receivers=jnp.where(kept, places[graph.receivers], graph.size),
            latents=graph.latents[order],
            count=reached.sum(),
        )
        return outputs_from_latents(program, subgraph)[places[nodes]], is_seed


def loaders_for(program: Program, graph: SparseGraph, name: LoaderName | None, batch_size: int | None) -> list[Loader]:
    """The loaders under which the answer must hold: the one that is named, or else both."""
    if name not in ("pyg", "dgl", None):
        raise ValueError(f'loader must be "pyg", "dgl" or None, got {name!r}')
    along_edges = [step for step in program.aggregations if _follows_edges(step.operation)]
    degrees = [step for step in along_edges if program.per_node.isdisjoint(step.inputs)]
    heard = _heard(program)
    # In the outermost hop, nodes send nothing that they have heard, except perhaps their degrees.
    outermost = [step for step in along_edges if heard[step.inputs[0]] <= set(degrees)]
    sends_degrees = bool(degrees) and _sends_degrees(program, graph, degrees, outermost)
    hops = _hops(program, single=[] if sends_degrees else outermost)
    # A "largest" value only guards against overflow, and cancels in the output.
    operations = [step.operation for step in program.aggregations]
    pools = any(each.view == "everyone" and each.reduce != "largest" for each in operations)
    if pools or any(each.reverse or each.reduce == "all_pairs" for each in operations):
        if name != "pyg" or batch_size is None:
            raise ValueError(
                "this network pools over the nodes, divides by their number or passes messages against the edges, so "
                'its outputs depend on the rest of the batch. Pass loader="pyg" and batch_size=; on the blocks of DGL '
                "it is not supported"
            )
        return [Loader("pyg", hops, batch_size=batch_size)]
    pyg = Loader("pyg", hops)
    if name == "pyg":
        return [pyg]
    if sends_degrees or any(before.layer == step.layer for step in along_edges for before in heard[step.inputs[0]]):
        raise ValueError(
            "this network reads its neighbours' degrees, as a GCN does, or takes several hops in a layer. Pass "
            'loader="pyg", which samples further hops for it. A block of DGL holds one hop and not those degrees, so '
            "there even all neighbours do not give the outputs of the whole graph"
        )
    # `from_pyg` counts degrees once for all layers, which is right for DGL only if every block gives the same.
    is_weighted = bool(np.ptp(graph.weights))
    if any((step.operation.weighted and is_weighted) or (step.operation.view and graph.self_loops) for step in degrees):
        raise ValueError(
            "this network reads degrees that depend on which weights or self loops are sampled. On the blocks of DGL "
            'that is not supported; pass loader="pyg"'
        )
    blocks = max(len({step.layer for step in along_edges if step not in degrees}), 1)
    dgl = Loader("dgl", blocks, needs_equal_fanouts=bool(degrees))
    if name is None and hops != blocks:
        raise ValueError(
            f"this network needs {hops} fan-outs in PyTorch Geometric and {blocks} in DGL, as some of its layers work "
            'side by side; pass loader="pyg" or loader="dgl"'
        )
    return [dgl] if name == "dgl" else [dgl, pyg]


def _follows_edges(operation: object) -> bool:
    return isinstance(operation, AggregationOp) and operation.view != "everyone" and not operation.is_pooling


def _sends_degrees(program: Program, graph: SparseGraph, degrees: list[Step], outermost: list[Step]) -> bool:
    """Whether one of the `outermost` aggregations changes if only the degrees of the senders do.

    Data flow cannot tell this, as a node may send a row of which the message reads only a part.
    """
    true: dict[int, tuple[list[Array], Array]] = {}
    differences = []

    def record(step: Step, values: Values) -> Array:
        inputs = [values[index] for index in step.inputs]
        true[step.output] = inputs, aggregate_on(graph, step.operation, *inputs)
        return true[step.output][1]

    def compare(step: Step, values: Values) -> Array:
        (_, *operands), result = true[step.output]
        if step in degrees:
            return result * np.random.default_rng(0).uniform(2, 4, result.shape).astype(result.dtype)
        if step in outermost:
            changed = aggregate_on(graph, step.operation, values[step.inputs[0]], *operands)
            differences.append(not np.array_equal(changed, result))
        return result

    for aggregate in record, compare:
        program.run(program.outputs[-1:], {LATENTS: graph.latents}, aggregate)
    return any(differences)


def _heard(program: Program) -> dict[int, set[Step]]:
    """For each value, the aggregations along edges on which it depends."""
    heard = collections.defaultdict[int, set[Step]](set)
    for step in program.steps:
        heard[step.output] = {before for index in step.inputs for before in heard[index]}
        if _follows_edges(step.operation):
            heard[step.output].add(step)
    return heard


def _hops(program: Program, single: list[Step]) -> int:
    """The number of hops of edges on which a node's output depends. The steps in `single` are known to take one."""
    hops = collections.defaultdict[int, int](int)
    for step in program.steps:
        hops[step.output] = max((hops[index] for index in step.inputs), default=0)
        if _follows_edges(step.operation):
            hops[step.output] = max(hops[step.output], 1 if step in single else hops[step.inputs[0]] + 1)
    return max(hops[program.outputs[-1]], 1)
