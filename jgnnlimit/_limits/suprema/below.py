"""What a point sends to a maximum, anywhere in the support.

A climb is a gradient ascent from a pool's best point. Each trial point of a climb evaluates the layers below, whose
maxima may climb in turn. `nesting` bounds how deep that goes.
"""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jgnnlimit._core.program import Step, with_rows
from jgnnlimit._limits.points import Points
from jgnnlimit._limits.solution import Nodes, Query, Solution, Table
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._pytree import PyTree


class MaxTable(Table):
    """The table of a maximum, whose answer depends on how it is `nested`."""


class Below(struct.PyTreeNode):
    """The layers that compute the value `sent`, for a method that looks between its points."""

    solution: Solution
    sent: int = struct.field(pytree_node=False)
    nesting: int = struct.field(pytree_node=False)  # How many max layers, from the one that reads it down, may climb.
    in_climb: bool = struct.field(pytree_node=False, default=False)  # Whether this is inside a higher layer's climb.

    @classmethod
    def of(cls, solution: Solution, sent: int, nesting: int, in_climb: bool = False) -> Self:
        """Only the tables that matter are kept, all in one state, so that compiled code is shared."""
        tables = {index: table for index, table in solution.tables.items() if index <= sent}
        pooled = {index: answer for index, answer in solution.pooled.items() if index <= sent}
        return cls(nested(solution.replace(tables=tables, pooled=pooled), [], 0), sent, nesting, in_climb)

    @property
    def model(self) -> RandomGraphModel:
        return self.solution.model

    @property
    def has_maxima(self) -> bool:
        return any(isinstance(table, MaxTable) for table in self.solution.tables.values())

    def sent_at(self, points: Points, *, nesting: int, in_climb: bool = False, follows_kinks: bool = False) -> Array:
        solution = nested(self.solution, [self.sent], nesting, in_climb, follows_kinks)
        if in_climb:  # It needs derivatives only in the points, which no `stop_gradient` of the user's may halt.
            solution = lax.stop_gradient(solution.replace(program=solution.program.with_true_slope))
        return with_rows(solution.run(Nodes(points), [self.sent])[0], len(points.latents))


def is_max(step: Step) -> bool:
    return getattr(step.operation, "kind", None) == "max"


def nested(
    solution: Solution, wanted: Sequence[int], nesting: int, in_climb: bool = False, follows_kinks: bool = False
) -> Solution:
    """Let so many maxima climb inside one another. Each leaves one climb fewer to those that it reads.

    Unless it `follows_kinks`, a maximum has Danskin's derivative, which serves a climb and costs far less.
    """
    left, tables = dict.fromkeys(wanted, nesting), dict(solution.tables)
    for step in reversed(solution.program.steps):
        table = tables.get(step.output)
        if isinstance(table, MaxTable):
            tables[step.output] = table.with_fields(
                nesting=left.get(step.output, 0), in_climb=in_climb, follows_kinks=follows_kinks
            )
        if step.output in left:
            below = left[step.output] - is_max(step)
            left |= {index: max(below, left.get(index, 0)) for index in step.inputs}
    return solution.replace(tables=tables)


def messages_at(
    query: Query, x: Array, own: PyTree, points: Points, sent: Array, unweighted: Array | None = None
) -> Array:
    """The message that each point sends to its target, or -inf if it is no neighbour.

    There is one point for each target and channel, and only that channel of its message is returned.
    """
    unweighted = jnp.zeros(len(x), bool) if unweighted is None else unweighted
    pair = query.connectivity.to_measure(x, x, jnp.ones(len(x))).pair
    message = query.aggregation.on_edge(query.operands)

    def on_edge(x: Array, own: PyTree, unweighted: Array, y: Array, sent: Array, channel: Array) -> Array:
        weight, presence = pair((x, None), (y, None))
        values = message(own, sent, jnp.where(unweighted, 1, weight))
        value = jnp.where(jnp.arange(len(values)) == channel, values, 0).sum()
        return jnp.where(unweighted | (presence != 0), value, -jnp.inf)

    y, sent = (array.reshape(len(x), -1, array.shape[-1]) for array in (points.latents, sent))
    per_target = jax.vmap(jax.vmap(on_edge, (None, None, None, 0, 0, 0)), (0, 0, 0, 0, 0, None))
    values = per_target(x, own, unweighted, y, sent, jnp.arange(y.shape[1]))
    return jnp.where(points.masses > 0, values.ravel(), -jnp.inf)
