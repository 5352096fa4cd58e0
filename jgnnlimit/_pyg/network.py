"""The layers of a converted network. Each evaluates one round of a plan, through an ordinary `Neighborhood`.

Here a program is the list of instructions recorded from PyTorch, and an `int` such as `index`, `root` or `message` is
the place of an instruction in it. The features at a depth hold the values `plan.columns[depth]` side by side.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jgnnlimit._core.neighborhood import Neighborhood, ViewName
from jgnnlimit._core.traced import ZERO_GUARD
from jgnnlimit._layers.network import MPGNN, Layer
from jgnnlimit._numerics import divide
from jgnnlimit._pyg.instructions import (
    POS,
    X,
    as_recorded,
    edge_operations,
    evaluate,
    has_loops_apart,
    is_of_sender,
    on_edges,
)
from jgnnlimit._pyg.operations import exp_below
from jgnnlimit._pyg.plan import Plan, message_of_sender


class ConvertedNetwork(MPGNN):
    """Holds each weight once, under its name in PyTorch, so those that several layers use stay tied.

    A module that reads positions may accept them in several dimensions, such as 2 and 3, and has one plan for each.
    """

    def __init__(self, plans: Sequence[Plan], weights: Mapping[str, nnx.Variable]) -> None:
        self.plans = tuple(plans)
        names = [name for plan in plans for each in plan.rounds for name in each.arrays]
        self.weights = nnx.data({name: weights[name] for name in names})

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers, in order."""
        return tuple(ConvertedLayer(self.plans, depth + 1, self.weights) for depth in range(len(self.plans[0].rounds)))


class ConvertedLayer(Layer):
    """The layer that makes the features at `depth`."""

    def __init__(self, plans: tuple[Plan, ...], depth: int, weights: Mapping[str, nnx.Variable]) -> None:
        self.plans, self.depth = plans, depth
        self.weights = nnx.data({name: weights[name] for plan in plans for name in plan.rounds[depth - 1].arrays})

    def aggregate(self, neighbors: Neighborhood) -> Array:
        plan = self._plan_for(neighbors)
        this_round, weights = plan.rounds[self.depth - 1], {name: value[...] for name, value in self.weights.items()}
        rows = _Rows(plan, weights, neighbors.own.dtype)

        def features_at(depth: int) -> Array:
            if depth > 0:
                return neighbors.earlier(depth)
            return jnp.hstack([neighbors.earlier(0) if place == X else neighbors.latents for place in plan.columns[0]])

        def node(earlier: dict[int, Array], reduced: dict[int, Array]) -> Array:
            known = {index: row.reshape(plan.program[index].shape) for index, row in reduced.items()}
            for depth, row in earlier.items():
                known |= rows.unpack(depth, row)
            return rows.pack(plan.columns[self.depth], known)

        senders = neighbors.with_features(features_at(self.depth - 1))
        reduced = {index: _Reduction(rows, self.depth - 1, index, senders).result() for index in this_round.reductions}
        return jax.vmap(node, axis_size=len(neighbors.own))(
            {depth: features_at(depth) for depth in this_round.reads}, reduced
        )

    def _plan_for(self, neighbors: Neighborhood) -> Plan:
        dims = [plan.width_of(POS) for plan in self.plans]
        dim = dims[0] and neighbors.latents.shape[1]  # None if the module reads no positions.
        if dim not in dims:
            raise ValueError(
                f"the module was converted for positions of dimension {' or '.join(map(str, dims))}, got {dim}; if it "
                f"takes those too, pass pos_channels={dim} to from_pyg"
            )
        plan, width = self.plans[dims.index(dim)], neighbors.earlier(0).shape[1]
        if plan.width_of(X) not in (None, width):
            raise ValueError(
                f"the module was converted for features of width {plan.width_of(X)}, got {width}; if it takes that "
                f"width too, pass in_channels={width} to from_pyg"
            )
        return plan


