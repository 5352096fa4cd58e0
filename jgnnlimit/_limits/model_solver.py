"""The limit on a random graph model (W, P): one call of `solve`, and further calls with one setting changed.

| what is changed | what the difference shows |
|---|---|
| the methods, to their replicates | the error |
| an eigenfunction, to its other sign or basis | the part of the error that is left to chance |
| how far the searches stay from the edge of the support | a maximum that keeps growing |
| the number of terms in a sum, or of an `Aggregation`'s neighbours | a network that has no limit |
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit import _checks
from jgnnlimit._core.extended_range import in_extended_range
from jgnnlimit._core.program import Program, with_rows
from jgnnlimit._core.traced import Traced, may_jump
from jgnnlimit._limits.means.eigenfunctions import Eigenfunctions
from jgnnlimit._limits.means.multiset import Multiset
from jgnnlimit._limits.means.rules import Rule
from jgnnlimit._limits.methods import Methods, solve
from jgnnlimit._limits.points import Points, reordered, visits_only_reach
from jgnnlimit._limits.solution import Nodes, Solution
from jgnnlimit._limits.solver import Expectation, Readout, Solver, is_certain_event, once, rounding
from jgnnlimit._limits.status import derivatives, settling
from jgnnlimit._limits.status.causes import Cause, Status, explain, in_layer, overall, worst
from jgnnlimit._limits.status.check_sample import CheckSample
from jgnnlimit._limits.suprema.grid import Grid
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._numerics import namespace, on_host
from jgnnlimit._reductions.balls import nearby_order

_RARE = 0.01  # The share of typical points that may be unresolved before a value comes with a warning.
_CHEAP = 1e7  # A limit that visits fewer pairs in a layer costs less than compiling a coarser one.


class ModelSolver(Solver):
    """`program_for(count)` is the program whose `Aggregation` layers are handed so many neighbours.

    The last `refinements` steps of the resolution were asked for by a study or a search. They may change the kind of
    the rule, and do so if the integrands are `rough`.
    """

    def __init__(
        self,
        program_for: Callable[[int], Program],
        model: RandomGraphModel,
        rule: Rule | None,
        resolution: int,
        refinements: int = 0,
        rough: bool = False,
    ) -> None:
        self.program_for, self.model, self.rule = program_for, model, rule
        self.resolution, self.refinements, self.rough = resolution, refinements, rough
        neighbors = Multiset.fitting(4.0**resolution).count
        self.as_written, self.program = program_for(neighbors), self._program(neighbors)
        self.methods = Methods.fitting(model, self.program, rule, resolution, refinements, rough)
        self.is_concrete = _checks.is_concrete(self.program, model, rule)
        if not self.is_concrete:  # Only now is the trace that is running sure to outlive all uses of this solver.
            vars(self)["solution"] = self.solution
            vars(self)["_other_size"] = self._other_size
            vars(self)["_refusal"] = self._refusal

    @once
    def solution(self) -> Solution:
        return solve(self.program, self.model, self.methods, with_status=True)

    def outputs(self, points: Points, depths: Sequence[int] = (-1,), *, quickly: bool = False) -> list[Array]:
        given, (points, restored) = points, self._arranged(points)
        values = self._run(self.solution, Nodes(points), depths, quickly=quickly)
        if self._other_size is not None and len(depths) > 1:  # Between a sum and its cancellation there is no limit.
            others = self._run(self._other_size, Nodes(points), depths)
            values = [jnp.where(settling.differs(*both), jnp.nan, both[0]) for both in zip(values, others, strict=True)]
        values = [self._unless_refused(restored(each)) for each in values]
        return derivatives.at_points(values, self.as_written, self.model, given, depths)

    def replicated(self, points: Points) -> list[Array]:
        points, restored = self._arranged(points)
        return [restored(self._run(solution, Nodes(points))[0]) for _, solution in self._replicates]

    def status(self, points: Points) -> Status:
        return worst([self._with_status(points)[1], self._findings])

    def error(self, points: Points) -> tuple[Array, Status]:
        if self.program.uses("max"):
            points = self.methods.max.where_to_compare(self.model, points)
        nodes = Nodes(self._arranged(points)[0], with_status=True)
        (values,) = self._run(self.solution, nodes)
        error = self._estimate(
            values, [self._run(solution, Nodes(nodes.points))[0] for _, solution in self._replicates]
        )
        return error, worst([self._status(nodes, values, error), self._findings])

    def readout(self, kind: Readout) -> tuple[Array, Status]:
        if kind == "mean":
            return self._mean._pooled()
        values = derivatives.of_supremum(self._highest(self.methods, self.solution), self.as_written, self.model)
        grows: Any = False
        if self._short_of_edge:
            far, near = (self._highest(*each) for each in self._short_of_edge)
            grows = settling.grows_at_edge(far, near, values).any()
        typical = overall(self._typical_status(), 0)
        return self._unless_refused(values[0]), worst([in_layer(Cause.EDGE * grows, self.program.depth - 1), typical])

    def readout_error(self, kind: Readout) -> tuple[Array, Status]:
        if kind == "mean":
            return self._mean.error(self._any_point)
        values, status = self.readout(kind)
        others = [self._highest(*each)[0] for each in self._replicates]
        return self._estimate(values, others), worst([status, self._findings])

    def mean_of(self, function: Traced) -> tuple[Expectation, Status]:
        solver = self._with_mean_readout(function)
        values, status = solver._pooled()
        others = [row[0] for row in solver.replicated(self._any_point)]
        errors = jax.vmap(solver._estimate)(*jax.lax.stop_gradient((values, others)))
        if others and may_jump([function.code]):  # All replicates may miss an event, or miscount it by a node.
            nodes = jnp.where(is_certain_event(values), 3, (values > 0) & (values < 1))
            errors += nodes * solver.methods.mean.point_mass(self.model)
        return Expectation(values, errors), worst([status, solver._findings])

    def coarse(self) -> "ModelSolver | None":
        if self.rule is not None or self.program.uses("apply") or self._work() < _CHEAP:
            return None
        if isinstance(self.methods.max, Grid) and not self.program.uses("mean"):
            return None  # A second grid takes longer to compile than the first to use.
        coarse = ModelSolver(self.program_for, self.model, None, self.resolution - 2)
        return coarse if coarse._work() < self._work() / 4 else None

    def refined(self, budget: float) -> "ModelSolver | None":
        rough = self.rough or (self.is_concrete and self._findings is not None and bool(self._findings.any()))
        finer = ModelSolver(self.program_for, self.model, self.rule, self.resolution + 1, self.refinements + 1, rough)
        return finer if self._work() < finer._work() <= budget else None

    @once
    def notes(self) -> tuple[str, ...]:  # type: ignore[override]
        status = overall(worst([self._findings, self._typical_status()]), _RARE)
        return (explain(status),) if status else ()

    @property
    def depends_on_noise(self) -> bool:
        noisy = Solution.without_tables(self.program, self.model).noisy
        return self.model.noise is not None and self.program.outputs[-1] in noisy

    @property
    def is_slow(self) -> bool:
        return self.methods.max.is_slow(self.program)

    def check(self) -> None:
        """Refuse a rule that does not fit, and outside `jit` an invalid kernel or a network that has no limit."""
        if self.program.uses("mean"):
            self.methods.mean.rule.check(self.model.distribution)
        if self.is_concrete:
            with jax.core.eval_context():
                self._sample.check_kernel()
            self._refuse()

    def _program(self, count: int) -> Program:
        program = self.program_for(count)
        return in_extended_range(program, self.model.node_shapes()) if program.has_sums else program

    def _arranged(self, points: Points) -> tuple[Points, Callable[[Array], Array]]:
        """The points with nearby ones together, if that saves pairs, and what puts results back into their order."""
        most_sources = max(
            (method.size(self.model) for method in self.methods.in_use(self.program).values()), default=0
        )
        if len(points.latents) == 1 or not visits_only_reach(self.model.kernel, int(most_sources)):
            return points, lambda values: values
        order = nearby_order(points.latents)
        return reordered(points, order), lambda values: reordered(values, order.argsort())

    def _run(
        self, solution: Solution, nodes: Nodes, depths: Sequence[int] = (-1,), *, quickly: bool = False
    ) -> list[Array]:
        """The features at these depths, with a row for each point even where all rows are equal."""
        wanted = [solution.program.outputs[depth] for depth in depths]
        results = self.methods.max.for_targets(solution, wanted, quickly=quickly).run(nodes, wanted)
        return [with_rows(values, max(len(values), len(nodes.points.latents))) for values in results]

    def _solved(self, *variants: Methods) -> list[tuple[Methods, Solution]]:
        return [(methods, solve(self.program, self.model, methods)) for methods in variants]

    def _work(self) -> float:
        return self.methods.work(self.model, self.program)

    # The error.

    @once
    def _replicates(self) -> list[tuple[Methods, Solution]]:
        """The limit by other methods, and then by its own with each of the other choices of eigenfunctions."""
        replicates: list[Any] = self._solved(*self.methods.replicates(self.model, self.program))
        choices = [
            solve(self.program, self.model, self.methods, given={index: choice})
            for index, table in self._eigenfunctions.items()
            for choice in table.other_choices([solution.tables[index] for _, solution in replicates])
        ]
        return replicates + [(self.methods, solution) for solution in choices]

    @property
    def _eigenfunctions(self) -> dict[int, Any]:
        tables = self.solution.tables if self.program.has_eigenvectors else {}
        return {index: table for index, table in tables.items() if isinstance(table, Eigenfunctions)}

    def _estimate(self, values: Array, others: Sequence[Array]) -> Array:
        values, others = on_host((values, others))
        xp = namespace(values, others)
        distances = xp.asarray([xp.abs(other - values).max() for other in others], values.dtype)
        by_methods = len(others) - sum(table.sent.shape[1] for table in self._eigenfunctions.values())
        error = self.methods.error(self.model, self.program, distances[:by_methods], rounding(values))
        error += distances[by_methods:].max(initial=0)
        has_nan = xp.asarray([xp.isnan(each).any() for each in (values, *others)]).any()  # A maximum may drop it.
        return xp.where(has_nan, np.nan, error).astype(values.dtype)  # type: ignore[no-any-return]

    # The status at given points.

    def _with_status(self, points: Points) -> tuple[Array, Status]:
        """The last layer's features and their status, with the rows in any order."""
        nodes = Nodes(self._arranged(points)[0], with_status=True)
        (values,) = self._run(self.solution, nodes)
        return values, self._status(nodes, values)

    def _status(self, nodes: Nodes, values: Array, error: Any = np.inf) -> Status:
        """The status of the last layer's `values` at the nodes. A growth below their `error` is taken for noise."""
        found = [self.solution.status(nodes, self.program.outputs[-1])]
        if self._other_size is not None:
            (others,) = self._run(self._other_size, Nodes(nodes.points))
            found.append(in_layer(Cause.SUM * settling.differs(values, others).any(1), self.program.depth - 1))
        if self.program.uses("max") and self._short_of_edge:
            far, near = (self._run(solution, Nodes(nodes.points))[0] for _, solution in self._short_of_edge)
            layer = next(step.layer for step in self.program.aggregations if step.operation.kind == "max")
            found.append(in_layer(Cause.EDGE * settling.grows_at_edge(far, near, values, error).any(1), layer))
        return worst(found)

    def _typical_status(self) -> Status:
        has_checks = self.solution.has_status or (self.program.uses("max") and self._short_of_edge)
        return self._with_status(self._sample.typical(16 if self.is_slow else 256))[1] if has_checks else None

    @once
    def _short_of_edge(self) -> list[tuple[Methods, Solution]]:
        """The limit with its searches stopped far from the edge of the support, and near to it, if that may matter."""
        searches = self.methods.max.short_of_edge(self.model, self.program)
        return self._solved(*(self.methods._replace(max=search) for search in searches))

    # The status of the limit as a whole.

    @once
    def _sample(self) -> CheckSample:
        return CheckSample(self.program, self.model, self.methods.mean)

    @once
    def _findings(self) -> Status:
        clouds = settling.clouds_approach(self.program, self.model, self.methods) if self.model.is_pointwise else None
        return worst([self._sample.status(), clouds, self._refusal])

    @once
    def _other_size(self) -> Solution | None:
        """The limit by the same rule for graphs of another size, if it has sums, which might notice."""
        if not self.program.has_sums:
            return None
        return self._solved(self.methods._replace(mean=self.methods.mean.replace(sum_seed=1)))[0][1]

    @once
    def _refusal(self) -> Status:
        """Whether the network has no limit, as an output never settles when the number of neighbours grows."""
        found, depths = [], range(self.program.depth + 1)
        if self._other_size is not None:
            points = self._sample.typical(256)
            both = (self._run(solution, Nodes(points), depths) for solution in (self.solution, self._other_size))
            found.append(settling.sums_cancel(*both))
        if self.program.uses("apply"):
            coarse = Methods.fitting(self.model, self.program, self.rule, min(self.resolution, -2))
            found.append(settling.aggregations_settle(self._program, self.model, coarse, self._sample.typical(8)))
        for step in self.program.aggregations:
            if step.output in self._eigenfunctions:
                found.append(in_layer(Cause.RANK * self._eigenfunctions[step.output].has_failed, step.layer))
        return worst(found)

    def _refuse(self) -> None:
        if self.is_concrete and self._refusal is not None and self._refusal.any():
            raise ValueError(explain(self._refusal.max()))

    def _unless_refused(self, values: Array) -> Array:
        if self._refusal is None:
            return values
        self._refuse()
        # As a factor, the NaN reaches the derivatives too.
        return values if self.is_concrete else values * jnp.where(self._refusal.any(), jnp.nan, 1).astype(values.dtype)

    # Readouts.

    @once
    def _mean(self) -> "ModelSolver":
        return self._with_mean_readout()

    def _with_mean_readout(self, function: Traced | None = None) -> "ModelSolver":
        """The solver of the same network with one more layer, which takes a mean over all nodes."""

        def program_for(count: int) -> Program:
            return self.program_for(count).with_mean_readout(function)

        rule, distribution = self.rule, self.model.distribution
        if rule is None and function is not None and may_jump([function.code]):
            # A grid places the edge of an event only as finely as one of its axes, so Sobol points take over.
            default = Methods.fitting(self.model, self.program, None, 0).mean.rule
            rule = default.refined(distribution, rough=True).scaled(1 / 4, distribution) if default.on_grid else None
        return ModelSolver(program_for, self.model, rule, self.resolution, self.refinements, self.rough)

    def _pooled(self) -> tuple[Array, Status]:
        """The output of a network that ends in a pooling."""
        values, status = self._with_status(self._any_point)
        (values,) = derivatives.at_points([values], self.as_written, self.model, self._any_point, [-1])
        return self._unless_refused(values[0]), status

    @property
    def _any_point(self) -> Points:
        latents, _ = self.model.node_shapes()
        return Points(np.zeros(latents.shape, latents.dtype))  # type: ignore[arg-type]

    def _highest(self, methods: Methods, solution: Solution) -> Array:
        return methods.max.highest(solution)[None]
