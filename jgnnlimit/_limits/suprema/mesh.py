"""Suprema over a triangle mesh.

The pool holds Sobol points of the surface, and the vertices, so that a small face counts too. For each target and
channel, projected gradient ascent then starts from the pool's best point. A step leaves the surface, and returns to the
nearest point that lies both on a nearby face and in the target's ball. So it crosses from face to face, and follows the
edge of the ball or of the mesh, where most maxima are.

In a deeper layer, every trial point would have to solve the layers below. There the pool's best point is the answer.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jgnnlimit._core.aggregation import keep_nan
from jgnnlimit._core.program import Program, with_rows
from jgnnlimit._distributions.surface import Surface
from jgnnlimit._limits.means.rules import sobol
from jgnnlimit._limits.points import Connectivity, Points, reordered
from jgnnlimit._limits.solution import Query, Solution
from jgnnlimit._limits.suprema import kinks
from jgnnlimit._limits.suprema.base import Pool, Supremum
from jgnnlimit._limits.suprema.below import Below
from jgnnlimit._limits.suprema.cutting_planes import around
from jgnnlimit._limits.suprema.triangles import nearest_point
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._numerics import nan_max, with_late_derivative
from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions.balls import nearby_order
from jgnnlimit._reductions.offers import is_ball, offers
from jgnnlimit._reductions.tiles import map_tiles, take

_STEPS = 16
_LONGER, _SHORTER = 2.0, 0.4  # What a step that gains, and one that does not, do to the length of the next.
_CLIMBS_AT_ONCE = 1 << 11
_FINALISTS = 8  # `highest` computes exact values at so many of the pool's best points for each channel.
_REPLICATE_SHARE = 4  # A replicate has one in so many of the points.


class MeshSearch(Supremum):
    """A pool of `count` Sobol points and at most as many vertices. A replicate has a `seed` other than 0."""

    nesting_at_pool = 0  # What the pool's points send is found without a climb, even for a maximum over all nodes.

    def __init__(self, count: int, nesting: int, seed: int = 0) -> None:
        self.count, self.nesting, self.seed = count, nesting, seed

    @classmethod
    def fitting(cls, model: RandomGraphModel, program: Program, factor: float) -> Self | None:
        if not offers(model.distribution, Surface) or model.noise is not None:
            return None
        maxima = [step for step in program.aggregations if step.operation.kind == "max"]
        local = [step for step in maxima if Connectivity(model, step.operation).weights != "everyone"]
        if model.is_pointwise:
            local = []
        climbs = bool(local) and all(program.precedes_neighbors(step.inputs[0]) for step in local)
        # A ball sees only a small part of the pool, and only that part is visited.
        count = 1 << (14 if not is_ball(model.kernel) else 15 if climbs else 16)
        return cls(max(int(count * factor), 64), int(climbs))

    def is_slow(self, program: Program) -> bool:
        return self.nesting > 0

    def points(self, model: RandomGraphModel) -> Points:
        return self._pool(model)[0]

    def pool(self, points: Points, sent: Array, query: Query, below: Below) -> tuple[Pool, Array | None]:
        if query.connectivity.weights == "everyone" or not self.nesting:
            return super().pool(points, sent, query, below)
        return _MeshPool(points, with_rows(sent, len(points.latents)), self._pool(below.model)[1]), None

    def replicates(self, model: RandomGraphModel, program: Program) -> list[Self]:
        return [self.replace(count=self.count // _REPLICATE_SHARE, seed=seed) for seed in (1, 2)]

    def highest(self, solution: Solution) -> Array:
        pool, output = self.points(solution.model), Below.of(solution, solution.program.outputs[-1], self.nesting)
        _, finalists = lax.top_k(lax.stop_gradient(output.sent_at(pool, nesting=0)).T, _FINALISTS)
        values = output.sent_at(take(pool, finalists.ravel()), nesting=self.nesting)
        return with_late_derivative(nan_max(values, 0), kinks.refused, output)

    def size(self, model: RandomGraphModel) -> float:
        return self.count

    def _pool(self, model: RandomGraphModel) -> tuple[Points, Array]:
        surface = model.distribution
        assert isinstance(surface, Surface)
        vertices = len(surface.corners)
        count = min(-(-vertices // (_REPLICATE_SHARE if self.seed else 1)), self.count)
        picked = (np.linspace(0, vertices - 1, count).astype("int32") + self.seed) % vertices
        points, faces = _placed(surface, sobol(2, self.count, self.seed), picked)
        return reordered((points, faces), nearby_order(points.latents))  # type: ignore[no-any-return]


@jax.jit
def _placed(surface: Surface, units: Array, picked: Array) -> tuple[Points, Array]:
    """The pool of the `units` and the `picked` vertices, and each point's face."""
    corners = surface.corners[picked]  # Corner k of face f has the number 3 f + k.
    vertices = jax.vmap(surface.point_on)(corners // 3, jax.nn.one_hot(corners % 3, 3, dtype=surface.vertices.dtype))
    latents = jnp.vstack([surface.place(units), vertices])
    faces = jnp.append(surface.locate(units)[0], corners // 3)
    return Points(latents, None, jnp.ones_like(latents[:, 0])), faces


class _MeshPool(Pool):
    def __init__(self, points: Points, sent: Array, faces: Array) -> None:
        self.points, self.sent, self.faces = points, sent, faces

    def is_cheap(self, nesting: int, connectivity: Connectivity) -> bool:
        return False

    def best(self, query: Query, below: Below) -> Array:
        return _climbed(self, query, below) if below.nesting else super().best(query, below)

    def around_peaks(self, query: Query, below: Below) -> Array:
        return _climbed(self, query, below, surroundings=True)


@functools.partial(jax.jit, static_argnames="surroundings")
def _climbed(table: _MeshPool, query: Query, below: Below, surroundings: bool = False) -> Array:
    """The maxima, or the `surroundings` of their maximisers on the mesh and in the ball."""
    aggregation, connectivity, targets, operands, _ = query = query.with_equal_rows()
    surface, own = below.model.distribution, aggregation.own_rows(operands)
    assert isinstance(surface, Surface)
    winners = table.winners(query)
    first_length = 2 * jnp.sqrt(surface.areas().sum() / table.points.masses.sum())  # Twice the pool's spacing.

    def maximum(x: Array, own: PyTree, channel: Array, winner: Array) -> Array:
        objective, start = Partial(_message_at, query, below, x, own, channel), table.points.latents[winner]
        radius = connectivity.kernel.reach(x) if _stays_in_ball(connectivity) else jnp.inf  # type: ignore[attr-defined]
        ball = x[: surface.dim], jnp.asarray(radius, start.dtype)
        top = _ascend(*lax.stop_gradient((objective, surface, ball, table.faces[winner], start, first_length)))
        if surroundings:
            goals = around(top.point, lax.stop_gradient(first_length) / 20)
            return jax.vmap(lambda goal: surface.point_on(*_nearest(surface, ball, top.face, goal)[:2]))(goals)
        # By Danskin's theorem, the derivative of a maximum is that at the maximiser, held fixed on its face.
        end = jnp.where(top.value > -jnp.inf, surface.point_on(top.face, top.weights), start)
        return jnp.where(winner < 0, 0, nan_max(jax.vmap(objective)(jnp.stack([end, start]))))

    def tile(rows: PyTree) -> Array:
        x, own, winners = rows
        channels = jnp.arange(winners.shape[1])
        return jax.vmap(jax.vmap(maximum, (None, None, 0, 0)), (0, 0, None, 0))(x, own, channels, winners)

    with jax.default_matmul_precision("highest"):
        best = map_tiles(tile, (targets, own, winners), max(_CLIMBS_AT_ONCE // aggregation.width, 1))
    if surroundings:
        return best
    return (keep_nan(table.sent, best) if aggregation.message is None else best).astype(aggregation.dtype)


def _stays_in_ball(connectivity: Connectivity) -> bool:
    """On a weighted graph, the points outside a ball are neighbours too."""
    return is_ball(connectivity.kernel) and connectivity.weights == "drawn"


def _message_at(query: Query, below: Below, x: Array, own: PyTree, channel: Array, y: Array) -> Array:
    """One channel of the message from y to x, or -inf if y is no neighbour."""
    weight, presence = query.connectivity.to_measure(x[None], y[None], jnp.ones(1)).pair((x, None), (y, None))
    message = query.aggregation.on_edge(query.operands)(own, below.sent_at(Points(y[None]), nesting=0)[0], weight)
    # A point on the edge of the ball counts, wherever rounding has put it.
    return jnp.where(_stays_in_ball(query.connectivity) | (presence != 0), message[channel], -jnp.inf)


class _MeshClimb(NamedTuple):
    """The best point so far, by its face and the weights of that face's corners, and the next step from it."""

    face: Array
    weights: Array
    point: Array
    value: Array
    uphill: Array  # The gradient there, as a unit vector.
    direction: Array
    length: Array


def _ascend(
    objective: Callable[[Array], Array],
    surface: Surface,
    ball: tuple[Array, Array],
    face: Array,
    point: Array,
    length: Array,
) -> _MeshClimb:
    def step(index: Array, best: _MeshClimb) -> _MeshClimb:
        face, weights, found = _nearest(surface, ball, best.face, best.point + best.length * best.direction)
        point = jnp.where(found, surface.point_on(face, weights), best.point)
        value, gradient = jax.value_and_grad(objective)(point)
        value = jnp.where(found, value, -jnp.inf)
        uphill, longer = _unit(gradient), jnp.where(index == 0, 1, _LONGER) * best.length
        gained = _MeshClimb(face, weights, point, value.astype(point.dtype), uphill, uphill, longer)
        # A step that loses has often crossed a ridge, and the ridge runs between the gradients on its two sides.
        lost = best._replace(direction=_unit(best.uphill + uphill), length=_SHORTER * best.length)
        return jax.tree.map(functools.partial(jnp.where, (index == 0) | (value > best.value)), gained, lost)

    # The first step has no direction. It only evaluates the start, so that the objective is traced once.
    zeros = jnp.zeros_like(point)
    start = _MeshClimb(face, jnp.zeros(3, point.dtype), point, zeros[0], zeros, zeros, length.astype(point.dtype))
    return lax.fori_loop(0, _STEPS, step, start)


def _nearest(surface: Surface, ball: tuple[Array, Array], face: Array, goal: Array) -> tuple[Array, Array, Array]:
    """The face and the weights of the nearest point that lies in the ball and near `face`, and whether there is one."""
    faces = surface.nearby[face]
    which, weights, found = lax.stop_gradient(nearest_point(surface.vertices[surface.faces[faces]], *ball, goal))
    return faces[which], weights, found


def _unit(vector: Array) -> Array:
    return jnp.nan_to_num(vector / jnp.linalg.norm(vector), posinf=0, neginf=0)
