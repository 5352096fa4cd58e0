"""Layers made of other layers: a self term, other edges, and joins across depths."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jgnnlimit import _checks
from jgnnlimit._core.neighborhood import Message, Neighborhood, ViewName, check_view
from jgnnlimit._layers.functions import attach
from jgnnlimit._layers.network import Layer, LayerLike, as_layer


class Update(Layer):
    r"""Add a self term and an activation to a layer, as in GraphSAGE.

    $$z_i \leftarrow \text{activation}(\text{own}(z_i) + a_i), \qquad a_i = \text{the result of the layer}$$

    Args:
        layer: What aggregates the neighbours.
        own: Maps the node's features to the layer's width. Without it there is no self term.
        combine: `combine(z_i, a_i)`, to join the two in another way than by a sum.
        activation: Applied last, to each node's vector.

    Raises:
        ValueError: If both `own` and `combine` are given.

    Examples:
        >>> layer = jg.Update(jg.Conv(lambda z: z), own=jnp.negative, activation=jax.nn.relu)
        >>> layer(jg.DenseGraph(np.ones((2, 2))), np.array([[1.0], [3.0]])).tolist()
        [[2.0], [0.0]]
    """

    def __init__(
        self,
        layer: LayerLike,
        *,
        own: Message | None = None,
        combine: Callable[[Array, Array], Array] | None = None,
        activation: Message | None = None,
    ) -> None:
        if own is not None and combine is not None:
            raise ValueError("Update takes own or combine, not both")
        self.layer = as_layer(layer, "layer")
        self.own = None if own is None else attach(own, "own")
        self.combine = None if combine is None else attach(combine, "combine")
        self.activation = None if activation is None else attach(activation, "activation")

    def aggregate(self, neighbors: Neighborhood) -> Array:
        z = self.layer.aggregate(neighbors)
        if self.own is not None:
            kept = _checks.on_rows(self.own, neighbors.own, "own")
            if kept.shape != z.shape:
                raise ValueError(f"own must return the layer's width, {z.shape[1]}, got {kept.shape[1]}")
            z = z + kept
        if self.combine is not None:
            z = jax.vmap(lambda *node: self.combine(*node))(neighbors.own, z)  # type: ignore[misc]
        return z if self.activation is None else _checks.on_rows(self.activation, z, "activation")


class View(Layer):
    """Run `layer` on other edges.

    | `view` | on a graph | in the limit |
    |---|---|---|
    | "everyone" | all nodes, the node itself too, with weight 1 | P itself |
    | "loops", "no_loops" | the same edges, with self loops added or removed | the same; a loop counts in a max |
    | "all_pairs" | the graphon shift A / (α n), for means | ∫ W g dP under both edge models |

    Here A is the matrix of weights, α the sparsity of Bernoulli edges or else 1, and g(y) the message from y. An added
    loop has the weight W(x, x) in a complete graph, and 1 in any other.

    Examples:
        >>> pool = jg.View(jg.MaxConv(lambda z: z), "everyone")
        >>> pool(jg.DenseGraph(np.zeros((2, 2))), np.array([[1.0], [3.0]])).tolist()
        [[3.0], [3.0]]
    """

    def __init__(self, layer: LayerLike, view: ViewName) -> None:
        self.layer, self.view = as_layer(layer, "layer"), check_view(view)

    def aggregate(self, neighbors: Neighborhood) -> Array:
        return self.layer.aggregate(neighbors.view(self.view))


class Join(Layer):
    """z_i ← combine(one vector for each part): concatenations, skip connections and jumping knowledge.

    Args:
        parts: Layers, which all run on this layer's input, and depths. Depth k stands for the node's own features
            after k layers of the network: 0 is its input, and -1 the output of the layer before.
        combine: Takes the parts' vectors at one node. By default they are concatenated.

    Examples:
        >>> residual = jg.Join([jg.Conv(lambda z: z), -1], combine=jnp.add)
        >>> residual(jg.DenseGraph(np.ones((2, 2))), np.array([[1.0], [3.0]])).tolist()
        [[4.0], [4.0]]
    """

    def __init__(self, parts: Sequence[LayerLike | int], *, combine: Callable[..., Array] | None = None) -> None:
        if not isinstance(parts, list | tuple | range) or not parts:
            raise ValueError("parts must be a list of at least one layer or depth")
        self.parts = nnx.List([as_layer(p, "each of parts") if callable(p) else _Earlier(p) for p in parts])
        self.combine = None if combine is None else attach(combine, "combine")

    def aggregate(self, neighbors: Neighborhood) -> Array:
        first, *others = (part.aggregate(neighbors) for part in self.parts)
        if self.combine is None:
            return jnp.concatenate([first, *others], 1)
        return jax.vmap(lambda *node: self.combine(*node))(first, *others)  # type: ignore[misc]


class _Earlier(Layer):
    """The node's own features at an earlier depth, as a part of a `Join`."""

    def __init__(self, depth: object) -> None:
        self.depth = _checks.integer(depth, "a depth among the parts", minimum=-(1 << 20))

    def aggregate(self, neighbors: Neighborhood) -> Array:
        return neighbors.earlier(self.depth)
