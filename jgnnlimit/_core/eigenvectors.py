"""The leading eigenvectors of a symmetric matrix of weights that is known only through its sums.

A small matrix is written out for LAPACK. A large one goes to LOBPCG (Knyazev, 2001), whose steps each take one sum over
the edges. It keeps the best vectors in the span of three blocks: the present vectors, their last change, and their
residuals. Kernels often have a low rank, and those blocks then lose theirs. A column that adds nothing is set to 0.

The derivative is that of the exact eigenvectors, by perturbation theory. The iteration is never differentiated.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgnnlimit._numerics import divide, with_late_derivative
from jgnnlimit._reductions.edges import Edges

MOST_STEPS = 1000
_LARGEST_MATRIX = 512
_ROUNDINGS = 16  # An eigenvalue is known to so many roundings of the largest one.


class Operator(NamedTuple):
    """The matrix scale_i w_ij scale_j, between the nodes whose scale is not 0."""

    edges: Edges
    scale: Array  # (nodes, 1)

    def __call__(self, vectors: Array) -> Array:
        return self.scale * self.edges.sums(self.scale * vectors)


def resolution(values: Any) -> Any:
    """How near two of these falling eigenvalues may be and still differ. With weights ≥ 0, none is below -values[0]."""
    return _ROUNDINGS * jnp.finfo(values.dtype).eps * values[0]


def signed(vectors: Array, signal: Array) -> tuple[Array, Array]:
    """The vectors with the signs that make their products with the signal positive, and those products."""
    products = lax.stop_gradient((vectors * signal).sum(0))
    return vectors * jnp.where(products < 0, -1, 1) + 0 * products, jnp.abs(products)  # A NaN in the signal stays.


def on_nodes(edges: Edges, node_mask: Array, sent: Array, k: int) -> Array:
    """The aggregation "eigenvectors" on a graph. It is NaN if they reach into a null space, where any vector serves."""
    scale, signal = jnp.split(sent, 2, 1)
    values, vectors = leading(Operator(edges, scale * node_mask[:, None]), k, k)
    is_valid = (k <= node_mask.sum()) & ((jnp.abs(values) <= resolution(values)).sum() < 2)
    return signed(vectors[:, :k], signal)[0] / scale * jnp.where(is_valid, jnp.sqrt(node_mask.sum()), jnp.nan)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def leading(operator: Operator, k: int, converged: int) -> tuple[Array, Array]:
    """The k + 1 largest eigenvalues and their unit vectors, or NaN unless the first `converged` have converged.

    Only the first k have a derivative, which is NaN unless their eigenvalues are simple.
    """
    # Differentiating a `scan` erases the custom rule below. A second derivative would then go through the iteration.
    operator = jax.tree.map(lambda leaf: with_late_derivative(leaf, _refuse), operator)
    size, is_node = len(operator.scale), operator.scale[:, 0] != 0
    if k > size:
        raise ValueError(f"k = {k} is above the number of eigenvectors, as there are only {size} nodes or blocks")
    if size > _LARGEST_MATRIX:
        values, vectors, is_valid = _iterate(operator, k + 1, converged)
    else:  # One more row, which is no node, leaves something to return if k is the size.
        matrix = jnp.pad(operator(jnp.eye(size, dtype=operator.scale.dtype)), (0, 1))
        (values, vectors), is_valid = _falling(matrix, jnp.append(is_node, False)), _is_symmetric(matrix)
    factor = jnp.where(is_valid, 1, jnp.nan)
    return values[: k + 1] * factor, vectors[:size, : k + 1] * factor


def _is_symmetric(matrix: Array) -> Array:
    return jnp.abs(matrix - matrix.T).max() <= 1e-3 * jnp.abs(matrix).max()


def _falling(matrix: Array, is_used: Array) -> tuple[Array, Array]:
    """The eigenvalues from the top down, and their vectors. Rows that are not used come last, with vectors of 0."""
    values, vectors = jnp.linalg.eigh(matrix - jnp.diag(~is_used) * 2 * jnp.abs(matrix).sum(1).max())
    return values[::-1], vectors[:, ::-1] * is_used[:, None]


def _orthonormal(block: Array, project: Callable[[Array], Array]) -> Array:
    """An orthonormal basis of a block that `project` leaves as it is. A second pass removes the first's rounding."""

    def whitened(block: Array, least: float, *, rescale: bool) -> Array:
        gram = block.T @ block
        ones = jnp.ones_like(gram[0])
        factors = divide(ones, jnp.sqrt(jnp.diag(gram))) if rescale else ones
        values, rotation = jnp.linalg.eigh(factors[:, None] * gram * factors)
        return block @ (factors[:, None] * rotation * jnp.where(values > least, lax.rsqrt(values), 0))

    return whitened(project(whitened(block, _ROUNDINGS * jnp.finfo(block.dtype).eps, rescale=True)), 0.1, rescale=False)


