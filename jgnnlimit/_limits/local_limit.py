"""The limit at bounded degree, which is a law and not a function.

If the mean degree stays fixed, a node's surroundings tend to a random tree, and its output stays random. Messages also
return along the edge that they came by, so the law cannot be sampled layer by layer. It is sampled from the nodes of
independent large graphs. Nodes of one graph depend on each other, so a standard error comes from the graphs' means.

A graph of n nodes biases a mean by about 1 / n. Every mean is therefore taken on smaller graphs too, where that bias is
several times larger. If the two differ, the graphs are too small or there is no limit, and the error is infinite.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray

from jgnnlimit import _checks
from jgnnlimit._core.program import Program, with_rows
from jgnnlimit._core.traced import trace
from jgnnlimit._graphs.on_graph import outputs_from_latents
from jgnnlimit._graphs.sparse_graph import SparseGraph
from jgnnlimit._layers.forward import Count, Signal, count_on, trace_for_nodes
from jgnnlimit._layers.network import MPGNN, Layer
from jgnnlimit._limits.points import Points
from jgnnlimit._limits.setup import Setup
from jgnnlimit._limits.solver import Expectation, Readout, Solver, check_readout, is_certain_event, once, precision
from jgnnlimit._limits.status import derivatives
from jgnnlimit._models.mean_weight import mean_weight
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._models.sparse_bernoulli import known_ceiling

_SMALLER, _MORE = 8, 4  # The graphs of the check have an eighth of the nodes, and are four times as many.
_SIGNIFICANT = 5  # By chance, the two sizes differ by so many standard errors about once in 10^5 means.
_FEW_NODES = 100  # If fewer carry a mean, it depends on a tail that the sample has barely seen.
_MOST_SAMPLES, _MOST_EDGES = 1 << 26, 1 << 28
_WORK_OF_A_NODE = 2500  # A sampled node takes about as long as so many pairs of a limit function.
_NO_MAXIMUM = "at bounded degree a maximum over all nodes is set by ever rarer neighbourhoods, which no sample shows"


@dataclasses.dataclass(frozen=True)
class _GraphSize:
    """What fixes the shape of a list of edges."""

    nodes: int
    sparsity: float
    largest_chance: float


class _Sample(NamedTuple):
    latents: Array  # (graphs, nodes, dim)
    outputs: Array  # (graphs, nodes, width)


def local_limit(
    net: MPGNN | Layer,
    model: RandomGraphModel,
    signal: Signal,
    key: PRNGKeyArray,
    *,
    nodes: int = 16_384,
    graphs: int = 32,
) -> "LocalLimit":
    """The law of a typical node's latent point and output, on ever larger graphs whose mean degree stays fixed.

    Sums and degrees have a limit here. If the sampled graphs are too small to show it, a mean's error is infinite.

    Args:
        net: A network, or one layer.
        model: With `edges=Bernoulli(mean_degree=c)`, or with a sparsity function that is c / n.
        signal: `signal(x)`, or `signal(x, noise)` if the model has noise.
        key: Decides the graphs that sample the law.
        nodes: The size of those graphs. The bias falls like 1 / `nodes`.
        graphs: Their number. The standard error falls like 1 / √(`graphs` · `nodes`).

    Raises:
        ValueError: If the degree does not stay fixed, or the network takes a maximum over all nodes.

    Examples:
        >>> model = jg.block_model(1.0, edges=jg.Bernoulli(mean_degree=3))
        >>> law = jg.local_limit(jg.MPGNN([jg.SumConv(lambda z: z)] * 2), model, jnp.ones_like, jax.random.key(0))
        >>> round(float(law.expect(lambda x, z: z[0]).value))  # 3² + 3, as a node also hears itself back.
        12
    """
    return LocalLimit(net, model, signal, key, nodes, graphs)


class LocalLimit(Setup):
    """The law that a network's outputs converge to at bounded degree. Build one with `local_limit`.

    `latents`, of shape (samples, dim), and `outputs`, of shape (samples, width), belong to typical nodes of an infinite
    graph. `expect` and `readout("mean")` can be differentiated in the network and the signal, but not in the model.
    `pooled_error` and `convergence_study` take a law in place of a limit.
    """

    def __init__(
        self, net: MPGNN | Layer, model: RandomGraphModel, signal: Signal, key: Array, nodes: int, graphs: int
    ) -> None:
        _check_model(model)
        self.nodes = _checks.integer(nodes, "nodes", minimum=256, maximum=_MOST_SAMPLES // 16)
        # With fewer graphs, their spread would be too uncertain for a standard error.
        self.graphs = _checks.integer(graphs, "graphs", minimum=16, maximum=_MOST_SAMPLES // self.nodes)
        self.key = _checks.one_key(key)
        self._sizes = _graph_size(model, self.nodes), _graph_size(model, self.nodes // _SMALLER)
        if not _fits(model, self._sizes[0], self.graphs):
            raise ValueError(
                f"{self.graphs} graphs of {self.nodes} nodes would have over 2^28 edges at this degree; lower graphs= "
                "or nodes=, or use limit, which graphs of so large a degree come near to"
            )
        super().__init__(net, model, signal)

    @property
    def latents(self) -> Float[Array, "samples dim"]:
        return lax.collapse(self._sampler.samples[0].latents, 0, 2)

    @property
    def outputs(self) -> Float[Array, "samples width"]:
        return lax.collapse(self._sampler.samples[0].outputs, 0, 2)

    def __call__(
        self, x: Float[ArrayLike, "*batch dim"], noise: ArrayLike | None = None
    ) -> Float[Array, "*batch width"]:
        """The output of a network that pools over the nodes, which is the same at every x."""
        self.solver.outputs(Points(jnp.zeros((1, 1))))  # This refuses any other network.
        return jnp.broadcast_to(self.readout("mean"), (*np.shape(x)[:-1], self.program.widths[-1]))

    def expect(self, fn: Callable[[Array, Array], ArrayLike]) -> Expectation:
        """The mean of `fn(x, z)`, a number or an array, over a typical node's latent point x and its output z."""
        return _warning_of(*self._sampler.expect(fn))

    def readout(self, kind: Readout) -> Float[Array, " width"]:
        """The "mean" of the outputs. It is NaN in a channel whose error is infinite."""
        sampler = self._sampler
        value, _ = sampler.readout(check_readout(kind))
        return jnp.where(jnp.isinf(_warning_of(*sampler.mean_output).error), jnp.nan, value)

    @property
    def _sampler(self) -> "_Sampler":
        return self.solver  # type: ignore[return-value]

    def _check_program(self) -> None:
        if self.program.uses("apply"):
            raise ValueError("local_limit does not take an Aggregation; write the layer with means, sums and maxima")
        if self.program.has_eigenvectors:
            raise ValueError("at bounded degree the leading eigenvectors gather on a few nodes, and have no limit")
        for step in self.program.aggregations:
            if step.operation.kind == "max" and step.operation.view == "everyone":
                raise ValueError(f"layers[{step.layer}]: {_NO_MAXIMUM}; pool by the mean")

    def _solver(self) -> "_Sampler":
        return _Sampler(self.program, self.traced_model, self.key, self._sizes, self.graphs)

    def _trace(self, *, count: Count | None = None, size: int | None = None) -> tuple[Program, Any]:
        model, count = self.model.traced(size or self.nodes), count or count_on(self.nodes, self.model.self_loops)
        shapes = model.node_shapes()
        return trace_for_nodes(self.net, self.signal, shapes, shapes[0].dtype, count), model


