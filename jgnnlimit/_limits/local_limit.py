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
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray

from jgnnlimit import _checks
from jgnnlimit._core.program import Program, with_rows
from jgnnlimit._graphs.on_graph import outputs_from_latents
from jgnnlimit._graphs.sparse_graph import SparseGraph
from jgnnlimit._layers.forward import Count, Signal, count_on, trace_for_nodes
from jgnnlimit._layers.network import MPGNN, Layer, as_network
from jgnnlimit._limits.base import Limit, Readout, precision
from jgnnlimit._limits.points import Points
from jgnnlimit._limits.support import search_dim
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._models.sparse_bernoulli import draw_sparse, known_ceiling
from jgnnlimit._pytree import as_pytree, copied

_SMALLER, _MORE = 8, 4  # The graphs of the check have an eighth of the nodes, and are four times as many.
_SIGNIFICANT = 5  # By chance, the two sizes differ by so many standard errors about once in 10^5 means.
_FEW_NODES = 100  # If fewer carry a mean, it depends on a tail that the sample has barely seen.
_MOST_SAMPLES = 1 << 26
_WORK_OF_A_NODE = 2500  # A sampled node takes about as long as so many pairs of a limit function.
_NO_MAXIMUM = "at bounded degree a maximum over all nodes is set by ever rarer neighbourhoods, which no sample shows"


class Expectation(struct.PyTreeNode):
    """A mean under a local limit.

    Attributes:
        value: The mean, in the shape that the function returns.
        error: The standard error of each entry. It is infinite where the sample cannot tell.
    """

    value: Array
    error: Array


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

    Sums and degrees have a limit here. A warning says if the sampled graphs are too small to show it.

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


