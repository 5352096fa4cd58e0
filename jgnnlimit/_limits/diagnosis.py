"""Where a limit on a random graph model is unresolved: at given points, at typical ones, and in a readout.

Besides the checks of each aggregation, a supremum is searched for three times: stopping far from the edge of the
support, near to it, and as usual. One that is attained gains far less from near to usual than from far to near.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from jgnnlimit import _checks
from jgnnlimit._core.aggregation import AggregationOp
from jgnnlimit._limits import check_sample, effective_points
from jgnnlimit._limits.base import Readout
from jgnnlimit._limits.method import INHERITED_SHARE, Cause, Query
from jgnnlimit._limits.points import Connectivity, Points
from jgnnlimit._limits.unresolved import causes_at, explain, in_layer, worst

if TYPE_CHECKING:
    from jgnnlimit._limits.model_limit import ModelLimit

_RARE = 0.01  # The share of points that may be unresolved before `limit` warns. `error` warns of any.
# A supremum is attained if the last step gains at most this share of what the step before it gained. The two steps
# shrink the distance to the edge by equal factors. So a logarithm gains alike in both, and the tail of a normal, which
# grows like its root, gains three quarters as much in the second. A function that levels off gains far less.
_SLOWING = 0.15
_NEGLIGIBLE = 1e-3  # It is also attained if the last step gains at most this share of the largest value.


def causes(lim: "ModelLimit", points: Points) -> Any:
    """For each point, why the limit cannot tell its error there, or 0."""
    by_checks = causes_at(lim.solution, lim.checks, points, lim.program.outputs[-1], values={}, causes={})
    first_layer_tails = np.array([in_layer(Cause.TAIL, layer=0) * lim.findings.has_heavy_tails], "int32")
    return worst([by_checks, first_layer_tails, _edge_causes(lim, points)])


def notes(lim: "ModelLimit") -> tuple[str, ...]:
    """A sentence if the limit is unresolved at more than a few typical points."""
    if lim.findings.has_heavy_tails:  # These have a sentence already.
        return ()
    found = _typical_causes(lim)
    return (explain(found.max()),) if (found > 0).mean() > _RARE else ()


def readout_cause(lim: "ModelLimit", kind: Readout) -> int:
    """Why the limit cannot tell the error of this readout, or 0."""
    model, last_layer, found = lim.traced_model, lim.program.depth - 1, _typical_causes(lim)
    if (found > 0).mean() > (INHERITED_SHARE if kind == "mean" else 0):
        return int(found.max())
    if kind == "max":  # `pooled` gives NaN for a maximum that still grows at the edge.
        return in_layer(Cause.EDGE, last_layer) if lim.short_of_edge() and np.isnan(lim.pooled(kind)).any() else 0
    # A mean readout is one more aggregation, over all nodes, and gets the same check as those in the layers.
    pooling = AggregationOp("mean", lim.program.widths[-1], lim.point.dtype, view="everyone")
    anywhere: Any = np.zeros((1, *lim.point.shape), lim.point.dtype)
    query, rule = Query(pooling, Connectivity(model, pooling), anywhere, ()), lim.methods["mean"].rule
    checks = effective_points.for_means(model, lim.program, pooling, rule, lim.outputs_at_nodes, None)
    return in_layer(max((check.causes(query).item() for check in checks), default=0), last_layer)


def grows_at_edge(far: Any, near: Any, values: Any) -> Any:
    """Which values do not level off in two steps towards the edge of the support."""
    if _checks.is_concrete(far, near, values):
        far, near, values = map(np.asarray, (far, near, values))
    first_gain, last_gain = abs(near - far), abs(values - near)
    return (last_gain > _SLOWING * first_gain) & (last_gain > _NEGLIGIBLE * abs(values).max(0))


def _typical_causes(lim: "ModelLimit") -> np.ndarray:
    if not (lim.checks or lim.findings.has_heavy_tails or (lim.program.uses("max") and lim.short_of_edge())):
        return np.zeros(1, "int32")
    return np.asarray(causes(lim, check_sample.typical_points(lim.traced_model, 16 if lim.is_slow else 256)))


def _edge_causes(lim: "ModelLimit", points: Points) -> Any:
    """Where the output still grows at the edge of the support. The first layer that does so is named."""
    outputs = lim.program.outputs
    layers = sorted({step.layer for step in lim.program.aggregations if step.operation.kind == "max"})
    if not (layers and lim.short_of_edge()):
        return np.zeros(1, "int32")
    # A layer that depends on a node's own noise cannot be evaluated at points that come without any.
    unknown = lim.solution.noisy if points.noise is None else ()
    wanted = {layer: outputs[layer + 1] for layer in layers if outputs[layer + 1] not in unknown}
    wanted[layers[-1]] = outputs[-1]  # The network's output alone decides. The earlier ones only name the layer.
    far, near, usual = (each.solution.outputs(points, [*wanted.values()]) for each in (*lim.short_of_edge(), lim))
    growing = [grows_at_edge(*values).any(1) for values in zip(far, near, usual, strict=True)]
    at_fault = (layer for layer, rows in zip(wanted, growing, strict=True) if _checks.is_concrete(rows) and rows.any())
    return in_layer(Cause.EDGE, next(at_fault, layers[-1])) * growing[-1]