def _warning_of(found: Expectation, notes: Sequence[str]) -> Expectation:
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return found


class _Sampler(Solver):
    """The `samples` are the graphs that stand for the law, and the smaller ones that check them."""

    def __init__(
        self, program: Program, model: RandomGraphModel, key: Array, sizes: Sequence[_GraphSize], graphs: int
    ) -> None:
        self.program, self.model, self.key, self.sizes, self.graphs = program, model, key, sizes, graphs
        self.is_concrete = _checks.is_concrete(program, model, key)
        counts = zip(sizes, (graphs, _MORE * graphs), strict=True)
        self.samples = [_run(program, _draw_graphs(model, key, size, count)) for size, count in counts]

    def expect(self, fn: Callable[[Array, Array], ArrayLike]) -> tuple[Expectation, tuple[str, ...]]:
        """The mean, and outside `jit` a sentence on each reason why its error is infinite."""

        def at_node(x: Array, z: Array) -> Array:
            return _checks.floating(fn(x, z))

        with jax.default_matmul_precision("highest"):
            values = [jax.vmap(jax.vmap(at_node))(*sample) for sample in self.samples]
        found, depends_on_size, rests_on_few = _summarise(*values)
        node = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape[2:], array.dtype), self.samples[0])
        function = trace(jax.tree_util.Partial(at_node), *node)
        value = derivatives.of_expectation(found.value, self.program, self.model, function)
        causes = {
            f"differs between graphs of {self.sizes[0].nodes} and of {self.sizes[1].nodes} nodes; raise nodes=. If "
            "the difference stays, it has no limit, like a sum over all nodes": depends_on_size,
            "is carried by a few nodes far out in its tail; raise graphs=, or bound the function": rests_on_few,
        }
        flagged = [cause for cause, where in causes.items() if _checks.is_concrete(where) and where.any()]
        notes = tuple(f"The local limit cannot tell a mean that {cause}." for cause in flagged)
        return Expectation(value, found.error), notes

    @once
    def mean_output(self) -> tuple[Expectation, tuple[str, ...]]:
        return self.expect(lambda x, z: z)

    @property
    def notes(self) -> tuple[str, ...]:
        return self.mean_output[1]

    def outputs(self, points: Points, depths: Sequence[int] = (-1,), *, quickly: bool = False) -> list[Array]:
        if self.program.outputs[-1] in self.program.per_node:
            raise ValueError(
                "at bounded degree a node's output stays random, so it has no limit to be compared with; use "
                'law.expect, pooled_error or readout="mean", or pool inside the network'
            )
        return [with_rows(self.mean_output[0].value[None], len(points.latents))]

    def error(self, points: Points) -> tuple[Array, None]:
        return self.readout_error("mean")

    def readout(self, kind: Readout) -> tuple[Array, None]:
        if kind == "max":
            raise ValueError(f'{_NO_MAXIMUM}; use the readout "mean"')
        return self.mean_output[0].value, None

    def readout_error(self, kind: Readout) -> tuple[Array, None]:
        return self.mean_output[0].error.max(), None

    def refined(self, budget: float) -> "_Sampler | None":
        graphs, size = 4 * self.graphs, self.sizes[0]
        if graphs * size.nodes * _WORK_OF_A_NODE > budget or not _fits(self.model, size, graphs):
            return None
        finer = _Sampler(self.program, self.model, self.key, self.sizes, graphs)
        finer.resolution = self.resolution + 1
        return finer


