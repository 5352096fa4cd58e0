"""Random graph models (W, P)."""

import bisect
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from jgnnlimit import _checks
from jgnnlimit._distributions.base import Atomic, Boxed, Distribution
from jgnnlimit._distributions.distributions import Density, Discrete, as_distribution
from jgnnlimit._distributions.surface import Surface
from jgnnlimit._graphs.drawn import BernoulliGraph, BlockGraph, WeightedGraph
from jgnnlimit._graphs.graphs import Graph, LatentGraph
from jgnnlimit._graphs.kernels import BlockKernel, RadialKernel, as_kernel, traced_kernel
from jgnnlimit._models.mean_weight import mean_weight
from jgnnlimit._models.sparse_bernoulli import draw_sparse, known_ceiling, list_is_faster
from jgnnlimit._pytree import PyTreeObject, as_pytree
from jgnnlimit._reductions.offers import Kernel, offers

_MOST_BLOCKS = 512  # Up to this many atoms, a graph is reduced block by block, in linear time.
_MOST_NODES = 1 << 28


class Bernoulli(PyTreeObject):
    """Join each pair with probability `sparsity` · W(x, y). An edge has weight 1, and a missing edge is no neighbour.

    The limit does not depend on the sparsity α, and is reached when n α / ln n grows without bound. If the
    mean degree stays fixed, use `local_limit`. A large graph with few edges is drawn as a list of them.

    Args:
        sparsity: A number in (0, 1], or a function α(n) of the number of nodes.
        sparse: Always draw a list of edges, in time and memory proportional to α n², times the largest entry for a
            block model. Its law is the same, but a key may draw other edges.
        mean_degree: In place of the sparsity, the mean degree c at every size: α(n) = c / (n ∬ W dP dP). The graph is
            then always a list of edges. The integral is exact for blocks, and otherwise sampled. Its standard error
            is about 0.1%, and up to 1% for a very narrow kernel.

    Examples:
        >>> model = jg.block_model(1.0, edges=jg.Bernoulli(mean_degree=30))
        >>> round(model.sample(jax.random.key(0), 10_000).to_scipy().nnz / 10_000)  # The mean degree.
        30
    """

    mean_degree: float | None = None

    def __init__(
        self, sparsity: float | Callable[[int], float] = 1.0, *, sparse: bool = False, mean_degree: float | None = None
    ) -> None:
        self.sparsity = as_pytree(sparsity, "sparsity") if callable(sparsity) else _sparsity(sparsity)
        self.sparse = bool(sparse) or mean_degree is not None
        if self.sparse and not callable(sparsity):
            self.sparsity = _static(self.sparsity)
        if mean_degree is not None:
            if self.sparsity != 1:
                raise ValueError("pass either sparsity or mean_degree, as each decides the other")
            self.mean_degree = _static(_checks.positive(mean_degree, "mean_degree"))

    def at(self, n: Any) -> float | Array:
        """The sparsity at n nodes. With `mean_degree` this is 1, and only the model's `sparsity_at` knows α."""
        if not callable(self.sparsity):
            return self.sparsity
        try:  # As a traced integer, n would overflow in n².
            return _sparsity(self.sparsity(n if _checks.is_concrete(n) else jnp.asarray(n, float)))
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise ValueError("n is traced, so the sparsity function must use jax.numpy, as in jnp.log(n)") from error


def _sparsity(value: Any) -> Any:
    value = _checks.positive(value, "sparsity")
    if not _checks.is_concrete(value):
        return jnp.where((value > 0) & (value <= 1), value, jnp.nan)
    if float(value) > 1:
        raise ValueError(f"sparsity must lie in (0, 1], got {value}")
    return value


def _static(sparsity: Any) -> float:
    if not _checks.is_concrete(sparsity):
        raise TypeError("with sparse=True the sparsity sets a shape, so it must be a Python number, not a traced value")
    return float(sparsity)