class _State(NamedTuple):
    step: Array
    values: Array
    kept: Array  # The present vectors, and then their last change.
    images: Array  # The operator times those.
    residuals: Array
    is_symmetric: Array


def _iterate(operator: Operator, width: int, converged: int) -> tuple[Array, Array, Array]:
    """LOBPCG on `width` vectors. It returns their eigenvalues, the vectors, and whether they have converged."""
    # Under tiny weights, the squares in the residuals' norms would underflow to 0.
    unit = operator(jnp.ones_like(operator.scale)).max()
    operator = operator._replace(scale=operator.scale * lax.rsqrt(unit))

    def has_converged(state: _State) -> Array:
        errors = jnp.linalg.norm(state.residuals[:, :converged], axis=0)
        return (state.step > 0) & (errors <= resolution(state.values) / 2).all()

    def outside(kept: Array, block: Array) -> Array:
        return block - kept @ (kept.T @ block)

    def improve(state: _State) -> _State:
        fresh = _orthonormal(state.residuals, functools.partial(outside, state.kept))
        basis, images = jnp.hstack([state.kept, fresh]), jnp.hstack([state.images, operator(fresh)])
        # Over many steps the basis drifts from being orthonormal. The shift keeps that from mixing close eigenvalues.
        shift = jnp.maximum(state.values[converged - 1], 0)
        matrix = basis.T @ (images - shift * basis)
        values, rotation = _falling(matrix, (basis**2).sum(0) > 0.5)
        best, rest = rotation[:, :width], rotation[:, width:]
        # The change is the part of the old vectors, which were the first of the basis, that lies outside the new ones.
        rotation = jnp.hstack([best, rest @ _orthonormal(rest[:width].T, lambda block: block)])
        values, kept, images = values[:width] + shift, basis @ rotation, images @ rotation
        residuals = outside(kept, images[:, :width] - values * kept[:, :width])
        is_symmetric = _is_symmetric(matrix + shift * jnp.eye(len(matrix), dtype=matrix.dtype))
        return _State(state.step + 1, values, kept, images, residuals, is_symmetric)

    size, dtype = len(operator.scale), operator.scale.dtype
    start = jax.random.uniform(jax.random.key(0), (size, width), dtype, -1, 1) * (operator.scale != 0)
    nothing = jnp.zeros((size, 2 * width), dtype)
    state = _State(jnp.int32(0), jnp.zeros(width, dtype), nothing, nothing, start, jnp.bool(True))
    state = lax.while_loop(lambda s: s.is_symmetric & ~has_converged(s) & (s.step < MOST_STEPS), improve, state)
    vectors = divide(state.kept, jnp.linalg.norm(state.kept, axis=0))
    return unit * state.values, vectors, state.is_symmetric & has_converged(state)


@leading.defjvp
def _perturbed(k: int, converged: int, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """dv_j = Σ_i v_i (v_i · dA v_j) / (λ_j - λ_i) over i ≠ j. For i > k, a linear solve takes the place of the sum."""
    (operator,), found = primals, leading(*primals, k, converged)
    values, vectors, below = found[0][:k], found[1][:, :k], found[0][k]
    _, change = jax.jvp(lambda operator: operator(vectors), primals, tangents)
    within, apart = vectors.T @ change, ~jnp.eye(k, dtype=bool)

    def shifted(block: Array) -> Array:
        """(λ_j - A) on column j, with the known eigenvalues moved `below`, which makes it positive definite."""
        known = vectors @ ((values - below)[:, None] * (vectors.T @ block))
        return (values * block - operator(block) + known) / (values - below)

    def solve(matrix: Callable[[Array], Array], block: Array) -> Array:
        eps = jnp.finfo(block.dtype).eps
        solution, _ = jax.scipy.sparse.linalg.cg(matrix, block, tol=_ROUNDINGS * eps, maxiter=MOST_STEPS)
        has_converged = jnp.linalg.norm(matrix(solution) - block) <= 10 * eps**0.5 * jnp.linalg.norm(block)
        return solution * jnp.where(has_converged, 1, jnp.nan)

    beyond = lax.custom_linear_solve(shifted, (change - vectors @ within) / (values - below), solve, symmetric=True)
    moved = vectors @ (within * (apart / jnp.where(apart, values - values[:, None], 1))) + beyond
    moved *= jnp.where((-jnp.diff(found[0]) > resolution(values)).all(), 1, jnp.nan)
    return found, (jnp.pad(jnp.diag(within), (0, 1)), jnp.pad(moved, ((0, 0), (0, 1))))


def _refuse(*_: object) -> NoReturn:
    raise ValueError("eigenvectors have no second derivative inside a scan or a map; write that loop in Python")