def _fits(model: RandomGraphModel, size: _GraphSize, graphs: int) -> bool:
    """Whether the edges of so many graphs fit in memory. The bound on W mostly spares the integral of it."""
    pairs = graphs * size.nodes**2
    if pairs * size.largest_chance <= _MOST_EDGES:
        return True
    return pairs * size.sparsity * mean_weight(model.kernel, model.distribution) <= _MOST_EDGES


def _check_model(model: RandomGraphModel) -> None:
    if not isinstance(model, RandomGraphModel):
        raise TypeError(f"model must be a RandomGraphModel, got {type(model).__name__}")
    if not _checks.is_concrete(model):
        raise TypeError("the model sets a shape, and its edges have no derivative; keep it outside jit, vmap and grad")
    if model.degree_trend() != "constant":
        raise ValueError(
            "local_limit needs a mean degree that stays fixed, as with edges=Bernoulli(mean_degree=c) or a sparsity "
            "c / n; if the degree grows with n, use limit"
        )


def _graph_size(model: RandomGraphModel, nodes: int) -> _GraphSize:
    try:
        with jax.core.eval_context():
            sparsity = float(model.sparsity_at(nodes))  # type: ignore[arg-type]
    except ValueError as error:
        raise ValueError(f"{error}. The law is checked on graphs of nodes / {_SMALLER}, so raise nodes=") from error
    return _GraphSize(nodes, sparsity, sparsity * known_ceiling(model.kernel))


