"""The limit on parts of one graph, which is the network on the whole of it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jgnnlimit import _checks
from jgnnlimit._core.program import LATENTS, Program
from jgnnlimit._graphs.on_graph import check_attention, run_on_graph
from jgnnlimit._layers.forward import Count, Signal, count_on, trace_for_nodes
from jgnnlimit._layers.network import MPGNN, Layer, as_network
from jgnnlimit._limits.base import Limit, Readout, pool
from jgnnlimit._limits.points import Points
from jgnnlimit._models.subgraphs import WholeGraphModel
from jgnnlimit._pytree import PyTreeObject, as_pytree, copied
from jgnnlimit._reductions.tiles import look_up


class _NodeFeatures(PyTreeObject):
    """The signal that looks a node's features up by its number."""

    def __init__(self, features: Array) -> None:
        self.features = features

    def __call__(self, node: Array) -> Array:
        return self.features[node[0]]


class WholeGraphLimit(Limit):
    model: WholeGraphModel
    rule = None

    def __init__(self, net: MPGNN | Layer, model: WholeGraphModel, signal: Signal | ArrayLike) -> None:
        if not callable(signal):
            features = _checks.matrix(signal, "signal", "(nodes, width)")
            if len(features) != model.graph.size:
                raise ValueError(
                    f"features must have {model.graph.size} rows, one for each node, got shape {features.shape}"
                )
            signal = _NodeFeatures(features)
        self.net, self.model, self.signal = copied((as_network(net), model, as_pytree(signal, "signal")))
        self.resolution, self.point = 0, jax.ShapeDtypeStruct((1,), jnp.int32)
        self._take_snapshot()
        self._on_whole_graph(even_traced=True)

    def _trace(self, *, count: Count | None = None, size: int | None = None) -> tuple[Program, WholeGraphModel]:
        graph = self.model.graph
        count = count or count_on(graph.size, graph.self_loops)
        return trace_for_nodes(self.net, self.signal, self.model.node_shapes(), graph.dtype, count), self.model

    def _on_whole_graph(self, *, even_traced: bool = False) -> dict[int, Array]:
        """The features of all nodes at each depth, by their number in the program. They are computed once."""

        def run() -> dict[int, Array]:
            program, graph = self.program, self.model.graph
            outputs = run_on_graph(program, graph, {LATENTS: graph.latents}, program.outputs)
            if _checks.is_concrete(outputs) and np.isnan(outputs[-1]).any():
                check_attention(program, graph, {LATENTS: graph.latents})
            return dict(zip(program.outputs, outputs, strict=True))

        return self._remembered("outputs", run, even_traced=even_traced)

    def _points(self, x: ArrayLike, noise: ArrayLike | None, needs_noise: bool) -> Points:
        if _checks.is_concrete(x) and not np.isin(x, np.arange(self.model.graph.size)).all():
            raise ValueError(f"x must hold node numbers from 0 to {self.model.graph.size - 1}")
        return super()._points(x, noise, needs_noise)

    def _outputs(self, points: Points, wanted: Sequence[int], quickly: bool = False) -> Sequence[Array]:
        outputs = self._on_whole_graph()
        return [look_up(outputs[index], points.latents[:, 0]) for index in wanted]

    def pooled(self, kind: Readout) -> Array:
        return pool(self._on_whole_graph()[self.program.outputs[-1]], kind)
