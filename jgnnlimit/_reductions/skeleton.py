"""Sums in linear time under any smooth weight, from a few rows and columns of its matrix.

A matrix A of low rank is fixed by some of its rows I and columns J, its skeleton: A m = A[:, J] A[I, J]⁺ A[I, :] m.
This is the cross approximation of Goreinov, Tyrtyshnikov and Zamarashkin (1997). Gaussian elimination on a sample of A
finds I, J and the rank. A sample can miss things, so each row is checked, and the caller redoes those in doubt exactly.

1. There are two skeletons, from different samples. Their difference at a row shows the size of its error.
2. The nodes are shuffled into groups, and each row is summed exactly over its own group. An error there that the first
   check did not show is a feature that both samples missed. Other rows may have it unseen, so all are then in doubt.
3. A spike on very few pairs would pass both. `weight_code` tells from the weight's code whether it can have one.

The derivative of A may have a higher rank than A, as that of exp(t x·y) has at t = 0. So under differentiation the
slopes are checked too. Under a second derivative all rows are in doubt.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.scipy.linalg import block_diag, solve_triangular
from jax.tree_util import Partial

from jgnnlimit._numerics import divide, jvp_in_moving, unless_differentiated, with_derivative_of
from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions import weight_code
from jgnnlimit._reductions.repair import largest_in_batch
from jgnnlimit._reductions.tiles import length, split, take, tile_sizes, unless_skipped
from jgnnlimit._reductions.unroll import on_all_pairs

_SMALLEST_PROBLEM = 65536**2  # Among fewer pairs, a skeleton whose checks fail would add much to the tiles' time.
_STEP = 32  # Pivots are found, and multiplied with, so many at a time.
_GROUP = 272  # It is no power of two, for the reason given in `tiles`.
_PROBES = 4  # Channels of random signs, whose errors show the root mean square of the errors in a row's entries.

_dot = functools.partial(jnp.matmul, precision="highest")  # A derivative is traced outside the caller's setting.


class Matrix(NamedTuple):
    weight: Callable[..., Array]  # A function of one target and one source.
    targets: PyTree
    sources: PyTree
    is_worth_trying: Array


class _Skeleton(NamedTuple):
    targets: PyTree
    sources: PyTree
    rank: Array  # Only so many of the sources are used, and twice as many targets. It is 0 if the search gave up.
    factors: tuple[Array, Array]  # Q and R, where the least-squares solution of A[I, J] u = b solves R u = Q b.
    residual: Array  # The largest error on the sample, relative to the largest entry of its row.


class Settings(NamedTuple):
    most: int  # The rank at which to give up.
    tolerance: float  # A row may err by this share of its own Σ_j A_ij |m_j|.
    skip_self: bool


def largest_rank(targets: int, sources: int, cost: int) -> int:
    """The highest rank at which a failure adds little to the tiles' time, if a pair has this relative cost, or 0."""
    work = cost * targets * sources
    by_products = targets * (sources / 8 - _GROUP) / (2 * targets + 4 * sources)
    by_search = work**0.5 / 256
    return max(int(min(by_products, by_search, 512)) // _STEP * _STEP, 0) if work >= _SMALLEST_PROBLEM else 0


def sums(matrix: Matrix, terms: Array, settings: Settings) -> tuple[Array, Array]:
    """Σ_j weight(target_i, source_j) terms_j, and which targets it may be wrong for."""
    # The rule for derivatives must be handed all the arrays that the weight reads, so they become its leaves.
    closed = jax.make_jaxpr(matrix.weight)(*take((matrix.targets, matrix.sources), 0))
    jaxpr = closed.jaxpr
    weight = Partial(lambda held, *pair: jax.core.eval_jaxpr(jaxpr, held, *jax.tree.leaves(pair))[0], closed.consts)
    rows, columns = (np.random.default_rng(0).permutation(length(nodes)) for nodes in (matrix.targets, matrix.sources))
    rows, columns, back = lax.optimization_barrier([a.astype("int32") for a in (rows, columns, np.argsort(rows))])
    shuffled = matrix._replace(weight=weight, targets=take(matrix.targets, rows), sources=take(matrix.sources, columns))
    return take(_sums(settings, shuffled, terms[columns]), back)  # type: ignore[no-any-return]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sums(settings: Settings, matrix: Matrix, terms: Array) -> tuple[Array, Array]:
    values, doubted, _ = _checked(settings, *lax.stop_gradient((matrix, terms)))
    # A `scan` may erase the rule below. Whatever then differentiates this body gets the exact sums.
    return values, doubted | _is_differentiated((matrix, terms))


@functools.partial(_sums.defjvp, symbolic_zeros=True)
def _sums_jvp(settings: Settings, inputs: tuple[Matrix, Array], tangents: Any) -> tuple[Any, Any]:
    is_fixed = all(isinstance(tangent, SymbolicZero) for tangent in jax.tree.leaves(tangents[0]))
    direction = None if is_fixed else _direction(lax.stop_gradient(inputs[0]), tangents[0])
    values, doubted, skeleton = _checked(settings, *lax.stop_gradient(inputs), direction)
    doubted |= _is_differentiated(inputs)

    def trusted(matrix: Matrix, terms: Array) -> Array:
        # A row in doubt may be NaN, or have such a derivative, which must not reach the inputs.
        matrix, terms = jax.tree.map(lambda a: jnp.where(doubted.all(), lax.stop_gradient(a), a), (matrix, terms))
        rows = jnp.where(doubted, jnp.argmin(doubted), jnp.arange(len(doubted)))
        own = _own_terms(matrix, terms, rows) if settings.skip_self else 0
        return (_product(matrix._replace(targets=take(matrix.targets, rows)), skeleton, terms)[0] - own).T

    _, slopes = jvp_in_moving(lambda both: _only_if(~doubted.all(), trusted, *both), inputs, tangents)
    return (values, doubted), (slopes, np.zeros(doubted.shape, jax.dtypes.float0))


def _direction(matrix: Matrix, tangents: Matrix) -> Matrix:
    """A direction in which all inputs with a tangent move the weights alike, so that their units hide none."""

    def for_moving(function: Callable[..., Any], tree: Matrix, otherwise: Callable[..., Any]) -> Any:
        return jax.tree.map(lambda t, a: otherwise(a) if isinstance(t, SymbolicZero) else function(a), tangents, tree)

    def weight(pair: Matrix) -> Array:
        pair = for_moving(jnp.asarray, pair, otherwise=lax.stop_gradient)
        return pair.weight(pair.targets, pair.sources)

    def rates(k: Array) -> Any:
        pair = matrix._replace(targets=take(matrix.targets, k), sources=take(matrix.sources, k + 1))
        value, slopes = jax.value_and_grad(weight, allow_int=True)(pair)
        return for_moving(lambda slope: jnp.abs(divide(slope, value)), slopes, otherwise=lambda _: 0.0)

    def scaled(tangent: Any, rates: Array) -> Any:
        if isinstance(tangent, SymbolicZero):
            return tangent
        arbitrary = 1.5 + jnp.cos(jnp.arange(tangent.size)).reshape(tangent.shape)
        return (arbitrary / jnp.where(rates.any(0), rates.mean(0), 1)).astype(tangent.dtype)

    return jax.tree.map(scaled, tangents, jax.vmap(rates)(jnp.arange(_GROUP)))  # type: ignore[no-any-return]


def _checked(
    settings: Settings, matrix: Matrix, terms: Array, direction: Matrix | None = None
) -> tuple[Array, Array, _Skeleton]:
    """The sums, the rows in doubt, and one skeleton. With a `direction`, the slopes along it must be right too."""
    (count, width), tolerance, floats = terms.shape, settings.tolerance, jnp.finfo(terms.dtype)
    signs = 1 - 2 * (jnp.arange(count)[:, None] >> jnp.arange(_PROBES) & 1)
    channels = jnp.hstack([terms, jnp.abs(terms), signs.astype(terms.dtype), jnp.ones_like(terms[:, :1])])
    totals = jnp.abs(channels).sum(0)[:, None]
    shares = divide(jnp.abs(terms), totals[:width].T)
    of_targets = weight_code.attributes(matrix.weight, matrix.targets, matrix.sources, side=0)
    of_sources = weight_code.attributes(matrix.weight, matrix.targets, matrix.sources, side=1)
    attributes = [jnp.arange(length(matrix.targets)), *of_targets], [shares.sum(1), *of_sources]
    find = functools.partial(_find, matrix, attributes, settings)
    is_found, skeletons = lax.scan(find, matrix.is_worth_trying, jnp.arange(2))

    def compare(matrix: Matrix) -> tuple[Array, Array, Array]:
        """The skeletons' mean and difference, with shape (channels, targets), and each row's error on its group."""
        (first, second), in_group = lax.map(lambda skeleton: _product(matrix, skeleton, channels), skeletons)
        return (first + second) / 2, first - second, in_group.mean(0) - _group_sums(matrix)

    def attempt() -> tuple[Array, Array]:
        results, slopes = (compare(matrix), None) if direction is None else jvp_in_moving(compare, matrix, direction)
        mean, difference, in_group = results
        own = _own_terms(matrix, terms, jnp.arange(count)) if settings.skip_self else 0
        typical = mean[-1] / count  # A row's mean weight is the unit of its errors.
        # Two sums may agree by chance. All channels tell of a row's accuracy, so the worst one counts for each.
        bias = divide(jnp.abs(difference), totals).max(0) / typical + 2 * floats.eps
        spread = jnp.linalg.norm(difference[2 * width : -1] / typical, axis=0) / (_PROBES * count) ** 0.5
        # The spread bounds the error by Cauchy-Schwarz. Errors of both signs cancel, and leave under an eighth of that.
        error = jnp.maximum(4 * bias, spread * count**0.5 * jnp.linalg.norm(shares, axis=0)[:, None] / 8)
        # A few heavy messages may meet just the worst entries, whose errors the sample and the row's group show.
        in_group, heavy = jnp.abs(in_group) / typical, shares.sum(0, where=shares > 8 / count)[:, None]
        error = jnp.maximum(error, heavy * jnp.maximum(in_group, skeletons.residual.max()))
        error = error * typical * totals[:width] + 8 * floats.eps * jnp.abs(own)
        is_right = (error <= tolerance * (mean[width : 2 * width] - jnp.abs(own))).all(0)
        is_right &= jnp.isfinite(mean).all(0) & (typical > floats.tiny / floats.eps**2)
        expected = 30 * (skeletons.residual.max() + _GROUP**0.5 * spread) + 4 * _GROUP * bias
        is_missed = (is_right & ~(in_group <= expected)).any()
        is_right &= in_group <= tolerance * _GROUP
        if slopes is not None:
            # A kink makes the slopes jump, so one group's error is noisy, and counts for less.
            rate = jnp.abs(slopes[0][-1] / mean[-1]).mean(where=is_right)
            error = jnp.maximum(divide(jnp.abs(slopes[1]), totals).max(0), jnp.abs(slopes[2]) / _GROUP / 4)
            is_right &= error <= tolerance**0.5 * rate * typical
        # Where the checks often fail, they also pass by chance.
        return (mean[:width] - own).T, is_right & is_found & ~is_missed & (is_right.mean() > 0.75)

    values, is_right = _only_if(is_found, attempt)
    return values, ~is_right, take(skeletons, 0)


def _find(
    matrix: Matrix, attributes: Any, settings: Settings, has_hope: Array, which: Array
) -> tuple[Array, _Skeleton]:
    """Gaussian elimination on the first or the second sample, and whether it came close enough to go on."""
    most, tolerance, size = settings.most, settings.tolerance, max(2 * settings.most, 512)
    targets = take(matrix.targets, _sample(attributes[0], size, which))
    sources = take(matrix.sources, _sample(attributes[1], size, which))
    has_hope &= ~weight_code.is_steep(matrix.weight, *take((targets, sources), np.s_[: size // 4]))
    block = on_all_pairs(matrix.weight, targets, sources)
    mixing = np.random.default_rng(0).normal(size=(size, _STEP)).astype(block.dtype)

    def step(state: Any) -> Any:
        # Partial pivoting on random mixtures of the targets picks the sources, and on those it picks the targets.
        _, rank, pivots, residual = state
        columns = lax.linalg.lu(_dot(residual, mixing))[2][:_STEP]
        factors, _, rows = lax.linalg.lu(residual[columns].T)
        is_used = jnp.cumprod(jnp.abs(jnp.diagonal(factors)) > tolerance / 16, dtype="int32")
        lower = jnp.tril(factors, -1) + jnp.eye(size, _STEP, dtype=block.dtype)
        upper = solve_triangular(lower[:_STEP], residual[:, rows[:_STEP]].T, lower=True)
        residual -= _dot(upper.T, jnp.zeros_like(lower).at[rows].set(lower * is_used).T)
        pivots = lax.dynamic_update_slice_in_dim(pivots, jnp.stack([rows[:_STEP], columns]), rank, 1)
        rank += is_used.sum(dtype="int32")
        is_too_slow = (rank > most / 4) & (jnp.abs(factors[0, 0]) > 0.2)
        return (is_used[-1] > 0) & (rank < most) & ~is_too_slow, rank, pivots, residual

    start = has_hope, jnp.int32(0), jnp.zeros((2, most), "int32"), divide(block, block.max(0))
    _, rank, (rows, columns), residual = lax.while_loop(lambda state: state[0], step, start)
    # A kink leaves errors well above the tolerance in a few entries, and yet in no sum.
    is_found = has_hope & (jnp.abs(residual).max() < 30 * tolerance)
    # Fitting twice as many rows, half of them random, is several times more accurate than interpolating the pivots.
    others = take(matrix.targets, (2 * size + which * most + jnp.arange(most)) % length(matrix.targets))
    targets = jax.tree.map(
        lambda *both: jnp.stack(both, 1).reshape(-1, *both[0].shape[1:]), take(targets, rows), others
    )
    sources, rank = take(sources, columns), rank * is_found
    cross = on_all_pairs(matrix.weight, targets, sources)
    is_low = largest_in_batch(rank) <= most // 4
    factors = lax.cond(is_low, lambda: _factors(cross, rank, most // 4), lambda: _factors(cross, rank, most))
    return is_found, _Skeleton(targets, sources, rank, factors, jnp.abs(residual).max())


def _sample(attributes: list[Array], size: int, which: Array) -> Array:
    """Random nodes, and one from each stretch of the range of each attribute, where outliers and rare groups show."""
    count = length(attributes)
    values = jnp.vstack([a.reshape(count, a[0].size).T for a in attributes], dtype="float32")[: size // 8]
    values = jnp.where(which, values, -values)  # The last stretch holds only the largest value.
    values -= values.min(1, keepdims=True)
    stretches = size // 4 // len(values)
    places = (divide(values, values.max(1, keepdims=True)) * (stretches - 1)).astype("int32")
    # Each attribute counts the nodes from another start, so that the last ones of its stretches are other nodes.
    starts = (2 * jnp.arange(len(values))[:, None] + which) * (count // (2 * len(values)))
    numbers = (jnp.arange(count) - starts) % count
    last = jax.vmap(functools.partial(jax.ops.segment_max, num_segments=stretches))(numbers, places)
    found = jnp.pad(jnp.where(last < 0, -1, last + starts).ravel(), (0, size - last.size), constant_values=-1)
    return jnp.where(found < 0, which * size + jnp.arange(size), found) % count


def _factors(cross: Array, rank: Array, room: int) -> tuple[Array, Array]:
    """Q and R of the first `rank` ≤ `room` columns, by Gram-Schmidt. LAPACK's QR stalls when the cores are busy."""
    columns, is_used, rest = cross[:room, : 2 * room], jnp.arange(room) < rank, len(cross) - room
    scales = divide(is_used.repeat(2), columns.max(0, where=is_used[:, None], initial=0))

    def step(k: Array, factors: tuple[Array, Array]) -> tuple[Array, Array]:
        def project(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
            shares = _dot(q, state[0])
            return state[0] - _dot(shares, q), state[1] + shares

        q, r = factors  # The columns are dependent almost up to rounding, so it takes three passes.
        column, shares = lax.fori_loop(0, 3, project, (columns[k] * scales, jnp.zeros_like(r[k])))
        norm = jnp.linalg.norm(column)
        return q.at[k].set(column / norm), r.at[k].set(shares.at[k].set(norm))

    q, r = lax.fori_loop(0, rank, step, (jnp.zeros_like(columns), jnp.eye(room, dtype=cross.dtype)))
    return jnp.pad(q * scales, ((0, rest), (0, 2 * rest))), block_diag(r.T, jnp.eye(rest, dtype=r.dtype))


def _product(matrix: Matrix, skeleton: _Skeleton, terms: Array) -> tuple[Array, Array]:
    """The skeleton's sums, with shape (channels, targets), and those of the last channel over each target's group."""
    weight, count, most = matrix.weight, length(matrix.targets), length(skeleton.sources)
    groups = min(-(-tile_sizes().targets * tile_sizes().sources // (2 * _STEP * _GROUP)), 64)  # They fill one tile.
    targets, sources = split(matrix.targets, groups * _GROUP), split(matrix.sources, groups * _GROUP)
    sources = sources, split(terms, groups * _GROUP, fill="constant")
    skips = jnp.arange(0, most, _STEP) >= largest_in_batch(skeleton.rank)

    @jax.checkpoint
    def whole_rows(rows: PyTree) -> Array:
        def tile(part: PyTree) -> Array:  # Summing group by group also keeps the digits.
            weights = lax.optimization_barrier(on_all_pairs(weight, rows, part[0]))
            return _dot(split(part[1], _GROUP).mT, split(weights, _GROUP))

        by_group = lax.map(jax.checkpoint(tile), sources).reshape(-1, terms.shape[1], 2 * _STEP)
        return jnp.vstack([by_group.sum(0), by_group[:, -1]]).T

    def solve(sums: Array) -> Array:
        return solve_triangular(skeleton.factors[1], _dot(skeleton.factors[0], sums))

    steps = skips, split(skeleton.targets, 2 * _STEP)
    exact = lax.map(lambda step: unless_skipped(step[0], whole_rows, step[1]), steps).reshape(2 * most, -1)
    # The skeleton's sources send these terms in place of all. The factors have no derivative, so the misfit brings it.
    merged, cross = lax.stop_gradient(solve(exact)), on_all_pairs(weight, skeleton.targets, skeleton.sources).T
    merged, by_group = jnp.split(with_derivative_of(merged, solve(exact - _dot(cross, merged))), [terms.shape[1]], 1)
    by_group = by_group[:, _partners(matrix, length(targets) * groups)].T.reshape(-1, groups, most)

    @jax.checkpoint
    def whole_columns(part: PyTree) -> tuple[Array, Array]:
        def add(total: Array, columns: PyTree, sent: Array) -> Array:
            return total + _dot(sent.T, on_all_pairs(weight, part[0], columns))

        @jax.checkpoint
        def step(total: Array, some: PyTree) -> tuple[Array, None]:
            return lax.cond(some[0], lambda total, *_: total, add, total, *some[1]), None

        sent = jnp.hstack([merged, part[1].T])
        start = jnp.zeros((sent.shape[1], groups * _GROUP), sent.dtype)
        total, _ = lax.scan(step, start, (skips, split((skeleton.sources, sent), _STEP)))
        return total[:-groups], jnp.diagonal(total[-groups:].reshape(groups, groups, _GROUP)).T

    total, in_group = lax.map(whole_columns, (targets, by_group))
    return total.swapaxes(0, 1).reshape(total.shape[1], -1)[:, :count], in_group.ravel()[:count]


def _partners(matrix: Matrix, groups: int) -> np.ndarray:
    """The group of sources for each group of targets. On a graph it is the same one."""
    return np.arange(groups) % -(-length(matrix.sources) // _GROUP)


def _group_sums(matrix: Matrix) -> Array:
    """The exact total weight of each target's group of sources."""
    targets, is_real = split(matrix.targets, _GROUP), jnp.ones((length(matrix.sources), 1), bool)
    groups = split(matrix.sources, _GROUP), split(is_real, _GROUP, fill="constant")

    def total(part: PyTree) -> Array:  # XLA vectorises the pairs only if the targets come from outside their loop.
        halves = split(part[1], _GROUP // 2)
        return lax.map(lambda half: on_all_pairs(matrix.weight, part[0], half[0]).sum(0, where=half[1]), halves).sum(0)

    return lax.map(total, (targets, take(groups, _partners(matrix, length(targets))))).ravel()[: length(matrix.targets)]


def _own_terms(matrix: Matrix, terms: Array, rows: Array) -> Array:
    return jax.vmap(matrix.weight)(*take((matrix.targets, matrix.sources), rows)) * terms[rows].T


def _only_if(condition: Array, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    return unless_skipped(~largest_in_batch(condition), function, *arguments)


def _is_differentiated(tree: PyTree) -> Array:
    witness = sum(jnp.sum(leaf, dtype=float) for leaf in jax.tree.leaves(tree))
    return unless_differentiated(jnp.zeros_like(witness), 1 + 0 * witness) != 0  # type: ignore[no-any-return]