def _draw_graphs(model: RandomGraphModel, key: Array, size: _GraphSize, count: int) -> SparseGraph:
    """Independent graphs, stacked along a first axis."""
    if not _checks.is_concrete(model, key):
        return lax.map(lambda index: _draw_graph(model, key, size, index), jnp.arange(count))
    # A list has a slot for each candidate pair, and a narrow kernel leaves most unused. Known lists can be shortened.
    with jax.core.eval_context():
        graphs = [_in_slots(jax.device_get(_draw_graph(model, key, size, index))) for index in range(count)]
    step = size.nodes // 2  # Lengths are rounded up to this, so that other keys seldom compile anew.
    length = (max(len(graph.senders) for graph in graphs) // step + 1) * step
    return jax.tree.map(lambda *parts: np.stack(parts), *(_in_slots(graph, length) for graph in graphs))


def _in_slots(graph: SparseGraph, length: int = 0) -> SparseGraph:
    """The same edges without unused slots, except for those that fill the list up to `length`."""
    used = np.flatnonzero(graph.receivers < graph.size)
    padding, unused = (0, max(length - len(used), 0)), {"senders": 0, "receivers": graph.size, "weights": 1}
    lists = {name: np.pad(getattr(graph, name)[used], padding, constant_values=unused[name]) for name in unused}
    return graph.replace(**lists)


@functools.partial(jax.jit, static_argnames="size")
def _draw_graph(model: RandomGraphModel, key: Array, size: _GraphSize, index: ArrayLike) -> Any:
    # A study first folds in its size, which is never 0. So a study with the same key draws other graphs.
    key = functools.reduce(jax.random.fold_in, (0, size.nodes, index), key)
    return model.with_fields(largest_chance=size.largest_chance).draw(key, size.nodes, None, size.sparsity)


@jax.jit
def _run(program: Program, graphs: SparseGraph) -> _Sample:
    return _Sample(graphs.latents, lax.map(jax.checkpoint(lambda graph: outputs_from_latents(program, graph)), graphs))


@jax.jit
def _summarise(values: Array, on_smaller: Array) -> tuple[Expectation, Array, Array]:
    """From values of shape (graphs, nodes, ...): their mean, where it depends on the size, and where few carry it."""
    value = values.mean(1).mean(0)
    values, on_smaller = lax.stop_gradient((values, on_smaller))
    error, smaller_error = (each.mean(1).std(0, ddof=1) / len(each) ** 0.5 for each in (values, on_smaller))
    magnitudes = jnp.abs(values)
    rounding = 16 * precision(values.dtype) * magnitudes.mean((0, 1))
    gap = jnp.abs(value - on_smaller.mean(1).mean(0))
    depends_on_size = gap > _SIGNIFICANT * jnp.hypot(error, smaller_error) + rounding

    # Few nodes carry the mean of a rare event too. That is no tail, as they are a fair share of the nonzero ones.
    shares = magnitudes / magnitudes.sum((0, 1))
    effective_nodes, nonzero = 1 / (shares**2).sum((0, 1)), (magnitudes > 0).sum((0, 1))
    rests_on_few = effective_nodes < jnp.minimum(_FEW_NODES, nonzero / _FEW_NODES)
    # An event that none of N nodes shows may have a probability of up to 3 / N, at the level of 95%.
    error += is_certain_event(value) * (error == 0) * 3 / (values.shape[0] * values.shape[1])
    error = jnp.where(depends_on_size | rests_on_few, jnp.inf, error + rounding)
    return Expectation(value, error), depends_on_size, rests_on_few