class LocalLimit(Limit):
    """The law that a network's outputs converge to at bounded degree. Build one with `local_limit`.

    `latents`, of shape (samples, dim), and `outputs`, of shape (samples, width), belong to typical nodes of an infinite
    graph. `expect` and `readout("mean")` can be differentiated in the network and the signal, but not in the model.
    `pooled_error` and `convergence_study` take a law in place of a limit.
    """

    model: RandomGraphModel
    rule = None
    resolution = 0

    def __init__(
        self, net: MPGNN | Layer, model: RandomGraphModel, signal: Signal, key: Array, nodes: int, graphs: int
    ) -> None:
        _check_model(model)
        self.nodes = _checks.integer(nodes, "nodes", minimum=256, maximum=_MOST_SAMPLES // 16)
        # With fewer graphs, their spread would be too uncertain for a standard error.
        self.graphs = _checks.integer(graphs, "graphs", minimum=16, maximum=_MOST_SAMPLES // self.nodes)
        self.net, self.model, self.signal = copied((as_network(net), model, as_pytree(signal, "signal")))
        self.key = _checks.one_key(key)
        self._large, self._small = _graph_size(model, self.nodes), _graph_size(model, self.nodes // _SMALLER)
        self._take_snapshot()
        latents, _ = self.traced_model.node_shapes()
        self.point = jax.ShapeDtypeStruct(latents.shape[1:], latents.dtype)
        for step in self.program.aggregations:
            if step.operation.kind == "max" and step.operation.view == "everyone":
                raise ValueError(f"layers[{step.layer}]: {_NO_MAXIMUM}; pool by the mean")
        self._remembered("samples", self._draw_samples, even_traced=True)
        for note in self.notes:
            warnings.warn(note, stacklevel=3)

    @property
    def latents(self) -> Float[Array, "samples dim"]:
        return lax.collapse(self._samples[0].latents, 0, 2)

    @property
    def outputs(self) -> Float[Array, "samples width"]:  # type: ignore[override]
        return lax.collapse(self._samples[0].outputs, 0, 2)

    def expect(self, fn: Callable[[Array, Array], ArrayLike]) -> Expectation:
        """The mean of `fn(x, z)`, a number or an array, over a typical node's latent point x and its output z."""
        found, notes = self._expect(fn)
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return found

    # The rest serves the study and the theory.

    @property
    def notes(self) -> tuple[str, ...]:
        return self._mean_output[1]

    def estimate(self, values: ArrayLike, others: Sequence[ArrayLike]) -> Array:
        return self._mean_output[0].error.max()

    def refined(self, budget: float) -> Self | None:
        if 4 * self.graphs * self.nodes * _WORK_OF_A_NODE > budget:
            return None
        return self.with_fields(graphs=4 * self.graphs, resolution=self.resolution + 1)

    def model_for(self, size: int) -> RandomGraphModel:
        return self.trace_again(size=size)[1] if search_dim(self.model) is None else self.traced_model

    def _outputs(self, points: Points, wanted: Sequence[int], quickly: bool = False) -> Sequence[Array]:
        if self.program.outputs[-1] in self.program.per_node:
            raise ValueError(
                "at bounded degree a node's output stays random, so it has no limit to be compared with; use "
                'law.expect, pooled_error or readout="mean", or pool inside the network'
            )
        return [with_rows(self.pooled("mean")[None], len(points.latents))]

    def pooled(self, kind: Readout) -> Array:
        if kind == "max":
            raise ValueError(f'{_NO_MAXIMUM}; use the readout "mean"')
        return self._mean_output[0].value

    def _trace(self, *, count: Count | None = None, size: int | None = None) -> tuple[Program, Any]:
        model, count = self.model.traced(size or self.nodes), count or count_on(self.nodes, self.model.self_loops)
        shapes = model.node_shapes()
        return trace_for_nodes(self.net, self.signal, shapes, shapes[0].dtype, count), model

    @property
    def _samples(self) -> tuple[_Sample, _Sample]:
        """The graphs that stand for the law, and the smaller ones that check them."""
        return self._remembered("samples", self._draw_samples)

    @property
    def _mean_output(self) -> tuple[Expectation, tuple[str, ...]]:
        return self._remembered("mean output", lambda: self._expect(lambda x, z: z))

    def _draw_samples(self) -> tuple[_Sample, _Sample]:
        large = _draw_graphs(self.traced_model, self.key, self._large, self.graphs)
        small = _draw_graphs(self.traced_model, self.key, self._small, _MORE * self.graphs)
        return _run(self.program, large), _run(self.program, small)

    def _expect(self, fn: Callable[[Array, Array], ArrayLike]) -> tuple[Expectation, tuple[str, ...]]:
        at_each_node = jax.vmap(jax.vmap(lambda x, z: _checks.floating(fn(x, z))))
        with jax.default_matmul_precision("highest"):
            values = [at_each_node(*sample) for sample in self._samples]
        found, depends_on_size, rests_on_few = _summarise(*values)
        causes = {
            f"differs between graphs of {self.nodes} and of {self.nodes // _SMALLER} nodes; raise nodes=. If the "
            "difference stays, it has no limit, like a sum over all nodes": depends_on_size,
            "is carried by a few nodes far out in its tail; raise graphs=, or bound the function": rests_on_few,
        }
        flagged = [cause for cause, where in causes.items() if _checks.is_concrete(where) and where.any()]
        return found, tuple(f"The local limit cannot tell a mean that {cause}." for cause in flagged)


def check_degree_grows(model: RandomGraphModel) -> None:
    """Refer a user of `limit` to `local_limit` if the mean degree is bounded.

    A sparsity function only draws a warning, as one may want to study how its graphs miss the limit.
    """
    if model.degree_trend() == "growing":
        return
    message = (
        "the mean degree is bounded, so a node's output stays random, and graphs do not converge to this limit, which "
        "needs a growing degree; use local_limit(net, model, signal, key)"
    )
    if model.edges is not None and model.edges.mean_degree is not None:
        raise ValueError(message)
    warnings.warn(message, stacklevel=4)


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
        graphs = [_used_slots(jax.device_get(_draw_graph(model, key, size, index))) for index in range(count)]
    step = size.nodes // 2  # Lengths are rounded up to this, so that other keys seldom compile anew.
    length = (max(len(graph.senders) for graph in graphs) // step + 1) * step
    return jax.tree.map(lambda *parts: np.stack(parts), *(_padded(graph, length) for graph in graphs))


@functools.partial(jax.jit, static_argnames="size")
def _draw_graph(model: RandomGraphModel, key: Array, size: _GraphSize, index: ArrayLike) -> SparseGraph:
    # A study first folds in its size, which is never 0. So a study with the same key draws other graphs.
    key = functools.reduce(jax.random.fold_in, (0, size.nodes, index), key)
    latents, noise = model.draw_nodes(key, size.nodes)
    options: dict[str, Any] = {"self_loops": model.self_loops, "noise": noise, "count": None}
    sparsity = jnp.asarray(size.sparsity)
    return draw_sparse(key, model.kernel, latents, sparsity, largest_chance=size.largest_chance, **options)


def _used_slots(graph: SparseGraph) -> SparseGraph:
    used = np.flatnonzero(graph.receivers < graph.size)  # An unused slot has the receiver `graph.size`.
    return graph.replace(senders=graph.senders[used], receivers=graph.receivers[used], weights=graph.weights[used])


def _padded(graph: SparseGraph, length: int) -> SparseGraph:
    def pad(values: Array, unused: int) -> np.ndarray:
        return np.pad(values, (0, length - len(values)), constant_values=unused)

    receivers = pad(graph.receivers, graph.size)
    return graph.replace(senders=pad(graph.senders, 0), receivers=receivers, weights=pad(graph.weights, 1))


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
    error = jnp.where(depends_on_size | rests_on_few, jnp.inf, error + rounding)
    return Expectation(value, error), depends_on_size, rests_on_few
