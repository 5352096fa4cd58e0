"""The limit of an aggregation over a fixed number of nearest neighbours.

They all tend to the node itself. So wherever the features are continuous, the node hears its own message so many times.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jgnnlimit._core.aggregation import AggregationOp, has_loops, over_own_loop
from jgnnlimit._limits.solution import Query, Solution, Table
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._models.point_clouds import PointCloud


class Pointwise(Table):
    """The table for such an aggregation. It holds only the `factor` that turns one message into the result."""

    def __init__(self, model: RandomGraphModel, aggregation: AggregationOp) -> None:
        if aggregation.reduce == "apply":
            raise ValueError("an Aggregation cannot run on a point cloud's list of edges; use means and maxima")
        assert isinstance(model, PointCloud) and model.neighbors is not None
        degree = model.neighbors + has_loops(aggregation.view, model.self_loops)
        self.factor = {"sum": degree, "relative_sum": degree, "all_pairs": 0}.get(aggregation.reduce, 1)

    def answer(self, query: Query, solution: Solution, *, with_status: bool) -> tuple[Array, None]:
        return query.in_blocks(functools.partial(_scaled_own_message, self)), None


@jax.jit
def _scaled_own_message(table: Pointwise, query: Query) -> Array:
    aggregation, _, targets, operands, own_sent = query.with_equal_rows()
    assert own_sent is not None
    message = over_own_loop(aggregation, own_sent, operands, jnp.ones(len(targets), aggregation.dtype))
    return (table.factor * message).astype(aggregation.dtype)
