"""Layers that are functions of the graph's matrix: a polynomial in it, and its eigenvectors."""

from typing import Literal

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import ArrayLike, Float

from jgnnlimit import _checks
from jgnnlimit._core.neighborhood import Neighborhood
from jgnnlimit._layers.network import Layer


class GraphFilter(Layer):
    r"""A polynomial in the graphon shift $S = A / (\alpha n)$, whose coefficients are trained.

    $$z \leftarrow \sum_{k < K} S^k z \, H_k$$

    $S$ is the view "all_pairs" of `View`, so n counts the nodes that may be neighbours, and α is 1 on a graph from
    `as_graph`. Under both edge models its limit is $(T f)(x) = \int W(x, y) f(y) \, dP(y)$.

    Args:
        taps: The matrices $H_k$, of shape (K, in, out).

    Examples:
        >>> layer = jg.GraphFilter(np.array([1.0, 0.0, 10.0]).reshape(3, 1, 1))
        >>> layer(jg.DenseGraph(np.full((2, 2), 0.5)), np.array([[4.0], [8.0]])).tolist()  # z + 10 z / 4
        [[14.0], [28.0]]
    """

    def __init__(self, taps: Float[ArrayLike, "powers width out"]) -> None:
        taps = _checks.floating(taps)
        if taps.ndim != 3 or not taps.size:
            raise ValueError(f"taps must have shape (K, in, out), got {taps.shape}")
        self.taps = nnx.Param(taps)

    def aggregate(self, neighbors: Neighborhood) -> Array:
        powers, shift = [neighbors.own], neighbors.view("all_pairs")
        if (width := neighbors.own.shape[1]) != self.taps.shape[1]:
            raise ValueError(f"features of width {width} need taps of shape (K, {width}, out), got {self.taps.shape}")
        for _ in range(self.taps.shape[0] - 1):
            powers.append(shift.with_features(powers[-1]).mean(lambda z: z))
        return self.combine(*powers)

    def combine(self, *powers: Array) -> Array:
        """The output, from z, S z, S² z and so on."""
        return jnp.concatenate(powers, -1) @ self.taps[...].reshape(-1, self.taps.shape[2]).astype(powers[0].dtype)

    def _widths(self) -> tuple[int, ...]:
        return self.taps.shape[-2:]


class Eigenvectors(Layer):
    r"""Each node's entries of the k eigenvectors that have the largest eigenvalues: a positional encoding.

    Each vector has a mean square of 1, and the sign that makes its mean product with the first input channel positive.
    Its limit is an eigenfunction of $W$. Where that leaves a sign or a basis open, graphs choose at random, and
    `lim.error` is large unless the network ignores the choice.

    The result is NaN, or outside `jit` an error, on a directed graph, if k exceeds the rank, or if the iteration does
    not converge. A derivative in the graph or the model needs simple eigenvalues, and is NaN otherwise.

    Args:
        k: How many eigenvectors. A limit needs as many positive eigenvalues.
        operator: "adjacency" for the matrix of weights $A$, or "normalized" for $D^{-1/2} A D^{-1/2}$, whose leading
            eigenvectors are the lowest of the normalised Laplacian.

    Examples:
        >>> lim = jg.limit(jg.Eigenvectors(2), jg.block_model([[0.8, 0.2], [0.2, 0.8]]), lambda x: x)
        >>> [round(float(entry), 4) for entry in lim(jnp.array([0.0]))]
        [1.0, -1.0]
    """

    def __init__(self, k: int, *, operator: Literal["adjacency", "normalized"] = "adjacency") -> None:
        if operator not in ("adjacency", "normalized"):
            raise ValueError(f'operator must be "adjacency" or "normalized", got {operator!r}')
        self.k, self.operator = _checks.integer(k, "k", minimum=1), operator

    def aggregate(self, neighbors: Neighborhood) -> Array:
        return neighbors.eigenvectors(self.k, normalized=self.operator == "normalized")
