"""Edges of weight 1 between all nodes."""

import jax
import jax.numpy as jnp
from jax import Array

from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions.edges import Edges


class EveryoneEdges(Edges):
    """All targets have the same neighbours, so sums and maxima are taken once."""

    def __init__(self, targets: int, masses: Array, active: Array | None = None) -> None:
        self.targets, self.sources = jnp.arange(targets), jnp.arange(len(masses))
        self.masses, self.active = masses, active

    def pair(self, target: PyTree, source: PyTree) -> tuple[Array, Array]:
        return jnp.ones((), self.masses.dtype), jnp.bool(True)

    def sums(self, messages: Array) -> Array:
        return self._for_all((self.masses[:, None] * messages).sum(0))

    def sums_and_squares(self, messages: Array) -> Array:
        return self.sums(messages.at[:, -1].set(jax.lax.stop_gradient(self.masses * messages[:, -1])))

    def mean(self, messages: Array) -> Array:
        return self.sums(messages) / self.masses.sum()

    def winners(self, messages: Array) -> Array:
        return self._for_all(
            jnp.argmax(jnp.where(self.masses[:, None] > 0, jax.lax.stop_gradient(messages), -jnp.inf), 0)
        )

    def max(self, messages: Array) -> Array:
        return self._for_all(jnp.take_along_axis(messages, self.winners(messages)[:1], 0)[0])

    def _for_all(self, row: Array) -> Array:
        return jnp.broadcast_to(row, (len(self.targets), len(row)))
