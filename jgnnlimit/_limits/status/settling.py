"""Whether values settle as one setting is pushed further: the number of neighbours, or the edge of the support."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit._core.program import Program
from jgnnlimit._graphs.on_graph import run_on_graph
from jgnnlimit._limits.means.multiset import Multiset
from jgnnlimit._limits.methods import Methods, solve
from jgnnlimit._limits.points import Points
from jgnnlimit._limits.solution import Nodes
from jgnnlimit._limits.solver import rounding
from jgnnlimit._limits.status.causes import Cause, Status, in_layer
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._numerics import namespace, on_host

# An `Aggregation` is tried on samples of few and of many neighbours, and on so many samples of each size.
_FEW, _MANY, _SAMPLES = 16, 256, 4
_CLOUD_NEIGHBORS, _CLOUD_SIZES = 4, (128, 8192)
_LEAST_FALL = 0.9  # Even in 40 dimensions, distances to neighbours shrink by this factor between those sizes.
# A supremum is attained if the last step gains at most this share of what the step before it gained. The two steps
# shrink the distance to the edge by equal factors. So a logarithm gains alike in both, and the tail of a normal, which
# grows like its root, gains three quarters as much in the second. A function that levels off gains far less.
_SLOWING = 0.15
_NEGLIGIBLE = 1e-3  # So small a share of the largest value may be the search's own error.


def grows_at_edge(far: Any, near: Any, values: Any, error: Any = np.inf) -> Any:
    """Which values do not level off in two steps towards the edge of the support, by more than their `error`."""
    far, near, values = on_host((far, near, values))
    first_gain, last_gain = abs(near - far), abs(values - near)
    return (last_gain > _SLOWING * first_gain) & ((last_gain > _NEGLIGIBLE * abs(values).max(0)) | (last_gain > error))


def differs(values: Any, others: Any) -> Any:
    """Which values depend on the size of the graph. Those that tend to 0 count as settled."""
    values, others = on_host((values, others))
    size = namespace(values).median(abs(values[:256]), 0)
    return ~(abs(values - others) <= 1e-2 * (abs(values) + size) + 1e-4)


def sums_cancel(outputs: Sequence[Array], others: Sequence[Array]) -> Status:
    """From the features at each depth for two numbers of terms: the layer whose growth the last one still shows."""
    # Where a saturated sum changes sign, the limit jumps, and a rare point may fall on that jump.
    unsettled = [differs(*both).any(1).mean() >= 0.01 for both in zip(outputs[1:], others[1:], strict=True)]
    xp = namespace(unsettled)
    since = xp.asarray(unsettled, "int32")[::-1].cumprod().sum()  # So many of the last layers are unsettled.
    return in_layer(Cause.SUM * (since > 0), len(unsettled) - since)


def aggregations_settle(
    program_for: Callable[[int], Program], model: RandomGraphModel, methods: Methods, points: Points
) -> Status:
    """The first `Aggregation` that changes no less among many neighbours than among few, if each counts twice."""

    def outputs(distinct: int, repeats: int) -> dict[int, Array]:
        """The output of each layer that has an `Aggregation`, with shape (samples, points, width)."""
        program = program_for(distinct * repeats)
        layers = sorted({step.layer for step in program.aggregations if step.operation.kind == "apply"})
        wanted = [program.outputs[layer + 1] for layer in layers]
        samples = [Multiset(distinct * repeats, repeats=repeats, seed=seed) for seed in range(_SAMPLES)]
        found = [solve(program, model, methods._replace(apply=each)).run(Nodes(points), wanted) for each in samples]
        return {layer: namespace(each).stack(each) for layer, *each in zip(layers, *on_host(found), strict=True)}

    few, few_twice, many, many_twice = (outputs(count, repeats) for count in (_FEW, _MANY) for repeats in (1, 2))
    status, xp = 0, namespace(many)
    for layer in reversed(many):
        settles = change_shrinks(few_twice[layer] - few[layer], many_twice[layer] - many[layer], many[layer])
        status = xp.where(~settles & xp.isfinite(many[layer]).all(), in_layer(Cause.UNSETTLED, layer), status)
    return status


def change_shrinks(among_few: Any, among_many: Any, values: Any) -> Any:
    """Whether the change from listing neighbours twice is smaller among many. Shapes are (draws, points, width)."""
    few, many, size = (abs(each).mean((0, 1)) for each in (among_few, among_many, values))
    return ((many <= 0.9 * few) | (many <= 1000 * jnp.finfo(values.dtype).eps * size)).all()


def clouds_approach(program: Program, model: RandomGraphModel, methods: Methods) -> Status:
    """With a fixed number of neighbours: whether the worst node errs less in a large cloud than in a small one.

    This looks no further than the first pooling, whose error is a single random number, and may be small by luck.
    """
    poolings = [step for step in program.aggregations if step.operation.view == "everyone"]
    wanted = [poolings[0].inputs[0] if poolings else program.outputs[-1]]
    model = model.with_fields(neighbors=_CLOUD_NEIGHBORS)
    solution, errors = solve(program, model, methods), []
    for size in _CLOUD_SIZES:
        graph = model.sample(jax.random.key(0), size)
        points = Points(graph.latents)
        (outputs,), (values,) = on_host(
            (run_on_graph(program, graph, points.as_inputs(), wanted), solution.run(Nodes(points), wanted))
        )
        errors.append(abs(outputs - values).max(0))
    # A channel that is mostly 0 may show no error at all in the small cloud.
    negligible = errors[0].max() / 100 + 8 * rounding(outputs)
    approaches = (errors[1] <= _LEAST_FALL * errors[0] + negligible).all()
    return in_layer(Cause.NOT_POINTWISE * ~approaches, next(iter(program.hops), 0))
