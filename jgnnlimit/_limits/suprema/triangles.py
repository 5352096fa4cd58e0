"""The nearest point that lies both in a ball and on one of some triangles.

The ball cuts a disc out of a triangle's plane. If the disc's nearest point lies in the triangle, it is that triangle's
answer. Otherwise the answer lies on one of the three sides, each of which the ball cuts to a segment. A point of a
triangle is given by the weights of its corners, so that rounding cannot move it off the triangle.
"""

import jax
import jax.numpy as jnp
from jax import Array


def nearest_point(triangles: Array, centre: Array, radius: Array, goal: Array) -> tuple[Array, Array, Array]:
    """Which of the (count, 3, dim) `triangles` holds the point nearest to `goal`, its weights, and if there is one."""
    to_3d = [(0, 3 - len(centre))]
    triangles, goal = jnp.pad(triangles - centre, [(0, 0), (0, 0), *to_3d]), jnp.pad(goal - centre, to_3d)
    weights, distances = jax.vmap(_candidates, (0, None, None))(triangles, radius, goal)
    distances = jnp.where(jnp.isnan(distances), jnp.inf, distances).ravel()
    best = jnp.argmin(distances)
    return best // weights.shape[1], weights.reshape(-1, 3)[best], distances[best] < jnp.inf


def _candidates(corners: Array, radius: Array, goal: Array) -> tuple[Array, Array]:
    """Four points' weights, and their squared distances, or NaN where there is none. The ball is around the origin."""
    ends = jnp.roll(corners, -1, 0)
    along, to_sides = jax.vmap(_on_segment, (0, 0, None, None))(corners, ends, radius, goal)
    starts = jnp.eye(3, dtype=corners.dtype)
    on_sides = (1 - along[:, None]) * starts + along[:, None] * jnp.roll(starts, -1, 0)
    inside, to_inside = _in_triangle(corners, radius, goal)
    return jnp.vstack([on_sides, inside]), jnp.append(to_sides, to_inside)


def _on_segment(start: Array, end: Array, radius: Array, goal: Array) -> tuple[Array, Array]:
    """How far from `start` to `end` the point lies, and its squared distance."""
    side = end - start
    # The ball cuts the chord from middle - half to middle + half out of the line. If it misses, `half` is NaN.
    middle = -_dot(start, side) / _dot(side, side)
    half = jnp.sqrt((radius**2 - _square(start + middle * side)) / _dot(side, side))
    low, high = jnp.maximum(middle - half, 0), jnp.minimum(middle + half, 1)
    along = jnp.clip(_dot(goal - start, side) / _dot(side, side), low, high)
    return along, jnp.where(low <= high, _square(start + along * side - goal), jnp.nan)


def _in_triangle(corners: Array, radius: Array, goal: Array) -> tuple[Array, Array]:
    """The weights of the disc's nearest point, and its squared distance, or NaN if it is outside the triangle."""
    normal = jnp.cross(corners[1] - corners[0], corners[2] - corners[0])
    normal = normal / jnp.abs(normal).max()  # The square of a small area would underflow.
    disc_centre = normal * _dot(corners[0], normal) / _square(normal)
    offset = goal - normal * _dot(goal, normal) / _square(normal)
    shrink = jnp.sqrt((radius**2 - _square(disc_centre)) / _square(offset))
    point = disc_centre + jnp.minimum(shrink, 1) * offset
    # A corner's weight is the area of the triangle that the point makes with the opposite side.
    areas = _dot(jnp.cross(jnp.roll(corners, -1, 0) - point, jnp.roll(corners, -2, 0) - point), normal)
    weights = areas / areas.sum()
    return weights, jnp.where((weights >= 0).all(), _square(point - goal), jnp.nan)


def _dot(first: Array, second: Array) -> Array:
    products = first * second
    return products[..., 0] + products[..., 1] + products[..., 2]  # XLA fuses this better than a sum over an axis.


def _square(vector: Array) -> Array:
    return _dot(vector, vector)