class _Rows:
    """Converts between the program's values at one node or edge, and the flat vectors that layers work with."""

    def __init__(self, plan: Plan, weights: Mapping[str, Array], dtype: Any) -> None:
        self.plan, self.weights, self.dtype = plan, weights, dtype

    def evaluate(self, roots: Sequence[int], known: Mapping[int, Array]) -> list[Array]:
        """The values of `roots`. Truth values and plain numbers take the type of the features."""
        values = evaluate(self.plan.program, roots, known, self.weights)
        return [value.astype(jnp.result_type(value, self.dtype)) for value in values]

    def pack(self, roots: Sequence[int], known: Mapping[int, Array]) -> Array:
        return jnp.concatenate([value.ravel() for value in self.evaluate(roots, known)])

    def unpack(self, depth: int, row: Array) -> dict[int, Array]:
        shapes = {index: self.plan.program[index].shape for index in self.plan.columns[depth]}
        starts = np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1].tolist()
        return {index: part.reshape(shapes[index]) for index, part in zip(shapes, jnp.split(row, starts), strict=True)}


class _Reduction:
    """One "reduce" instruction, among nodes that hold the features of `depth`. `Instruction` lists the kinds.

    With `loops_apart`, the loops that the module has added stay out of `neighbors`, and their messages are added after.
    """

    def __init__(self, rows: _Rows, depth: int, index: int, neighbors: Neighborhood) -> None:
        self.rows, self.depth, self.index, self.program = rows, depth, index, rows.plan.program
        self.kind, self.edges, message, detail = self.program[index].arguments
        self.message, self.detail = message.index, detail and detail.index
        operands = self.program[index].operands
        self.loops_apart = has_loops_apart(self.program, self.edges, operands)
        if self.kind == "max" and "is_loop" not in edge_operations(self.program, operands):
            self.loops_apart = False  # A maximum does not notice that a loop is repeated.
        self.weighted = "edge_weight" in edge_operations(self.program, operands)
        self.without_view = neighbors.reversed() if self.edges.at == "source" else neighbors
        self.neighbors = self._as_in_pyg(self.without_view)

    def _as_in_pyg(self, neighbors: Neighborhood) -> Neighborhood:
        """The view of the edges that matches PyG's.

        There an added loop has weight 1, and so has every edge of a layer that reads no weights.
        """
        view: ViewName | None = "loops" if self.edges.has_added_loops and not self.loops_apart else self.edges.view
        if view == "loops" and self.weighted:
            return neighbors.with_unit_loops()
        neighbors = neighbors if view is None else neighbors.view(view)
        return neighbors if self.weighted or view == "everyone" else neighbors.unweighted()

    def result(self) -> Array:
        return as_recorded(self.program[self.index], self._reduce())

    def _reduce(self) -> Array:
        if self.kind == "loop":
            return self._on_own_loop(self._on_edge(self.message), self.neighbors.own)
        if self.kind == "symmetric":
            return self.neighbors.symmetric_average(self._psi(self.message))
        if self.kind == "attend":
            return self._attend()
        psi = message_of_sender(self.program, self.index)
        # A loop of weight 1 may win a maximum, for which the limit needs the node's own features.
        if self.kind == "largest" or (self.kind == "max" and self.weighted and self.edges.has_added_loops):
            psi = None
        return self._over_edges(self.kind, self._on_edge(self.message), self.neighbors.own, psi)

    def _attend(self) -> Array:
        """A softmax-weighted mean: by `Neighborhood.attend` if that fits, and otherwise in two passes over edges."""
        neighbors, logits, message = self.neighbors, self._on_edge(self.detail), self._on_edge(self.message)
        heads, shape = self.program[self.detail].shape, self.program[self.message].shape
        # `attend` takes messages of the sender alone, in which each head weighs one run of adjacent channels. That
        # holds if the logits vary only along the message's leading `axes`, as (1, heads, 1) does in (1, heads, width).
        axes = max((axis + 1 for axis, length in enumerate(heads) if length > 1), default=0)
        in_runs = axes == 0 or (len(heads) == len(shape) and heads[:axes] == shape[:axes])
        if in_runs and is_of_sender(self.program, self.message, self.edges) and not self.loops_apart:
            return neighbors.attend(self._psi(self.message), logits=logits)

        def for_each_channel(values: Array) -> Array:
            return jnp.broadcast_to(values.reshape(heads), shape).ravel()

        def terms(own: tuple[Array, Array], *edge: Array, is_loop: bool = False) -> Array:
            """One edge's terms of the softmax's numerator and denominator, side by side."""
            receiver, largest_logit = own
            powers = exp_below(logits(receiver, *edge, is_loop=is_loop), largest_logit)
            return jnp.concatenate([for_each_channel(powers) * message(receiver, *edge, is_loop=is_loop), powers])

        largest = jax.lax.stop_gradient(self._over_edges("largest", logits, neighbors.own))
        weighted_sum, total = jnp.split(
            self._over_edges("mean", terms, (neighbors.own, largest)), [math.prod(shape)], 1
        )
        with jax.named_scope(ZERO_GUARD):
            return divide(weighted_sum, jax.vmap(for_each_channel)(total))

    def _over_edges(self, kind: str, fn: Callable[..., Array], own: Any, psi: int | None = None) -> Array:
        """Reduce `fn(own_i, z_j, w_ij)`. It is faster if `psi` gives the place of ψ, for a message w_ij ψ(z_j)."""
        neighbors = self.neighbors

        def without_added_loops(kind: str) -> Array:
            if kind == "largest":
                return neighbors.largest_of_pairs(fn)
            if psi is not None:
                return getattr(neighbors, kind)(self._psi(psi))
            return getattr(neighbors, f"pair_{kind}")(fn, own=own)

        if not self.loops_apart:
            return without_added_loops(kind)
        on_loop, loops = self._on_own_loop(fn, own), self._added_loops()
        if kind in ("max", "largest"):
            others, has_others = without_added_loops(kind), neighbors.unweighted().mean(_one) > 0
            return jnp.where(loops > 0, jnp.maximum(jnp.where(has_others, others, -jnp.inf), on_loop), others)
        total = without_added_loops("sum") + loops * on_loop
        return total if kind == "sum" else total / (neighbors.unweighted().sum(_one) + loops)

    def _added_loops(self) -> Any:
        """The number of loops that the module has added at each node."""
        if not self.edges.missing_loops:
            return self.edges.extra_loops
        # A node lacks a loop if adding one of weight 1 raises its degree.
        gain = self.without_view.with_unit_loops().sum(_one) - self.without_view.sum(_one)
        return self.edges.extra_loops + jnp.clip(gain, 0, 1)

    def _on_own_loop(self, fn: Callable[..., Array], own: Any) -> Array:
        features = self.neighbors.own
        return jax.vmap(functools.partial(fn, is_loop=True))(own, features, jnp.ones(len(features), features.dtype))

    def _psi(self, message: int) -> Callable[[Array], Array]:
        """A message that reads only its sender, as a function of the sender's features."""
        return lambda sender: self._on_edge(message)(None, sender, None)

    def _on_edge(self, root: int) -> Callable[..., Array]:
        """The function that evaluates the instruction `root` on one edge, from the features at its two ends."""

        def fn(receiver: Array, sender: Array, w: Array, is_loop: bool = False) -> Array:
            known = {}
            for index in on_edges(self.program, [root]):
                value = self.program[index]
                if value.operation in ("edge_weight", "is_loop"):
                    known[index] = jnp.full(value.shape, w if value.operation == "edge_weight" else is_loop)
                elif value.operation in ("source", "target"):
                    end = self.rows.unpack(self.depth, receiver if value.operation == self.edges.at else sender)
                    known[index] = as_recorded(value, *self.rows.evaluate(value.operands, end))
            return self.rows.pack([root], known)

        return fn


def _one(features: Array) -> Array:
    return jnp.ones(1, features.dtype)
