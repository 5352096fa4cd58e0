"""Where a limit cannot tell its own error, and why.

Each method adds checks to its tables, which give a cause for every target that they cannot vouch for. Causes travel
through the program as values do: a node is unresolved if one of its own inputs is, or if enough of its weight lies on
unresolved points. A cause is stored as one integer together with its layer, so that this also works under `jit`.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit import _checks
from jgnnlimit._core.aggregation import AggregationOp, Kind
from jgnnlimit._core.program import Step, Values
from jgnnlimit._limits.method import Cause, Method, Table
from jgnnlimit._limits.points import Connectivity, Points, as_targets
from jgnnlimit._limits.solution import Solution

Checks = dict[int, Sequence[Table]]  # For each aggregation that has any.
_SENTENCES = {
    Cause.FEW_POINTS: (
        "too few points carry the answer, as a ball, a kernel or a softmax is narrow next to their spacing. Raise "
        "resolution, or widen it"
    ),
    Cause.TAIL: (
        "the outermost points carry the answer, so much of it lies further out in a tail. If the messages are "
        "unbounded there may be no limit. Bound the messages and the logits, or ask nearer to the bulk of P"
    ),
    Cause.EDGE: (
        "a maximum still grows where the search stops, at the edge of the support. If its messages are unbounded there "
        "is no limit; otherwise they reach their supremum only further out. Use a bounded distribution, or messages "
        "that level off sooner"
    ),
}


def in_layer(cause: Any, layer: int) -> Any:
    """A `Cause` with its layer, in one integer. Causes that have a layer already, and 0 for none, stay as they are."""
    lacks_layer = (cause > 0) & (cause < len(Cause))
    return cause + len(Cause) * (layer + 1) * lacks_layer


def explain(code: int) -> str:
    layer, cause = divmod(code, len(Cause))
    return f"The limit is unresolved in layers[{layer - 1}], so its error is infinite: {_SENTENCES[Cause(cause)]}."


def make_checks(solution: Solution, methods: Mapping[Kind, Method]) -> Checks:
    """Ask each aggregation's method for its checks, given the causes that lower layers have at its points."""
    checks: Checks = {}
    points = functools.cache(lambda kind: methods[kind].points(solution.model))
    values, causes = ({kind: Values() for kind in methods} for _ in range(2))
    for step in solution.program.aggregations:
        kind: Kind = step.operation.kind
        if Connectivity(solution.model, step.operation).is_pointwise:
            continue
        inherited = None
        if _checked_steps(solution, checks, step.inputs[0]):
            inherited = causes_at(solution, checks, points(kind), step.inputs[0], values[kind], causes[kind])

        def senders(others: Points | None = None, kind: Kind = kind, step: Step = step) -> tuple[Points, Array]:
            sources, known = (points(kind), values[kind]) if others is None else (others, None)
            return sources, solution.at(sources, step.inputs[:1], nesting=methods[kind].nesting_below, known=known)[0]

        if tables := methods[kind].checks(solution.model, solution.program, step, senders, inherited):
            checks[step.output] = tables
    return checks


def causes_at(
    solution: Solution, checks: Checks, points: Points, wanted: int, values: Values, causes: Values
) -> np.ndarray | Array:
    """A cause or 0 for each row of a value. `values` and `causes` hold what is known at these points, and gain more."""
    found = [np.zeros(len(points.latents), "int32")]
    for step in _checked_steps(solution, checks, wanted):
        if step.output not in causes:
            targets = as_targets(solution.model, points.latents[:1] if step.operation.is_pooling else points.latents)
            query = solution.query(step, targets, solution.at(points, step.inputs[1:], nesting=1, known=values), None)
            answers = [table.answer(query, solution.below(step, 0, False))[:, 0] for table in checks[step.output]]
            causes[step.output] = in_layer(worst(answers), step.layer)
        found.append(causes[step.output])
    return worst(found)


def worst(causes: Sequence[Any]) -> Any:
    """The largest cause in each row. Outside `jit` NumPy finds it, and so nothing is compiled."""
    xp: Any = np if _checks.is_concrete(causes) else jnp
    rows = max(map(len, causes))
    return xp.stack([xp.repeat(xp.asarray(each), rows // len(each)) for each in causes]).max(0)


def _checked_steps(solution: Solution, checks: Checks, wanted: int) -> list[Step]:
    """The aggregations with checks whose results at a node itself enter a value."""
    needed, found = {wanted}, []
    for step in reversed(solution.program.steps):
        if step.output in needed:
            skips_sent = isinstance(step.operation, AggregationOp) and step.output not in solution.reading_own
            needed.update(step.inputs[1:] if skips_sent else step.inputs)
            if step.output in checks:
                found.append(step)
    return found
