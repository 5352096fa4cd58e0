"""List the edges of a point cloud with SciPy's k-d tree, in about linear time.

The tree runs on the host, as a callback, so these functions also work under `jit`, and one cloud after the other under
`vmap`. Shapes must then be known in advance. That is easy for nearest neighbours. The number of pairs within a radius
is random, so their list gets spare slots, whose number comes from one large sample of the distribution.
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.spatial import cKDTree

_MOST_EDGES = 1 << 28
_EDGES_AT_ONCE = 1 << 20  # SciPy returns 16 bytes for each edge, so it is asked for so many at a time.
_DEVIATIONS = 7  # The spare slots, in standard deviations of the number of edges.
# A rare cluster makes the number of edges far from normal, so there is also room for a clique of so many nodes.
_CLUSTER = 48

# JAX hands a callback its arguments on a CPU device, which JAX_PLATFORMS=cuda leaves out. The GPU stays the default.
# Without one the setting is left alone, so that JAX still refuses to run.
if jax.config.values["jax_platforms"] in ("cuda", "gpu") and Path("/dev/nvidiactl").exists():
    jax.config.update("jax_platforms", "cuda,cpu")


@jax.tree_util.register_static
class PairChance(NamedTuple):
    """The chance that two points lie within a radius, as `samples` points show it."""

    mean: float
    variance: float  # The variance of that chance given one of the two points.
    samples: int

    def slots(self, n: int) -> int:
        """Room for the edges of n nodes. Their share of all pairs is a U-statistic, with Hoeffding's variance."""
        # Two variances add up: that of the cloud's own share, and that of `mean`, which comes from a sample too.
        variance = sum(4 * self.variance / size + 2 * self.mean / size**2 for size in (n, self.samples))
        return min(math.ceil(n**2 * (self.mean + _DEVIATIONS * variance**0.5)) + _CLUSTER**2, n * (n - 1))


def pair_chance(points: np.ndarray, radius: float) -> PairChance:
    """Estimate the chance from these points. If no two are that near, it is taken as if one pair were."""
    points = np.nan_to_num(points)
    chances = (cKDTree(points).query_ball_point(points, radius, return_length=True) - 1) / (len(points) - 1)
    return PairChance(max(float(chances.mean()), 2 / len(points) ** 2), float(chances.var()), len(points))


def nearest_edges(points: Array, k: int) -> tuple[Array, Array]:
    """The senders and receivers of the edges to each point from the k nearest others."""
    if not k:  # A list of edges is never empty, so it gets an unused slot, whose receiver is the number of points.
        return jnp.zeros(1, "int32"), jnp.full(1, len(points), "int32")
    _check_size(len(points) * k)
    senders = _on_host(functools.partial(_nearest, k), (len(points) * k,), points)
    return senders, jnp.arange(len(senders), dtype="int32") // k


def edges_within(points: Array, radius: float, slots: int) -> tuple[Array, Array, Array]:
    """The senders and receivers of the edges between points within `radius`, and whether `slots` sufficed."""
    _check_size(slots)
    pairs = _on_host(functools.partial(_pairs, radius, slots // 2), (slots // 2, 2), points)
    # Each pair gives an edge in both directions. An unused slot keeps its receiver out of range, and gets the sender 0.
    return (pairs % len(points)).ravel(), pairs[:, ::-1].ravel(), pairs[0, 0] >= 0


def first_edges_within(points: Array, radius: float, k: int) -> tuple[Array, Array]:
    """The senders and receivers of the edges to each point from the first k others within `radius`."""
    _check_size(len(points) * k)
    senders = _on_host(functools.partial(_first_within, radius, k), (len(points) * k,), points)
    receivers = jnp.where(senders < len(points), jnp.arange(len(senders), dtype="int32") // k, len(points))
    return senders % len(points), receivers


def _check_size(edges: int) -> None:
    if edges > _MOST_EDGES:
        raise ValueError(f"the cloud would have about {edges:,} edges, past the limit of 2^28; take fewer neighbours")


def _on_host(search: Callable[[Array], np.ndarray], shape: tuple[int, ...], points: Array) -> Array:
    points = jnp.nan_to_num(lax.stop_gradient(points), posinf=0, neginf=0)
    return jax.pure_callback(search, jax.ShapeDtypeStruct(shape, "int32"), points, vmap_method="sequential")


def _nearest(k: int, points: Array) -> np.ndarray:
    tree, senders = cKDTree(np.asarray(points), balanced_tree=False), np.empty((len(points), k), "int32")
    # In the tree's own order, successive searches find their cells in the cache.
    for nodes in np.array_split(tree.indices, -(-senders.size // _EDGES_AT_ONCE)):
        found = np.atleast_2d(tree.query(tree.data[nodes], k + 1)[1])
        # Of the k + 1 found, a node drops itself. Among points that coincide it may be missing, and drops the last.
        dropped = found == nodes[:, None]
        dropped[:, -1] |= ~dropped.any(1)
        senders[nodes] = found[~dropped].reshape(-1, k)
    return senders.ravel()


def _first_within(radius: float, k: int, points: Array) -> np.ndarray:
    """For each point, the k lowest numbers of others within `radius`. An unused slot holds the number of points."""
    cloud, senders = np.asarray(points), np.full((len(points), k), len(points), "int32")
    waiting, count = np.arange(len(cloud)), k + 1
    # Searching the first `count` points, and then twice as many, avoids listing all the points of a full ball.
    while waiting.size:
        tree = cKDTree(cloud[:count], balanced_tree=False)
        is_done = (tree.query_ball_point(cloud[waiting], radius, return_length=True) > k) | (count >= len(cloud))
        for node in waiting[is_done]:
            found = tree.query_ball_point(cloud[node], radius, return_sorted=True)
            others = [other for other in found if other != node][:k]
            senders[node, : len(others)] = others
        waiting, count = waiting[~is_done], 2 * count
    return senders.ravel()


def _pairs(radius: float, slots: int, points: Array) -> np.ndarray:
    """Each pair within `radius`, once. An unused slot holds the number of points; with too few slots, all hold -1."""
    found = cKDTree(np.asarray(points), balanced_tree=False).query_pairs(radius, output_type="ndarray")
    if len(found) > slots:
        return np.full((slots, 2), -1, "int32")
    return np.pad(found.astype("int32"), ((0, slots - len(found)), (0, 0)), constant_values=len(points))
