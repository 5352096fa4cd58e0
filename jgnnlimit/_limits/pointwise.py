"""The limit of an aggregation over a fixed number of nearest neighbours.

They all tend to the node itself. So wherever the features are continuous, the node hears its own message so many times.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jgnnlimit._core.aggregation import AggregationOp, over_own_loop
from jgnnlimit._limits.method import Below, Query, Table
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._models.point_clouds import PointCloud


class Pointwise(Table):
    """The table for such an aggregation. It holds only the `factor` that turns one message into the result."""

    def __init__(self, model: RandomGraphModel, aggregation: AggregationOp) -> None:
        if aggregation.reduce == "apply":
            raise ValueError("an Aggregation cannot run on a point cloud's list of edges; use means and maxima")
        assert isinstance(model, PointCloud) and model.neighbors is not None
        has_loop = model.self_loops if aggregation.view is None else aggregation.view != "no_loops"
        degree = model.neighbors + has_loop
        self.factor = {"sum": degree, "relative_sum": degree, "all_pairs": 0}.get(aggregation.reduce, 1)

    def is_cheap(self, nesting: int) -> bool:
        return True

    def reduce(self, query: Query, below: Below) -> Array:
        return _scaled_own_message(self, query)


@jax.jit
def _scaled_own_message(table: Pointwise, query: Query) -> Array:
    aggregation, _, targets, operands, own_sent = query.with_equal_rows()
    assert own_sent is not None
    message = over_own_loop(aggregation, own_sent, operands, jnp.ones(len(targets), aggregation.dtype))
    return (table.factor * message).astype(aggregation.dtype)
