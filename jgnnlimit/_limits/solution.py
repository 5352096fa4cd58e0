"""A solved limit: one table for each aggregation, with which the program runs at any points.

A method stands in for P with finitely many points. For each aggregation of its kind it makes a table of what those
points send, and the table then answers at any target, with a value and its status.
"""

import functools
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple, Self

import numpy as np
from flax import struct
from jax import Array

from jgnnlimit._core.aggregation import AggregationOp
from jgnnlimit._core.blocks import MOST_ROWS, in_blocks
from jgnnlimit._core.program import NOISE, Program, Step, Values, with_rows
from jgnnlimit._limits.points import Connectivity, Points, as_targets
from jgnnlimit._limits.status.causes import Status, in_layer, worst
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._pytree import PyTree, PyTreeObject
from jgnnlimit._reductions.offers import is_ball


class Query(NamedTuple):
    """One aggregation at some targets."""

    aggregation: AggregationOp
    connectivity: Connectivity
    targets: Array
    operands: tuple[Array, ...]
    own_sent: Array | None = None  # What the targets themselves send, if the table asked for it.

    def with_equal_rows(self) -> "Query":
        """Repeat each target for each draw of its noise, if some operand depends on that."""
        own_sent = () if self.own_sent is None else (self.own_sent,)
        rows = max(len(values) for values in (self.targets, *own_sent, *self.aggregation.own_rows(self.operands)))
        pairs = zip(self.operands, self.aggregation.own, strict=True)
        operands = tuple(with_rows(operand, rows) if own else operand for operand, own in pairs)
        repeated = (with_rows(values, rows) for values in own_sent)
        return Query(self.aggregation, self.connectivity, with_rows(self.targets, rows), operands, *repeated)

    def in_blocks(self, function: Callable[["Query"], PyTree], *read: PyTree) -> PyTree:
        """`function(self)`, with the targets cut into blocks of one size unless it reads a tracer, as in `read`."""
        if max(map(len, self.aggregation.own_rows(self.operands)), default=0) > len(self.targets):
            return self.with_equal_rows().in_blocks(function, *read)
        own = [operand if is_own else None for operand, is_own in zip(self.operands, self.aggregation.own, strict=True)]

        def on_block(rows: tuple[Array, Array | None, list[Array | None]], *_: PyTree) -> PyTree:
            targets, own_sent, parts = rows
            operands = tuple(whole if part is None else part for part, whole in zip(parts, self.operands, strict=True))
            return function(self._replace(targets=targets, own_sent=own_sent, operands=operands))

        most = np.inf if is_ball(self.connectivity.kernel) else MOST_ROWS  # A ball has no faster path for many rows.
        return in_blocks(on_block, (self.targets, self.own_sent, own), self, *read, most=most)


class Table(PyTreeObject):
    """What a method keeps of one aggregation."""

    def answer(self, query: Query, solution: "Solution", *, with_status: bool) -> tuple[Array, Status]:
        """The aggregation at the query's targets, and its status, which may be None unless it is asked for."""
        raise NotImplementedError

    @property
    def has_status(self) -> bool:
        return False

    def tries_own_point(self) -> bool:
        """Whether `answer` would like `own_sent`, to try y = x."""
        return False


class Nodes:
    """Points, and what has been computed at them so far: the costly values, and the status of each aggregation."""

    def __init__(self, points: Points, *, with_status: bool = False) -> None:
        self.points, self.with_status = points, with_status
        self.values: Values = points.as_inputs()
        self.statuses: dict[int, Status] = {}
        self.ring_members = functools.cache(lambda rings: rings.members(points))
        self._targets: Array | None = None

    def targets(self, model: RandomGraphModel) -> Array:
        if self._targets is None:
            self._targets = as_targets(model, self.points.latents)
        return self._targets