class Model(PyTreeObject):
    """A way to draw graphs of any size.

    `sample` is the user's entry. It traces the user's functions, and compiles `draw`, which a subclass defines.
    """

    edges: Bernoulli | None = None
    noise: Distribution | None = None
    # `for_size` sets this bound on an edge's probability if `draw` is to list the edges.
    largest_chance: float | None = None
    is_directed = False  # Whether a node may hear another that does not hear it.
    is_pointwise = False  # Whether a node's neighbours all tend to the node itself.
    size_symbol = "n"  # What a size is called in tables and messages.
    full_size: float = math.inf  # The size at which a draw is the limit itself.

    def sample(self, key: PRNGKeyArray, n: int | Array, *, pad_to: int | None = None) -> Graph:
        """Draw a graph of n nodes. The result is a pure function of the arguments.

        With `pad_to`, the graph has that many nodes, of which `graph.node_mask` marks the first n as real. Its shapes
        then do not depend on n, which may be traced. Networks give 0 at the padding, and poolings and `mae` ignore it.
        Under `jit`, an n below 2 or above `pad_to` makes them NaN. The real nodes are those drawn without padding,
        and so are their edges, except that a list of Bernoulli edges may be another draw from the same law.
        """
        size = self.checked_size(n if pad_to is None else _checks.integer(pad_to, "pad_to", minimum=2))
        if not isinstance(key, jax.Array | np.ndarray):
            raise TypeError(f"call sample(key, n) with a key such as jax.random.key(0), got {key!r}")
        model = self.traced(size).for_size(size)
        if pad_to is None:
            return self.with_own_functions(_draw(model, key, size, None, self.sparsity_at(size)))
        if _checks.is_concrete(n):
            n = _checks.integer(n, f"n, with pad_to={size},", minimum=2, maximum=size)
        elif jnp.ndim(n) or not jnp.issubdtype(jnp.result_type(n), jnp.integer):
            raise TypeError(f"n must be one integer, got {jax.typeof(n)}")
        count = jnp.where((n >= 2) & (n <= size) & self.can_pad(key, size), n, size + 1).astype("int32")
        return self.with_own_functions(_draw(model, key, size, count, self.sparsity_at(n)))

    def can_pad(self, key: Array, size: int) -> bool | Array:
        """Whether the first nodes of a draw of `size` stand for a smaller draw. Outside `jit`, raise if they do not."""
        return True

    def checked_size(self, n: Any) -> int:
        if _checks.integer(n, "n", minimum=2) > _MOST_NODES:
            raise ValueError(f"n must be at most 2^28, got {n}")
        return int(n)

    def check_points(self, x: np.ndarray) -> None:
        """Refuse latent points at which the model is not defined."""

    def node_count(self, n: int) -> int:
        """The number of nodes in a draw of size n."""
        return n

    def sparsity_at(self, n: Any) -> float | Array | None:
        """The sparsity α(n), or None for a graph without Bernoulli edges."""
        return None if self.edges is None else self.edges.at(n)

    def has_sparsity_at(self, n: int) -> bool:
        """Whether the sparsity is valid at n.

        A user's function need be valid only at the sizes that the user asks for, so any other size is tested first.
        """
        try:
            self.sparsity_at(n)
        except (ValueError, LookupError, ArithmeticError):
            return False
        return True

    def smallest_size(self) -> int:
        """Where a search for a size may start: a sparsity such as 300 / n is valid only from some size on."""
        valid_size = next((2**power for power in range(8, 29) if self.has_sparsity_at(2**power)), 2)
        return 2 + bisect.bisect_left(range(2, valid_size), True, key=self.has_sparsity_at)

    def traced(self, size: int) -> Self:
        """The same model with the user's functions traced, as compiled code takes it.

        A user's sampler is traced for draws of `size` nodes.
        """
        return self

    def for_size(self, n: int) -> Self:
        """The model as it draws n nodes. This reads values that compiled code does not know, so call it before that."""
        return self

    def with_own_functions(self, graph: Graph) -> Graph:
        """Put the user's own kernel back into a graph that the traced model drew."""
        return graph

    def node_shapes(self) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct | None]:
        """The shapes of one row of latents and one of noise. By default a node's latent point is its number."""
        return jax.ShapeDtypeStruct((1, 1), jnp.int32), None

    def draw(self, key: Array, size: int, count: Array | None, sparsity: float | Array | None) -> Graph:
        """Draw `size` nodes. All after the first `count` are padding, so that several sizes share compiled code."""
        raise NotImplementedError


@functools.partial(jax.jit, static_argnames="size")
def _draw(model: Model, key: Array, size: int, count: Array | None, sparsity: Array | None) -> Graph:
    return model.draw(key, size, count, sparsity)


