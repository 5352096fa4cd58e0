"""Random graph models (W, P)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jgnnlimit import _checks
from jgnnlimit._graphs.distributions import Box, Discrete, as_distribution
from jgnnlimit._graphs.graphs import Graph, LatentGraph
from jgnnlimit._graphs.kernels import BlockKernel, as_kernel
from jgnnlimit._pytree import Node, as_pytree

_MOST_BLOCKS = 512


class Bernoulli(Node):
    """Join each pair with probability `sparsity` · W(x, y). An edge has weight 1, and a missing edge is no neighbour.

    `sparsity` is a number in (0, 1], or a function α(n) of the number of nodes. The limit does not depend on it, and
    is reached when n α(n) / ln n grows without bound.
    """

    def __init__(self, sparsity: float | Callable[[int], float] = 1.0) -> None:
        self.sparsity = as_pytree(sparsity, "sparsity") if callable(sparsity) else _sparsity(sparsity)

    def _at(self, n: int) -> Any:
        return _sparsity(self.sparsity(n)) if callable(self.sparsity) else self.sparsity


def _sparsity(value: Any) -> Any:
    value = _checks.positive(value, "sparsity")
    if _checks.is_concrete(value) and value > 1:
        raise ValueError(f"sparsity must lie in (0, 1], got {value}")
    return value


class Model(Node):
    edges: Bernoulli | None = None

    def sample(self, key: Array, n: int) -> Any:
        """Draw a graph of n nodes. The result is a pure function of `key` and n."""
        n = self._size(n)
        return self._draw(key, n, None, self._sparsity(n))

    def _size(self, n: int) -> int:
        return _checks.integer(n, "n", minimum=2)

    def _sparsity(self, n: int) -> Any:
        return None if self.edges is None else self.edges._at(n)

    def _draw(self, key: Array, size: int, count: Array | None, sparsity: Any) -> Graph:
        """Draw `size` nodes, of which all after the first `count` are padding."""
        raise NotImplementedError


class RandomGraphModel(Model):
    """Graphs whose nodes are drawn from `distribution` (P) and joined by `kernel` (W).

    `kernel(x, y)` is symmetric with values in [0, 1]. `distribution` is a built-in one, a function `(key, n) -> (n,
    dim)`, or an object with such a `sample` method. By default the graph is complete with weights W;
    `edges=Bernoulli()` draws edges instead. `quadratic=True` evaluates every pair even where a linear-time path exists.
    """

    def __init__(
        self,
        kernel: Callable[[Array, Array], Array],
        distribution: Any,
        *,
        self_loops: bool = False,
        edges: Bernoulli | None = None,
        quadratic: bool = False,
    ) -> None:
        if edges is not None and not isinstance(edges, Bernoulli):
            raise TypeError(f"edges must be None or Bernoulli(...), got {edges!r}")
        self.distribution: Any = as_distribution(distribution)
        self.kernel = as_kernel(kernel, lambda: self.distribution.sample(jax.random.key(0), 64))
        self.self_loops, self.edges, self.quadratic = bool(self_loops), edges, bool(quadratic)

    def _side(self) -> float | None:
        box = getattr(self.distribution, "base", self.distribution)
        return None if self.quadratic else box.extent if isinstance(box, Box) else 1.0

    @functools.partial(jax.jit, static_argnames="size")
    def _draw(self, key: Array, size: int, count: Array | None, sparsity: Any) -> Graph:
        distribution = self.distribution
        graph = object.__new__(LatentGraph).replace(
            kernel=self.kernel,
            latents=distribution.sample(key, size),
            self_loops=self.self_loops,
            _side=self._side(),
            _count=count,
        )
        if self.edges is not None:
            tags = jax.random.bits(jax.random.fold_in(key, 2**31 - 1), (size, 2), "uint32")
            return graph.replace(_tags=tags, _sparsity=jnp.asarray(sparsity))
        if isinstance(distribution, Discrete) and len(distribution.points) <= min(_MOST_BLOCKS, size // 2):
            blocks = {"_atoms": distribution.points, "_labels": distribution.sample_labels(key, size)}
            return graph if self.quadratic else graph.replace(**blocks)
        return graph


def block_model(
    connectivity: ArrayLike,
    masses: ArrayLike | None = None,
    *,
    self_loops: bool = False,
    edges: Bernoulli | None = None,
) -> RandomGraphModel:
    """The model in which block a has probability `masses[a]`, and W(a, b) = `connectivity[a, b]`.

    A node's latent point is `[a]`, as a float, so a signal reads `table[x[0].astype(int)]`.
    With `edges=Bernoulli()` this is the stochastic block model, and a single number p
    then gives Erdős–Rényi graphs.
    """
    table = jnp.atleast_2d(_checks.floating(connectivity))
    if table.ndim != 2 or table.shape[0] != table.shape[1]:
        raise ValueError(f"connectivity must have shape (blocks, blocks), got {table.shape}")
    _checks.weights(table, "connectivity")
    blocks = Discrete(jnp.arange(len(table), dtype=table.dtype)[:, None], masses)
    return RandomGraphModel(BlockKernel(table), blocks, self_loops=self_loops, edges=edges)