class Solution(struct.PyTreeNode):
    program: Program
    model: RandomGraphModel
    tables: dict[int, Table]
    pooled: dict[int, tuple[Array, Status]]  # The results of the poolings, which are the same at every point.
    reading_own: frozenset[int] = struct.field(pytree_node=False)  # The aggregations in which a node hears itself.
    noisy: frozenset[int] = struct.field(pytree_node=False)  # The values that depend on a node's own noise.

    @classmethod
    def without_tables(cls, program: Program, model: RandomGraphModel) -> Self:
        reading_own = _reading_own(program, model)
        return cls(program, model, {}, {}, reading_own, _noisy_values(program, reading_own))

    @property
    def has_status(self) -> bool:
        """False if static facts show that nothing can be unresolved."""
        return any(table.has_status for table in self.tables.values()) or any(
            status is not None for _, status in self.pooled.values()
        )

    def run(self, nodes: Nodes, wanted: Sequence[int]) -> list[Array]:
        """The `wanted` values at the nodes, which keep them. A value that is the same at all has a single row."""

        def reads(step: Step) -> Sequence[int]:
            tries_own = self.tables[step.output].tries_own_point() and step.inputs[0] not in self.noisy
            return step.inputs if tries_own or step.output in self.reading_own else step.inputs[1:]

        def aggregate(step: Step, values: Values) -> Array:
            own_sent = values[step.inputs[0]] if len(reads(step)) == len(step.inputs) else None
            query = self.query(step, nodes.targets(self.model), [values[index] for index in step.inputs[1:]], own_sent)
            result, nodes.statuses[step.output] = self.tables[step.output].answer(
                query, self, with_status=nodes.with_status
            )
            return result

        for index, (result, status) in self.pooled.items():
            nodes.values[index], nodes.statuses[index] = result, status
        return self.program.run(wanted, nodes.values, aggregate, reads, {*self.tables, *self.program.outputs})

    def status(self, nodes: Nodes, wanted: int) -> Status:
        """The status of a value that `run` has found: the worst of the aggregations that enter it at the same node."""
        steps = self.steps_at_node(wanted) if nodes.with_status else []
        statuses = [(nodes.statuses.get(step.output), step.layer) for step in steps]
        return worst([in_layer(worst([status]), layer) for status, layer in statuses if status is not None])

    def steps_at_node(self, wanted: int) -> list[Step]:
        """The steps that compute a value at the node itself, from the last to the first."""
        needed, steps = {wanted}, []
        for step in reversed(self.program.steps):
            if step.output in needed:
                needed.update(_own_inputs(step, self.reading_own))
                steps.append(step)
        return steps

    def with_pooled(self, step: Step, nodes: Nodes) -> "Solution":
        """Replace a pooling's table by its answer, which any one of the nodes gets."""
        query = self.query(step, nodes.points.latents[:1], self.run(nodes, step.inputs[1:]))
        tables = dict(self.tables)
        answer = tables.pop(step.output).answer(query, self, with_status=nodes.with_status)
        return self.replace(tables=tables, pooled=self.pooled | {step.output: answer})

    def query(self, step: Step, targets: Array, operands: Sequence[Array], own_sent: Array | None = None) -> Query:
        return Query(step.operation, Connectivity(self.model, step.operation), targets, tuple(operands), own_sent)


class Method(PyTreeObject):
    """A way to compute one kind of aggregation in the limit: means, maxima or general functions."""

    def points(self, model: RandomGraphModel) -> Points:
        """The points that stand for P."""
        raise NotImplementedError

    def tabulate(self, solution: Solution, step: Step, sources: Nodes) -> Table:
        """The table of an aggregation. `solution` holds those before it, and `sources` are this method's points."""
        raise NotImplementedError

    def replicates(self, model: RandomGraphModel, program: Program) -> Sequence[Self]:
        """Methods that err independently of this one, and no less. An exact method has none."""
        return []

    def error(self, distances: Array, rounding: Array, model: RandomGraphModel, program: Program) -> Array:
        """This method's error, from the limit's distance to each replicate, and the size of one rounding."""
        return distances.max() + rounding

    def size(self, model: RandomGraphModel) -> float:
        """Roughly how many targets its points amount to, for the layers below."""
        raise NotImplementedError

    def cost(self, model: RandomGraphModel, program: Program, targets: float) -> float:
        """Roughly how many pairs' worth of work one layer takes, if it is needed at so many targets."""
        return self.size(model) * targets


def _own_inputs(step: Step, reading_own: Container[int]) -> Sequence[int]:
    """What a step reads at the node itself. What a node sends comes back to it only through a loop."""
    skips_sent = isinstance(step.operation, AggregationOp) and step.output not in reading_own
    return step.inputs[1:] if skips_sent else step.inputs


def _noisy_values(program: Program, reading_own: Container[int]) -> frozenset[int]:
    noisy = {NOISE}
    for step in program.steps:
        if not noisy.isdisjoint(_own_inputs(step, reading_own)):
            noisy.add(step.output)
    return frozenset(noisy)


def _reading_own(program: Program, model: RandomGraphModel) -> frozenset[int]:
    """The aggregations that are given what the node itself sends, for its loop.

    In a mean, the loop counts only at an isolated point. That is too rare to make every node depend on its own noise,
    so a layer that does not depend on it otherwise gives NaN there.
    """
    looped = [step for step in program.aggregations if Connectivity(model, step.operation).has_loop]
    always = {step.output for step in looped if step.operation.kind != "mean" or step.operation.reduce == "sum"}
    noisy = _noisy_values(program, always)
    adds_no_noise = (step for step in looped if step.inputs[0] not in noisy or program.outputs[step.layer + 1] in noisy)
    return frozenset(always.union(step.output for step in adds_no_noise))
