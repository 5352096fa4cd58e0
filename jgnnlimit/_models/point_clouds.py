"""Point clouds: nodes are drawn from P, and each one hears (gets messages from) those that lie near it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray

from jgnnlimit import _checks
from jgnnlimit._distributions.base import Distribution
from jgnnlimit._distributions.distributions import as_distribution
from jgnnlimit._graphs.graphs import Graph
from jgnnlimit._graphs.kernels import RadiusKernel
from jgnnlimit._graphs.nearest import PointKernel, ShareKernel
from jgnnlimit._graphs.sparse_graph import SparseGraph
from jgnnlimit._models.models import Bernoulli, RandomGraphModel
from jgnnlimit._models.neighbor_search import edges_within, first_edges_within, nearest_edges, pair_chance
from jgnnlimit._reductions.offers import Kernel

_PILOT = 1 << 14  # Points from which the number of edges within a radius is estimated.


class PointCloud(RandomGraphModel):
    """What `point_cloud` returns. Its limit is that of Bernoulli edges under a `kernel` of zeros and ones."""

    def __init__(
        self,
        distribution: Distribution | Callable[[Array, int], Array],
        *,
        radius: float | None,
        share: float | None,
        neighbors: int | None,
        max_neighbors: int | None,
        self_loops: bool,
        noise: Distribution | None,
    ) -> None:
        choices = {"radius": radius, "share": share, "neighbors": neighbors}
        if len(given := [name for name, value in choices.items() if value is not None]) != 1:
            raise ValueError(f"give exactly one of radius=, share= and neighbors=, got {' and '.join(given) or 'none'}")
        if not _checks.is_concrete(choices):
            raise TypeError(f"{given[0]} sets the number of edges, so it must be a Python number, not a traced value")
        self.radius = None if radius is None else float(_checks.positive(radius, "radius"))
        self.share = None if share is None else _checks.probability(share, "share")
        self.neighbors = None if neighbors is None else _checks.integer(neighbors, "neighbors", minimum=1)
        if max_neighbors is not None and radius is None:
            raise ValueError(f"max_neighbors= caps the neighbours within a radius=, and does not go with {given[0]}=")
        if max_neighbors is not None:
            max_neighbors = _checks.integer(max_neighbors, "max_neighbors", minimum=1)
        self.max_neighbors = max_neighbors
        distribution = as_distribution(distribution)
        kernel: Kernel = PointKernel()
        if self.radius is not None:
            kernel, self._chance = RadiusKernel(self.radius), pair_chance(_pilot(distribution), self.radius)
        elif self.share is not None:
            kernel = ShareKernel(self.share)
        super().__init__(kernel, distribution, self_loops=self_loops, edges=Bernoulli(sparse=True), noise=noise)

    @property
    def is_directed(self) -> bool:  # type: ignore[override]
        return self.radius is None

    @property
    def is_pointwise(self) -> bool:  # type: ignore[override]
        return self.neighbors is not None

    def check_has_limit(self) -> None:
        if self.is_pointwise and self.noise is not None:
            raise ValueError(
                "with noise, neighbors= has no limit: a node hears only so many draws of the noise, so its output "
                "stays random however large the cloud. Let their number grow, with share= or radius="
            )
        if self.share is not None and self.distribution.traced(_PILOT).has_atoms():
            raise ValueError(
                "share= has no limit for a distribution with atoms, as ties then decide who is nearest, and no ball "
                "has exactly that mass. Use radius=, or a continuous distribution such as a Surface"
            )

    def smallest_size(self) -> int:
        """Every search for a size starts here, so this is where a capped cloud refuses one."""
        if self.max_neighbors is not None:
            raise ValueError(
                "with max_neighbors=, the error stops falling once the balls are full, and may rise again, so no size "
                "is large enough. See what the cap costs with convergence_study, or leave it out"
            )
        return super().smallest_size()

    def sample(self, key: PRNGKeyArray, n: int | Array, *, pad_to: int | None = None) -> Graph:
        """Draw a cloud of n nodes. The result is a pure function of `key` and n."""
        if pad_to is not None:
            raise ValueError("a point cloud cannot be padded, as the search for neighbours would find the padding")
        graph = super().sample(key, n)
        assert isinstance(graph, SparseGraph)
        # NaN weights on finite points mean that the list was too short. The same cloud is then drawn with more room.
        overflowed = _checks.is_concrete(graph) and np.isnan(graph.weights[0]) and np.isfinite(graph.latents).all()
        if self.radius is None or not overflowed:
            return graph
        doubled = self._chance._replace(mean=2 * self._chance.mean)
        return self.with_fields(_chance=doubled).sample(key, n)

    def draw(self, key: Array, size: int, count: Array | None, sparsity: float | Array | None) -> Graph:
        latents, noise = self.draw_nodes(key, size)
        is_valid = jnp.isfinite(latents).all()
        if self.radius is None:
            senders, receivers = nearest_edges(latents, self.degree(size))
        else:
            radius = self.radius * RadiusKernel.edge(latents.dtype) ** 0.5
            if self.max_neighbors is None:
                senders, receivers, had_room = edges_within(latents, radius, self._chance.slots(size))
                is_valid &= had_room
            else:
                senders, receivers = first_edges_within(latents, radius, min(self.max_neighbors, size - 1))
        if self.self_loops:
            senders, receivers = (jnp.append(ends, jnp.arange(size, dtype="int32")) for ends in (senders, receivers))
        weights = jnp.full(len(senders), jnp.where(is_valid, 1, jnp.nan), latents.dtype)
        return SparseGraph(senders, receivers, weights, latents, self_loops=self.self_loops, noise=noise)

    def degree(self, n: int) -> int:
        """How many other nodes each of n nodes hears, with `share` or `neighbors`."""
        return round(self.share * (n - 1)) if self.share is not None else min(self.neighbors or 0, n - 1)


def _pilot(distribution: Distribution) -> np.ndarray:
    with jax.core.eval_context():
        if not _checks.is_concrete(distribution):
            raise TypeError(
                "with radius= the distribution sets the number of edges, so build the model outside jit, vmap and grad"
            )
        return np.asarray(_sample(distribution.traced(_PILOT)))


@jax.jit
def _sample(distribution: Distribution) -> Array:
    return distribution.sample(jax.random.key(0), _PILOT)


def point_cloud(
    distribution: Distribution | Callable[[Array, int], Array],
    *,
    radius: float | None = None,
    share: float | None = None,
    neighbors: int | None = None,
    max_neighbors: int | None = None,
    self_loops: bool = False,
    noise: Distribution | None = None,
) -> RandomGraphModel:
    """The model in which each node hears the nodes near it, by edges of weight 1. Give exactly one of three choices.

    | choice | node i hears | in the limit, x hears |
    |---|---|---|
    | `radius=r` | all nodes within the distance r | P on the ball of radius r around x |
    | `share=s` | its nearest round(s (n − 1)) | P on the ball around x that has mass s |
    | `neighbors=k` | its nearest k, or all if there are fewer | only itself, k times |

    Graphs are lists of edges, which SciPy finds on the host. So `sample` works under `jit`, takes one cloud after the
    other under `vmap`, and has no derivative in the choice of edges.

    Args:
        distribution: P, such as a `Surface`.
        radius: A Euclidean distance.
        share: A number strictly between 0 and 1.
        neighbors: A number of nodes.
        max_neighbors: With `radius`, a node hears only the first so many of its ball, as in PyTorch Geometric's
            `radius_graph` on a GPU. The limit stays that without the cap, and `required_size` refuses the model.
        self_loops: Whether a node also hears itself, on top of these.
        noise: As in `RandomGraphModel`.

    Raises:
        ValueError: Unless exactly one of `radius`, `share` and `neighbors` is given.

    Examples:
        >>> cloud = jg.point_cloud(jg.Sphere(3), neighbors=20).sample(jax.random.key(0), 1000)
        >>> cloud.latents.shape, cloud.to_edge_index().edge_index.shape
        ((1000, 3), (2, 20000))
    """
    return PointCloud(
        distribution,
        radius=radius,
        share=share,
        neighbors=neighbors,
        max_neighbors=max_neighbors,
        self_loops=self_loops,
        noise=noise,
    )
