"""The limit of a program: one table for each aggregation, made from the first layer to the last."""

import functools
from collections.abc import Container, Mapping, Sequence

import jax
from flax import struct
from jax import Array, lax
from jax.tree_util import Partial

from jgnnlimit._core.aggregation import AggregationOp, Kind
from jgnnlimit._core.program import NOISE, Program, Step, Values, naming, with_rows
from jgnnlimit._limits.method import Below, Method, Query, Table
from jgnnlimit._limits.points import Connectivity, Points, as_targets
from jgnnlimit._limits.pointwise import Pointwise
from jgnnlimit._limits.second_derivative import warning_of_second_derivative
from jgnnlimit._models.models import RandomGraphModel


class Solution(struct.PyTreeNode):
    """To find any value at any points, run the program there, and let the tables do the aggregations."""

    program: Program
    model: RandomGraphModel
    tables: dict[int, Table]
    pooled: Values  # The results of the poolings, which are the same at every point.
    nesting: int = struct.field(pytree_node=False)  # How many max layers may climb inside one another.
    reading_own: frozenset[int] = struct.field(pytree_node=False)  # The aggregations in which a node hears itself.
    noisy: frozenset[int] = struct.field(pytree_node=False)  # The values that depend on a node's own noise.

    def at(
        self,
        points: Points,
        wanted: Sequence[int],
        *,
        nesting: int = 3,
        in_climb: bool = False,
        known: Values | None = None,
    ) -> list[Array]:
        """The `wanted` values. `known` holds those found at these points before, and gains the costly ones."""
        nesting_of = dict.fromkeys(wanted, min(nesting, self.nesting))
        for step in reversed(self.program.steps):  # Each maximum leaves one climb fewer to those that it reads.
            if step.output in nesting_of:
                is_max = getattr(step.operation, "kind", None) == "max"
                left = nesting_of[step.output] - is_max
                nesting_of |= {index: max(left, nesting_of.get(index, 0)) for index in step.inputs}

        def reads(step: Step) -> Sequence[int]:
            tries_own = self.tables[step.output].tries_own_point(nesting_of[step.output])
            reads_own = step.output in self.reading_own or (tries_own and step.inputs[0] not in self.noisy)
            return step.inputs if reads_own else step.inputs[1:]

        targets = functools.cache(lambda: as_targets(self.model, points.latents))

        def aggregate(step: Step, values: Values) -> Array:
            own_sent = values[step.inputs[0]] if len(reads(step)) == len(step.inputs) else None
            query = self.query(step, targets(), [values[index] for index in step.inputs[1:]], own_sent)
            result = self.tables[step.output].answer(query, self.below(step, nesting_of[step.output], in_climb))
            return self.result_of(step, result)

        known = {} if known is None else known
        known |= points.as_inputs() | self.pooled
        return self.program.run(wanted, known, aggregate, reads, {*self.tables, *self.program.outputs})

    def outputs(self, points: Points, wanted: Sequence[int], nesting: int = 3) -> list[Array]:
        """As `at`, with a row for each point even where all rows are equal."""
        results = self.at(points, wanted, nesting=nesting)
        return [with_rows(values, max(len(values), len(points.latents))) for values in results]

    def for_a_climb(self) -> "Solution":
        """The same solution, with derivatives only in the points, and with no `stop_gradient` of the user's."""
        return lax.stop_gradient(self.replace(program=self.program.with_true_slope))

    def result_of(self, step: Step, values: Array) -> Array:
        """An aggregation's values, as the layers above take them."""
        is_supremum = step.operation.kind == "max" and not Connectivity(self.model, step.operation).is_pointwise
        return warning_of_second_derivative(values, self.model) if is_supremum else values

    def query(self, step: Step, targets: Array, operands: Sequence[Array], own_sent: Array | None) -> Query:
        return Query(step.operation, Connectivity(self.model, step.operation), targets, tuple(operands), own_sent)

    def below(self, step: Step, nesting: int, in_climb: bool) -> Below:
        sent_at = Partial(_sent_at, self, _Static(step.inputs[0]))
        return Below(self.model, sent_at, nesting, in_climb, self.program.precedes_neighbors(step.inputs[0]))


@jax.tree_util.register_static
class _Static(int):
    """A number that stays a Python integer inside a pytree."""


def _sent_at(solution: Solution, sent: int, points: Points, *, nesting: int, in_climb: bool = False) -> Array:
    solution = solution.for_a_climb() if in_climb else solution
    return with_rows(solution.at(points, [int(sent)], nesting=nesting, in_climb=in_climb)[0], len(points.latents))


def solve(program: Program, model: RandomGraphModel, methods: Mapping[Kind, Method]) -> Solution:
    """Make the tables, from the first aggregation to the last.

    Each method's points carry their values up through the layers, so the work is linear in the depth.
    """
    nesting, reading_own = methods["max"].nesting if "max" in methods else 0, _reading_own(program, model)
    solution = Solution(program, model, {}, {}, nesting, reading_own, _noisy_values(program, reading_own))
    points = {kind: method.points(model) for kind, method in methods.items() if program.uses(kind)}
    known: dict[Kind, Values] = {kind: {} for kind in points}
    for step in program.aggregations:
        if Connectivity(model, step.operation).is_pointwise:
            solution = solution.replace(tables=solution.tables | {step.output: Pointwise(model, step.operation)})
            continue
        kind: Kind = step.operation.kind
        method, sources = methods[kind], points[kind]
        # Only a maximum is needed at its own points right away, to find its peaks. A pooling reads no node's rows.
        inputs = step.inputs if kind == "max" or step.operation.is_pooling else step.inputs[:1]
        sent, *operands = solution.at(sources, inputs, nesting=method.nesting_below, known=known[kind])
        query = solution.query(step, sources.latents, operands, None)
        below = solution.below(step, min(nesting, 1), in_climb=False)
        with naming(step.layer):
            table, at_sources = method.tabulate(sources, sent, query, below)
            if step.operation.is_pooling:
                pooled = table.reduce(query._replace(targets=sources.latents[:1]), below.replace(nesting=nesting))
                solution = solution.replace(pooled=solution.pooled | {step.output: solution.result_of(step, pooled)})
                continue
        solution = solution.replace(tables=solution.tables | {step.output: table})
        if at_sources is not None:
            known[kind][step.output] = solution.result_of(step, at_sources)
    return solution


def _noisy_values(program: Program, reading_own: Container[int]) -> frozenset[int]:
    """The values that depend on a node's own noise. What a node sends comes back to it only through a loop."""
    noisy = {NOISE}
    for step in program.steps:
        skips_sent = isinstance(step.operation, AggregationOp) and step.output not in reading_own
        if not noisy.isdisjoint(step.inputs[1:] if skips_sent else step.inputs):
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