class RandomGraphModel(Model):
    r"""The paper's model (W, P): nodes are drawn from P, and joined by W.

    $$X_1, \dots, X_n \sim P, \qquad w_{ij} = W(X_i, X_j)$$

    Args:
        kernel: `W(x, y)` for two points, symmetric and with values in [0, 1].
        distribution: P. A built-in one, a function `(key, n) -> (n, dim)`, or an object with such a `sample` method.
        self_loops: Whether a node is its own neighbour.
        edges: By default the graph is complete with weights W; `Bernoulli()` draws edges instead.
        quadratic: Evaluate every pair, even where a faster path exists.
        noise: Gives each node an independent random vector, which the signal sees and the kernel does not.

    Raises:
        ValueError: If the kernel is not symmetric, leaves [0, 1], or cannot be traced by JAX.

    Examples:
        >>> model = jg.RandomGraphModel(jg.GaussianKernel(scale=0.5), jg.Uniform(3))
        >>> model.sample(jax.random.key(0), 100).latents.shape
        (100, 3)
    """

    def __init__(
        self,
        kernel: Kernel,
        distribution: Distribution | Callable[[Array, int], Array],
        *,
        self_loops: bool = False,
        edges: Bernoulli | None = None,
        quadratic: bool = False,
        noise: Distribution | None = None,
    ) -> None:
        if edges is not None and not isinstance(edges, Bernoulli):
            raise TypeError(f"edges must be None or Bernoulli(...), got {edges!r}")
        if isinstance(kernel, Distribution):
            raise TypeError("the kernel comes first, as in RandomGraphModel(GaussianKernel(), Uniform(2))")
        self.distribution = as_distribution(distribution)
        self.noise = None if noise is None else as_distribution(noise)
        self.kernel = as_kernel(kernel, lambda: self.distribution.sample(jax.random.key(0), 64))
        self.self_loops, self.edges, self.quadratic = bool(self_loops), edges, bool(quadratic)
        if isinstance(kernel, RadialKernel) and isinstance(distribution, Surface):
            distribution.check_resolves(kernel.scale)
        # A model that always lists its edges keeps this bound on W, so that it also knows it as an argument of `jit`.
        self._ceiling = known_ceiling(self.kernel) if edges is not None and edges.sparse else None
        if edges is not None and edges.mean_degree is not None:
            self._mean_weight = mean_weight(self.kernel, self.distribution)

    def sparsity_at(self, n: Any) -> float | Array | None:
        if self.edges is None or self.edges.mean_degree is None or self._ceiling is None:
            return super().sparsity_at(n)
        # Only α W must stay at most 1, not α itself. That holds from `min_n` nodes on, with 1e-6 allowed for rounding.
        degree = self.edges.mean_degree
        min_n = degree * self._ceiling / self._mean_weight
        if not _checks.is_concrete(n):
            return jnp.where(min_n > n * (1 + 1e-6), jnp.nan, degree / (jnp.maximum(n, min_n) * self._mean_weight))
        if min_n > n * (1 + 1e-6):
            raise ValueError(
                f"a mean degree of {degree:g} on {n} nodes needs edge probabilities of up to {min_n / n:.3g}, above 1; "
                f"lower it, or take at least {math.ceil(min_n * (1 - 1e-6))} nodes"
            )
        return degree / (max(n, min_n) * self._mean_weight)

    def can_pad(self, key: Array, size: int) -> bool | Array:
        # A user's sampler may depend on n, as one that sorts or stratifies its points does.
        samplers = [each for each in (self.distribution, self.noise) if each and each.traced(size).layout_dim is None]
        half = size // 2
        is_nested = [jnp.allclose(each.sample(key, size)[:half], each.sample(key, half)) for each in samplers]
        if _checks.is_concrete(is_nested) and not all(is_nested):
            raise ValueError("pad_to needs a sampler whose longer draws start with its shorter ones, for the same key")
        return jnp.stack(is_nested).all() if is_nested else True

    def for_size(self, n: int) -> Self:
        if self.edges is None:
            return self
        with jax.ensure_compile_time_eval():
            sparsity = self.sparsity_at(n)
        if self._ceiling is not None:
            return self.with_fields(largest_chance=_static(sparsity) * self._ceiling)
        chance = (_static(sparsity) if _checks.is_concrete(sparsity) else 1) * known_ceiling(self.kernel)
        return self.with_fields(largest_chance=chance) if list_is_faster(n, chance) else self

    def check_points(self, x: np.ndarray) -> None:
        if isinstance(self.kernel, BlockKernel) and not 0 <= x.min() <= x.max() < len(self.kernel.table):
            raise ValueError(f"x must hold the numbers of blocks, from 0 to {len(self.kernel.table) - 1}")

    def is_bounded(self) -> bool:
        """Whether the latent points and the noise are certain to be bounded."""
        return self.distribution.is_bounded() and (self.noise is None or self.noise.is_bounded())

    def check_has_limit(self) -> None:
        """Refuse a model on whose graphs a node's output stays random."""
        if self.degree_trend() != "growing":
            raise ValueError(
                "the mean degree is bounded, so a node's output stays random, and no graph approaches this limit; use "
                "local_limit(net, model, signal, key), with edges=Bernoulli(mean_degree=c) or a sparsity c / n"
            )

    def degree_trend(self) -> Literal["falling", "constant", "growing"]:
        """What the mean degree does on ever larger graphs. One that cannot be evaluated there counts as growing."""
        if self.edges is not None and self.edges.mean_degree is not None:
            return "constant"
        sizes = _MOST_NODES >> 8, _MOST_NODES  # Between these, even ln ln n grows by a tenth.
        with jax.core.eval_context():
            if self.edges is None or not _checks.is_concrete(self.edges) or not all(map(self.has_sparsity_at, sizes)):
                return "growing"
            before, after = (n * self.edges.at(n) for n in sizes)
            if not _checks.is_concrete(after) or after > 1.01 * before:
                return "growing"
            return "constant" if after > 0.99 * before else "falling"

    @property
    def side(self) -> float | None:
        """The expected extent of the points along an axis, for the fast paths. It is None if those are ruled out."""
        box = self.distribution.base if offers(self.distribution, Density) else self.distribution
        return None if self.quadratic else box.extent if offers(box, Boxed) else 1.0

    def traced(self, size: int) -> Self:
        distribution = self.distribution.traced(size)
        kernel = traced_kernel(self.kernel, distribution.dim, _one_draw(distribution).dtype)
        return self.with_fields(distribution=distribution, kernel=kernel, noise=self.noise and self.noise.traced(size))

    def with_own_functions(self, graph: Graph) -> Graph:
        return graph.with_fields(kernel=self.kernel) if isinstance(graph, LatentGraph) else graph

    def node_shapes(self) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct | None]:
        return _one_draw(self.distribution), None if self.noise is None else _one_draw(self.noise)

    def draw_nodes(self, key: Array, size: int) -> tuple[Array, Array | None]:
        """The latents and the noise of a graph."""
        # The key itself draws the latents. The noise and the edges fold in numbers that a user is unlikely to fold in.
        noise = None if self.noise is None else self.noise.sample(jax.random.fold_in(key, 2**31 - 2), size)
        return self.distribution.sample(key, size), noise

    def draw(self, key: Array, size: int, count: Array | None, sparsity: float | Array | None) -> Graph:
        distribution, (latents, noise) = self.distribution, self.draw_nodes(key, size)
        options: dict[str, Any] = {"self_loops": self.self_loops, "noise": noise, "count": count}
        if (chance := self.largest_chance) is not None:
            return draw_sparse(key, self.kernel, latents, jnp.asarray(sparsity), largest_chance=chance, **options)
        if self.edges is not None:
            tags = jax.random.bits(jax.random.fold_in(key, 2**31 - 1), (size, 2), "uint32")
            return BernoulliGraph(self.kernel, latents, tags, sparsity=jnp.asarray(sparsity), **options)
        most_blocks = 0 if self.quadratic else min(_MOST_BLOCKS, size // 2)
        if offers(distribution, Atomic) and len(distribution.points) <= most_blocks:
            return BlockGraph(self.kernel, distribution.points, distribution.sample_labels(key, size), **options)
        return WeightedGraph(self.kernel, latents, side=self.side, **options)


def _one_draw(distribution: Distribution) -> jax.ShapeDtypeStruct:
    """The shape and the dtype of a draw of one point."""
    row = _first_point.eval_shape(distribution)
    return jax.ShapeDtypeStruct(row.shape, row.dtype)


@jax.jit  # This caches the trace, so that asking for the shape again is free.
def _first_point(distribution: Distribution) -> Array:
    return distribution.sample(jax.random.key(0), 1)


def block_model(
    connectivity: Float[ArrayLike, "blocks blocks"],
    masses: Float[ArrayLike, " blocks"] | None = None,
    *,
    self_loops: bool = False,
    edges: Bernoulli | None = None,
    noise: Distribution | None = None,
) -> RandomGraphModel:
    """The model in which block a has probability `masses[a]`, and W(a, b) = `connectivity[a, b]`.

    A node's latent point is `[a]`, as a float, so a signal reads `table[x[0].astype(int)]`.

    Args:
        connectivity: Symmetric, with entries in [0, 1]. A single number gives one block.
        masses: Equal by default, and scaled to sum to one.
        self_loops: Whether a node is its own neighbour.
        edges: With `Bernoulli()` this is the stochastic block model, and with one block the Erdős–Rényi graph.
        noise: As in `RandomGraphModel`; it makes the contextual block model.

    Raises:
        ValueError: If `connectivity` is not square and symmetric, or leaves [0, 1].

    Examples:
        >>> model = jg.block_model([[0.8, 0.1], [0.1, 0.5]], [0.75, 0.25])
        >>> jg.limit(jg.Conv(jnp.ones_like), model, lambda x: x)(jnp.array([0.0])).tolist()  # 0.75 · 0.8 + 0.25 · 0.1
        [0.625]
    """
    table = jnp.atleast_2d(_checks.floating(connectivity))
    if table.ndim != 2 or table.shape[0] != table.shape[1]:
        raise ValueError(f"connectivity must have shape (blocks, blocks), got {table.shape}")
    _checks.weights(table, "connectivity")
    blocks = Discrete(jnp.arange(len(table), dtype=table.dtype)[:, None], masses)
    return RandomGraphModel(BlockKernel(table), blocks, self_loops=self_loops, edges=edges, noise=noise)
