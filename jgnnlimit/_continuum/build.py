"""Build the stages of a limit, from the first layer to the last."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgnnlimit import _checks
from jgnnlimit._continuum import grid, search
from jgnnlimit._continuum.needs import MAXIMA, MEANS, Needs, uses
from jgnnlimit._continuum.plan import Plan
from jgnnlimit._continuum.rules import MonteCarlo, Nodes, placed, sobol
from jgnnlimit._continuum.search import Candidates
from jgnnlimit._continuum.stages import LimitNeighborhood, Stack, Stage, edges_to
from jgnnlimit._graphs.distributions import Box, Continuous, Discrete, Sphere
from jgnnlimit._graphs.models import RandomGraphModel
from jgnnlimit._layers.network import MPGNN, apply_layer
from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions.edges import PairFunction
from jgnnlimit._reductions.neighborhood import Message


@functools.partial(jax.jit, static_argnames="on_cube")
def build(
    net: MPGNN,
    model: RandomGraphModel,
    signal: Any,
    needs: tuple[Needs, ...],
    plan: Plan,
    nodes: Nodes,
    on_cube: bool,
    shift: Any = 0,
) -> Stack:
    distribution: Any = model.distribution
    stack = Stack(net, model, signal, needs, plan, placed(nodes, distribution, on_cube), shift)
    if plan.grid:
        index = lax.optimization_barrier(jnp.arange(plan.grid**distribution.dim, dtype="int32"))
        grid_points = grid.points_at(distribution, plan.grid, index, stack.nodes.points.dtype)
        on_grid = stack.features(0, grid_points)
    for depth, layer in enumerate(needs):
        stage = _stage(stack, depth, layer)
        if plan.grid and uses(needs[depth:], MAXIMA):
            recorder = _GridRecorder(_extended(stack, stage), depth, grid_points, 0, on_grid)
            on_grid = apply_layer(net, depth, recorder)
            stage = stage.replace(tables=tuple(recorder.recorded))
        elif layer.uses & MAXIMA:
            stage = stage.replace(candidates=_candidates(stack, depth, stage))
        stack = _extended(stack, stage)
    return stack


def _extended(stack: Stack, stage: Stage) -> Stack:
    return stack.replace(stages=(*stack.stages, stage))


def _stage(stack: Stack, depth: int, layer: Needs) -> Stage:
    stage, (points, masses) = Stage(), stack.nodes
    if layer.uses & MEANS:
        stage = stage.replace(features=stack.features(depth, points))
    if "degrees" in layer.uses:
        stage = stage.replace(degrees=edges_to(stack.model, points, points, masses).sums(jnp.ones_like(points[:, :1])))
    if "apply" in layer.uses:
        sample = _even_sample(stack.model.distribution, stack.plan.multiset, stack.plan.seed)
        tags = jax.random.bits(jax.random.key(stack.plan.seed), (len(sample), 2), "uint32")
        stage = stage.replace(multiset=(sample, stack.features(depth, sample), tags))
    return stage


def _even_sample(distribution: Any, size: int, seed: int) -> Array:
    """Equally weighted points that follow P more closely than independent ones do, where that is possible."""
    if isinstance(distribution, Box | Sphere):
        return distribution.place(jnp.asarray(sobol(distribution.cube_dim, size, seed)))
    if isinstance(distribution, Discrete):
        levels = (jnp.arange(size) + np.random.default_rng(seed).random()) / size
        return distribution.points[
            jnp.searchsorted(jnp.cumsum(distribution.masses), levels * distribution.masses.sum())
        ]
    return MonteCarlo(size, seed=seed).nodes(distribution).points


class _GridRecorder(LimitNeighborhood):
    """The neighbourhood at the grid's own points, which tabulates each maximum as the layer asks for it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.recorded: list[grid.Table] = []

    def _on_grid(self, psi: Message) -> Array:
        setup = self.stack.model.kernel, self.distribution, self.stack.plan.grid
        table = grid.tabulate(*setup, _checks.on_rows(psi, self.own, "psi"))
        self.recorded.append(table)
        best = jax.checkpoint(lambda *args: grid.value_at(*setup, *args))(table, self.points, table.winners)
        return jnp.where(jnp.isnan(table.messages).any(0), jnp.nan, best)


class _Ascender(LimitNeighborhood):
    """A neighbourhood that climbs from each winning candidate, and records where it ends."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.recorded: list[Array] = []

    def _improve(self, fn: PairFunction, own: PyTree, best: Array, winners: Callable[[], Array]) -> Array:
        start = self.stage.candidates.units[winners()]

        def objective(units: Array) -> Array:
            return self.offers_at(fn, self.points, own, units.reshape(start.shape)).ravel()

        self.recorded.append(search.ascend(objective, start.reshape(-1, start.shape[-1])))
        return best


def _candidates(stack: Stack, depth: int, stage: Stage) -> Candidates:
    distribution, plan = stack.model.distribution, stack.plan
    if isinstance(distribution, Discrete):
        return Candidates(distribution.points, distribution.masses, stack.features(depth, distribution.points))
    if not isinstance(distribution, Continuous):
        points, masses = MonteCarlo(plan.candidates, seed=plan.seed).nodes(distribution)
        return Candidates(points, jnp.asarray(masses), stack.features(depth, points))

    def at(units: Array) -> Candidates:
        points = distribution.place(units)
        return Candidates(points, search.in_support(distribution, units), stack.features(depth, points), units)

    def cover(size: int, seed: int) -> Array:
        return search.cover(distribution.cube_dim, size, seed, stack.shift)

    candidates = at(cover(plan.candidates, 6 * depth))
    ascents = max(min(plan.candidates // 2, 2048) // stack.needs[depth].maxima, 4)
    anchors = cover(1 << (4 * ascents).bit_length(), 6 * depth + 1)[:ascents]
    frozen = lax.stop_gradient(_extended(stack, stage.replace(candidates=candidates)))
    ascender = _Ascender(frozen, depth, frozen.model.distribution.place(anchors), 0)
    apply_layer(frozen.net, depth, ascender)
    found = at(lax.stop_gradient(jnp.concatenate(ascender.recorded)))
    candidates = jax.tree.map(lambda *parts: jnp.concatenate(parts), candidates, found)
    if not plan.polish:
        return candidates
    around = search.stencil(candidates.units)
    features = frozen.features(depth, frozen.model.distribution.place(around.reshape(-1, around.shape[-1])))
    return candidates._replace(stencil=features.reshape(*around.shape[:-1], -1))
