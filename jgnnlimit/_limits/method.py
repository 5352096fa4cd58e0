"""What a method for the limit must offer.

A method stands in for P with finitely many points. For each aggregation of its kind it makes a table of what those
points send, and the table then answers at any target. The method also says what it costs, how to refine it, and how
wrong it may be.

For maxima, the points are called a pool, and a climb is a gradient ascent from the pool's best point. Each trial point
of a climb evaluates the layers below, whose maxima may climb in turn. `nesting` bounds how deep that goes.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jgnnlimit._core.aggregation import AggregationOp
from jgnnlimit._core.blocks import in_blocks
from jgnnlimit._core.program import Program, Step, with_rows
from jgnnlimit._limits.points import MANY_POINTS, Connectivity, Points
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._pytree import PyTree, PyTreeObject

# A target is unresolved if more than this share of its weight lies on points where a lower layer is.
INHERITED_SHARE = 0.05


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


class Below(struct.PyTreeNode):
    """The layers under an aggregation, for a method that looks between its points."""

    model: RandomGraphModel
    sent_at: Callable[..., Array]  # What any points send. It also takes `nesting` and `in_climb`.
    nesting: int = struct.field(pytree_node=False)  # How many max layers, from this one down, may climb.
    in_climb: bool = struct.field(pytree_node=False)  # Whether this is inside the climb of a higher layer.
    is_first: bool = struct.field(pytree_node=False)  # Whether what is sent depends on no neighbours.


class Cause(enum.IntEnum):
    """Why a table cannot vouch for its answer at a target."""

    NONE = 0
    FEW_POINTS = 1
    TAIL = 2
    EDGE = 3


Senders = Callable[..., tuple[Points, Array]]  # The method's points or the given ones, and what they send.


class Table(PyTreeObject):
    """What a method keeps of one aggregation."""

    sent: Array

    def answer(self, query: Query, below: Below) -> Array:
        """As `reduce`. Where a few more targets cost less than a compilation, they are taken in blocks of one size."""
        if not self.is_cheap(below.nesting):
            return self.reduce(query, below)
        own = query.aggregation.own
        own_operands = [operand if is_own else None for operand, is_own in zip(query.operands, own, strict=True)]

        def on_block(rows: tuple[Array, Array | None, list[Array | None]], table: Table, *_: PyTree) -> Array:
            targets, own_sent, parts = rows
            operands = tuple(whole if part is None else part for part, whole in zip(parts, query.operands, strict=True))
            return table.reduce(query._replace(targets=targets, own_sent=own_sent, operands=operands), below)

        # The query and the model are passed only so that `in_blocks` sees whether they hold tracers.
        return in_blocks(on_block, (query.targets, query.own_sent, own_operands), self, query, below.model)

    def is_cheap(self, nesting: int) -> bool:
        """Whether a whole block of targets costs less than a compilation."""
        return len(self.sent) <= MANY_POINTS  # A block then takes some tens of milliseconds.

    def reduce(self, query: Query, below: Below) -> Array:
        """The aggregation at the query's targets."""
        raise NotImplementedError

    def tries_own_point(self, nesting: int) -> bool:
        """Whether `reduce` would like `own_sent`, to try y = x."""
        return False


class Everywhere(Table):
    """A check that gives all targets the same cause."""

    def __init__(self, cause: ArrayLike) -> None:
        self.cause = cause

    def answer(self, query: Query, below: Below) -> Array:
        return self.cause + np.zeros((1, 1), "int32")  # type: ignore[return-value]


class Method(PyTreeObject):
    """A way to compute one kind of aggregation in the limit: means, maxima or general functions."""

    # How many max layers may climb to find what this method's points send. Fewer do than at the points that a user asks
    # for, as these are many, and the error at each counts less.
    nesting_below: ClassVar[int] = 2
    nesting = 0  # How many max layers this method lets climb inside one another.

    def points(self, model: RandomGraphModel) -> Points:
        """The points that stand for P."""
        raise NotImplementedError

    def tabulate(self, points: Points, sent: Array, query: Query, below: Below) -> tuple[Table, Array | None]:
        """The table, and the aggregation at the method's own points if it comes for free. `query` is at those."""
        raise NotImplementedError

    def replicates(self, model: RandomGraphModel, program: Program) -> Sequence[Self]:
        """Methods that err independently of this one, and no less. An exact method has none."""
        return []

    def error(self, distances: Array, rounding: Array, model: RandomGraphModel, program: Program) -> Array:
        """This method's error, from the limit's distance to each replicate, and the size of one rounding.

        Outside `jit` both are NumPy's arrays.
        """
        return distances.max() + rounding

    def checks(
        self, model: RandomGraphModel, program: Program, step: Step, senders: Senders, inherited: Any
    ) -> list[Table]:
        """Tables that answer with a `Cause` where replicates would not show the error, if that can happen at all.

        `inherited` holds the causes in lower layers at this method's points, or is None if there cannot be any.
        """
        return [] if inherited is None else [Everywhere(inherited.max() * ((inherited > 0).mean() > INHERITED_SHARE))]

    def size(self, model: RandomGraphModel) -> float:
        """Roughly how many targets its points amount to, for the layers below."""
        raise NotImplementedError

    def cost(self, model: RandomGraphModel, program: Program, targets: float) -> float:
        """Roughly how many pairs' worth of work one layer takes, if it is needed at so many targets."""
        return self.size(model) * targets
