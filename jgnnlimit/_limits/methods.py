"""The methods of a limit, one for each kind of aggregation, and `solve`, which applies them."""

from typing import Any, NamedTuple, Self

from jax import Array

from jgnnlimit._core.program import Program, naming
from jgnnlimit._limits.means.integration import Integration
from jgnnlimit._limits.means.multiset import Multiset
from jgnnlimit._limits.means.pointwise import Pointwise
from jgnnlimit._limits.means.rules import Rule
from jgnnlimit._limits.points import Connectivity, with_measured_balls
from jgnnlimit._limits.solution import Method, Nodes, Solution, Table
from jgnnlimit._limits.suprema import SUPREMA
from jgnnlimit._limits.suprema.base import Supremum
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._numerics import namespace

_TYPICAL_TARGETS = 4096  # At how many points a limit is assumed to be evaluated.


class Methods(NamedTuple):
    """The fields are named by `AggregationOp.kind`. A readout may use a method that no layer does."""

    mean: Integration
    max: Supremum
    apply: Multiset

    @classmethod
    def fitting(
        cls,
        model: RandomGraphModel,
        program: Program,
        rule: Rule | None,
        resolution: int,
        refinements: int = 0,
        rough: bool = False,
    ) -> Self:
        """The methods at `resolution`, whose last `refinements` steps may change the kind of a default rule."""
        means = Integration.fitting(model, program, rule, 4.0 ** (resolution - refinements))
        for _ in range(refinements if program.uses("mean") or model.is_directed else 0):  # A rule also measures balls.
            means = means.refined(model, program, keep_kind=rule is not None, rough=rough)
        maxima = next(filter(None, (method.fitting(model, program, 4.0**resolution) for method in SUPREMA)))
        return cls(means, maxima, Multiset.fitting(4.0**resolution))

    def in_use(self, program: Program) -> dict[str, Method]:
        return {kind: method for kind, method in self._asdict().items() if program.uses(kind)}  # type: ignore[arg-type]

    def replicates(self, model: RandomGraphModel, program: Program) -> list["Methods"]:
        """Each replicate varies all methods at once, so the limit is solved only as often as one of them asks."""
        count = max((len(method.replicates(model, program)) for method in self.in_use(program).values()), default=0)
        choices: list[Any] = [
            method.replicates(model, program) or [method] for method in self
        ]  # An exact one stays as it is.
        return [Methods(*(others[k % len(others)] for others in choices)) for k in range(count)]

    def error(self, model: RandomGraphModel, program: Program, distances: Array, rounding: Array) -> Array:
        """The distances to the replicates do not tell which method caused them, so each method reads them all."""
        inexact = [method for method in self.in_use(program).values() if method.replicates(model, program)]
        errors = [method.error(distances, rounding, model, program) for method in inexact]
        return namespace(distances, rounding).asarray([*errors, rounding]).max()

    def work(self, model: RandomGraphModel, program: Program) -> float:
        """Roughly how many pairs one layer visits, while the limit is built and then evaluated."""
        used = self.in_use(program)
        # A method's points are targets for the layers below it. Means in the first layer alone add no such targets.
        above = [method for kind, method in used.items() if kind != "mean" or program.uses("mean", slice(1, None))]
        targets = _TYPICAL_TARGETS + sum(method.size(model) for method in above)
        return sum(method.cost(model, program, targets) for method in used.values())


def solve(
    program: Program,
    model: RandomGraphModel,
    methods: Methods,
    *,
    with_status: bool = False,
    given: dict[int, Table] | None = None,
) -> Solution:
    """Make the tables, from the first aggregation to the last, except for those that are `given`.

    Each method's points carry their values and statuses up through the layers, so the work is linear in the depth.
    """
    model = with_measured_balls(model, methods.mean.nodes)
    solution, used = Solution.without_tables(program, model), methods.in_use(program)
    sources = {kind: Nodes(method.points(model), with_status=with_status) for kind, method in used.items()}
    for step in program.aggregations:
        aggregation, nodes = step.operation, sources[step.operation.kind]
        below = methods.max.for_sources(solution, step)
        with naming(step.layer):
            if given and step.output in given:
                table = given[step.output]
            elif Connectivity(model, aggregation).is_pointwise:
                table = Pointwise(model, aggregation)
            else:
                table = used[aggregation.kind].tabulate(below, step, nodes)
            solution = solution.replace(tables=solution.tables | {step.output: table})
            if aggregation.is_pooling:
                solution = methods.max.for_targets(solution, [step.output]).with_pooled(step, nodes)
    return solution
