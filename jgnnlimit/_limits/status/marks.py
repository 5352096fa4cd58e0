"""Find the targets whose answer rests on too few of a method's points, on its outermost ones, or on unresolved ones.

One set of points serves every target, and a small ball, a sharp softmax or a tail uses almost none of them. Replicates
then err alike, so their distance says nothing. With a_j the normalised weights that a target gives to the points, it
uses 1 / Σ a_j² of them in effect. That sum, and the shares of the marked points, are a few more channels of the
aggregation itself.

Where values may be unbounded, two rings of points are marked: the outermost, and those next to them. If the integrand
still rises steeply from the second ring to the first, and the first carries a share of the answer, then much of the
integral lies beyond all points.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jgnnlimit._limits.points import Points
from jgnnlimit._limits.status.causes import INHERITED_SHARE, Cause, Status, worst
from jgnnlimit._numerics import constant, largest, namespace
from jgnnlimit._reductions.edges import Edges

# Among random points, the outer ring holds the furthest so many, and the two rings together so many.
_OUTER_RING, _BOTH_RINGS = 4, 32
_ENOUGH = 1 << 14  # So many random points give the centre and the spread of all.
_STEEP = 3  # Under a Gauss rule, a tail of index 1.5 rises by this factor from one ring to the next.
_TAIL_SHARE = 0.01  # The outer ring matters if it carries more than this share of the answer.


class Channels(NamedTuple):
    """What each point sends besides its message, or the weighted sums of that at a target."""

    size: Array  # The size of the message.
    outer: Array  # That size in the outer ring, and 0 elsewhere.
    inner: Array  # That size in the inner ring, and 0 elsewhere.
    one: Array
    unresolved: Array  # 1 where a lower layer is unresolved.
    fewest: Array  # Over how many such points a target's weights must spread. It is summed under their squares.


SIZES = 3  # So many of the channels scale with the message.


class Marks(struct.PyTreeNode):
    channels: Array  # One row for each source.
    ring_ratio: Array  # The outer ring's mass over the inner one's.
    inherited: Array  # The worst status of the sources.
    has_rings: bool = struct.field(pytree_node=False)

    def status(self, sums: Array, edges: Edges) -> Array:
        """The status of each target, from the sums of the channels, which have the shape (targets, heads, channels)."""
        found = Channels(*jnp.unstack(lax.stop_gradient(sums), axis=-1))
        # The square of a smaller weight would underflow. Without any, a target may truly be isolated.
        has_weight = found.one > jnp.finfo(sums.dtype).tiny ** 0.45
        too_few = jnp.where(
            has_weight, found.fewest > found.one**2, edges.joins_own_place()[:, None] & self.channels[:, -1].any()
        )
        in_tail = (found.outer > _TAIL_SHARE * found.size) & (found.outer > _STEEP * self.ring_ratio * found.inner)
        status = jnp.where(found.unresolved > INHERITED_SHARE * found.one, self.inherited, 0)
        return jnp.where(in_tail, Cause.TAIL, jnp.where(too_few, Cause.FEW_POINTS, status)).max(1).astype("int32")


class Rings(NamedTuple):
    """Which points may lie far out in a tail, and whether the latent points form a grid."""

    latents: bool = False
    noise: bool = False
    on_grid: bool = False

    def members(self, points: Points) -> Any:
        """For each mass, whether it is in the outer ring, and whether in the inner one."""
        points = constant(points)
        rings = np.zeros((2, len(points.masses)), bool)
        if self.latents:
            of_latents = _furthest(points.latents, points.latent_masses(), self.on_grid)
            rings = rings | of_latents.repeat(len(points.masses) // len(points.latents), 1)
        if self.noise and points.noise is not None:
            rings = rings | _furthest(points.noise, points.masses, on_grid=False)
        return rings


@np.errstate(all="ignore")  # A message may be infinite.
def marked(points: Points, fewest: np.ndarray, inherited: Status, rings: Any = None, messages: Any = None) -> Marks:
    """The marks of `len(fewest)` sources, each of which stands for one or more of the points' masses."""
    masses, messages, inherited = constant((points.masses, messages, worst([inherited, 0])))
    xp, masses, count = namespace(masses, messages, inherited, rings), masses.astype(points.latents.dtype), len(fewest)

    def for_each_mass(values: Any) -> Any:
        return values.repeat(len(masses) // len(values))

    outer, inner = np.zeros((2, len(masses)), bool) if rings is None else rings
    one = size = xp.ones(len(masses), masses.dtype)
    if messages is not None:  # Channels count alike, and a point that sends 0 still counts for its weight.
        sizes = abs(messages)
        means = masses.reshape(len(sizes), -1).sum(1) @ sizes
        size = one + for_each_mass(xp.nan_to_num(sizes @ xp.where(means > 0, 1 / means, 0))) / len(means)
    fewest = np.minimum(fewest, count / 4)  # A quarter of all is enough, or a small rule would fail everywhere.
    channels = Channels(size, size * outer, size * inner, one, for_each_mass(inherited > 0), for_each_mass(fewest))
    # The draws of the noise that share a source get the mean of their marks.
    totals = Channels(*((masses * channel).reshape(count, -1).sum(1) for channel in channels))
    averaged = xp.stack(totals, 1) / xp.where(totals.one > 0, totals.one, 1)[:, None]
    ring_ratio = xp.nan_to_num(masses @ outer / (masses @ inner), posinf=0)
    return jax.device_put(
        Marks(averaged.astype(masses.dtype), ring_ratio.astype(masses.dtype), inherited.max(), rings is not None)
    )  # type: ignore[no-any-return]


def _furthest(coordinates: Any, masses: Any, on_grid: bool) -> Any:
    """Which points are the furthest out along some axis, and which come next."""
    xp = namespace(coordinates, masses)
    some = coordinates if on_grid else coordinates[:: len(coordinates) // _ENOUGH | 1]
    spreads = some.std(0)
    distances = (abs(coordinates - some.mean(0)) / xp.where(spreads > 0, spreads, np.inf)).max(1) * (masses > 0)
    if on_grid:  # Whole faces of the grid are equally far out, up to rounding.
        first = 0.9999 * distances.max()
        second = 0.9999 * xp.where(distances < first, distances, 0).max()
    else:
        furthest, _ = largest(distances, min(_BOTH_RINGS, -(-len(distances) // 2)))
        first, second = furthest[min(_OUTER_RING, len(furthest)) - 1], furthest[-1]
    return xp.stack([distances >= first, (distances >= second) & (distances < first)])
