"""The status of a value: for each of its rows, 0 or the reason why its error is infinite.

A status is an array of integers, each a `Cause` together with a layer, so it flows through `jit` and `vmap` as values
do. It is None where static facts show that nothing can go wrong.
"""

import enum
from collections.abc import Iterable
from typing import Any

from jgnnlimit._numerics import namespace

Status = Any
# A node is unresolved if more than this share of its weight lies on points where a lower layer is.
INHERITED_SHARE = 0.05


class Cause(enum.IntEnum):
    NONE = 0
    FEW_POINTS = 1
    TAIL = 2
    EDGE = 3
    HEAVY_TAIL = 4
    MISSED_PART = 5
    NOT_POINTWISE = 6
    INVALID_KERNEL = 7
    SUM = 8
    UNSETTLED = 9
    RANK = 10


_UNRESOLVED = "The limit is unresolved in layers[{layer}], so its error is infinite: "
_SENTENCES = {
    Cause.FEW_POINTS: _UNRESOLVED + "too few points carry the answer, as a ball, a kernel or a softmax is narrow next "
    "to their spacing. Raise resolution, or widen it.",
    Cause.TAIL: _UNRESOLVED + "the outermost points carry the answer, so much of it lies further out in a tail. If the "
    "messages are unbounded there may be no limit. Bound the messages and the logits, or ask nearer to the bulk of P.",
    Cause.EDGE: _UNRESOLVED + "a maximum still grows where the search stops, at the edge of the support. If its "
    "messages are unbounded there is no limit; otherwise they reach their supremum only further out. Use a bounded "
    "distribution, or messages that level off sooner.",
    Cause.HEAVY_TAIL: _UNRESOLVED + "the messages look heavy-tailed, with a tail index under 2. Their variance may be "
    "infinite, so that the rate n^(-1/2) does not hold, and if their mean is too, there is no limit. Bound psi.",
    Cause.MISSED_PART: _UNRESOLVED + "its rule disagrees with a large sample of the model, and so misses a narrow part "
    "of P, W or the signal. Use a Mixture for a narrow cluster, a higher resolution, or rule=MonteCarlo(size).",
    Cause.NOT_POINTWISE: _UNRESOLVED + "larger clouds come no closer to it. It takes a node's neighbours to equal the "
    "node, which fails where the features jump, in a tail, or if a layer magnifies their differences, as "
    "(y - x) / |y - x| does. Let their number grow, with share= or radius=.",
    Cause.INVALID_KERNEL: "the kernel's values must be symmetric and lie in [0, 1], also on rare points of the model",
    Cause.SUM: "layers[{layer}] has no limit: it sums over the neighbours, and its output keeps changing as the degree "
    "grows. Divide by the degree, or, if the degree of your graphs stays bounded, use local_limit",
    Cause.UNSETTLED: "layers[{layer}] has no limit: its output keeps changing with the number of neighbours, as a sum "
    "does; divide by that number",
    Cause.RANK: "layers[{layer}] has no limit that can be found: k is above the number of W's eigenvalues that are "
    "positive beyond rounding, which is at most its rank, or their iteration has not converged. Lower k. Under "
    '"normalized", no part of P may hear only its own loop',
}


def in_layer(causes: Any, layer: Any) -> Status:
    """Each `Cause` together with its layer. Those that have a layer already, and 0 for none, stay as they are."""
    lacks_layer = (causes > 0) & (causes < len(Cause))
    return causes + len(Cause) * (layer + 1) * lacks_layer


def explain(code: Any) -> str:
    layer, cause = divmod(int(code), len(Cause))
    return _SENTENCES[Cause(cause)].format(layer=layer - 1)


def worst(statuses: Iterable[Status]) -> Status:
    """The largest in each row. A status with fewer rows, or a scalar, holds for all the rows that it stands for."""
    found = [status for status in statuses if status is not None]
    if not found:
        return None
    xp = namespace(found)
    found = [xp.atleast_1d(xp.asarray(status, "int32")) for status in found]
    rows = max(map(len, found))
    return xp.stack([xp.repeat(status, rows // len(status)) for status in found]).max(0)


def overall(status: Status, share: float = INHERITED_SHARE) -> Status:
    """One code for all rows: the worst, if more than this share of them has any."""
    return None if status is None else status.max() * ((status > 0).mean() > share)
