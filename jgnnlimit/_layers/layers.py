"""The layers. Each is written once, against a `Neighborhood`, and serves both graphs and limits."""

import inspect
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from jgnnlimit import _checks
from jgnnlimit._core.neighborhood import Message, Neighborhood
from jgnnlimit._core.traced import ZERO_GUARD
from jgnnlimit._layers.functions import attach
from jgnnlimit._layers.modules import MLP, Score
from jgnnlimit._layers.network import Layer
from jgnnlimit._numerics import divide
from jgnnlimit._reductions.edges import PairFunction
from jgnnlimit._reductions.offers import offers


class MessageLayer(Layer):
    """A layer in which each neighbour sends the message ψ(z_j)."""

    def __init__(self, psi: Message) -> None:
        self.psi = attach(psi, "psi")

    def _widths(self) -> tuple[int, ...] | None:
        return self.psi.widths if offers(self.psi, MLP) else None


class Conv(MessageLayer):
    r"""Convolution: the mean of the weighted messages.

    $$z_i \leftarrow \frac{1}{|N(i)|} \sum_{j \in N(i)} w_{ij} \, \psi(z_j)$$

    On weighted graphs its limit is $\int W(x, y) \, \psi(f(y)) \, dP(y)$. A node without neighbours gets 0.

    Args:
        psi: Maps one feature vector to one message: a function, or a flax module whose weights are then trained.

    Examples:
        >>> graph = jg.DenseGraph(np.array([[0, 1, 0.5], [1, 0, 1], [0.5, 1, 0]]))
        >>> z = np.array([[0.0], [3.0], [12.0]])
        >>> float(jg.Conv(lambda z: z)(graph, z)[0, 0])  # (1 · 3 + 0.5 · 12) / 2
        4.5
    """

    def aggregate(self, neighbors: Neighborhood) -> Array:
        return neighbors.mean(self.psi)


class SumConv(MessageLayer):
    r"""The sum of the weighted messages, as in GIN.

    $$z_i \leftarrow \sum_{j \in N(i)} w_{ij} \, \psi(z_j)$$

    A sum grows with the degree. `limit` takes it only where that growth cancels; at bounded degree, use `local_limit`.

    Args:
        psi: Maps one feature vector to one message: a function, or a flax module whose weights are then trained.

    Examples:
        >>> graph = jg.DenseGraph(np.array([[0, 1, 0.5], [1, 0, 1], [0.5, 1, 0]]))
        >>> z = np.array([[0.0], [3.0], [12.0]])
        >>> float(jg.SumConv(lambda z: z)(graph, z)[0, 0])  # 1 · 3 + 0.5 · 12
        9.0
    """

    def aggregate(self, neighbors: Neighborhood) -> Array:
        return neighbors.sum(self.psi)


class NormalizedConv(MessageLayer):
    r"""Degree-normalised convolution: the weighted average of the messages.

    $$z_i \leftarrow \frac{\sum_j w_{ij} \, \psi(z_j)}{\sum_j w_{ij}}$$

    A node of degree 0 gets 0.

    Args:
        psi: Maps one feature vector to one message: a function, or a flax module whose weights are then trained.

    Examples:
        >>> graph = jg.DenseGraph(np.array([[0, 1, 0.5], [1, 0, 1], [0.5, 1, 0]]))
        >>> z = np.array([[0.0], [3.0], [12.0]])
        >>> float(jg.NormalizedConv(lambda z: z)(graph, z)[0, 0])  # (1 · 3 + 0.5 · 12) / 1.5
        6.0
    """

    def aggregate(self, neighbors: Neighborhood) -> Array:
        return neighbors.average(self.psi)


class SymmetricConv(MessageLayer):
    r"""The normalisation of a GCN.

    $$z_i \leftarrow \sum_j \frac{w_{ij} \, \psi(z_j)}{\sqrt{d_i d_j}}, \qquad d_i = \sum_j w_{ij}$$

    It adds no self loops; `View(layer, "loops")` does.

    Args:
        psi: Maps one feature vector to one message: a function, or a flax module whose weights are then trained.

    Examples:
        >>> graph = jg.DenseGraph(np.array([[0, 1, 0.5], [1, 0, 1], [0.5, 1, 0]]))
        >>> z = np.array([[0.0], [3.0], [12.0]])
        >>> round(float(jg.SymmetricConv(lambda z: z)(graph, z)[0, 0]), 3)  # 3 / √3 + 6 / 1.5
        5.732
    """

    def aggregate(self, neighbors: Neighborhood) -> Array:
        return neighbors.symmetric_average(self.psi)


class MaxConv(MessageLayer):
    r"""Max convolution: the largest weighted message, channel by channel.

    $$z_i \leftarrow \max_{j \in N(i)} w_{ij} \, \psi(z_j)$$

    Its limit is the essential supremum of $W(x, y) \, \psi(f(y))$. The gradient goes to the first winner.

    Args:
        psi: Maps one feature vector to one message: a function, or a flax module whose weights are then trained.

    Examples:
        >>> graph = jg.DenseGraph(np.array([[0, 1, 0.5], [1, 0, 1], [0.5, 1, 0]]))
        >>> z = np.array([[0.0], [3.0], [12.0]])
        >>> float(jg.MaxConv(lambda z: z)(graph, z)[0, 0])  # max(1 · 3, 0.5 · 12)
        6.0
    """

    def aggregate(self, neighbors: Neighborhood) -> Array:
        return neighbors.max(self.psi)


class Attention(MessageLayer):
    r"""Attention: an average of the messages, with learnt coefficients.

    $$z_i \leftarrow \frac{\sum_j c_{ij} \, \psi(z_j)}{\sum_j c_{ij}}, \qquad c_{ij} = c(z_i, z_j, w_{ij})$$

    If `c` or `logits` returns H values, the layer has H heads, and head k weighs the k-th of H equal parts of the
    message.

    Args:
        psi: Maps one feature vector to one message: a function, or a flax module whose weights are then trained.
        c: The positive coefficient `c(z_i, z_j, w_ij)`.
        logits: Its logarithm instead, which cannot overflow, such as a `GATScore`.

    Raises:
        ValueError: Unless exactly one of `c` and `logits` is given.

    Examples:
        >>> graph = jg.DenseGraph(np.array([[0, 1, 0.5], [1, 0, 1], [0.5, 1, 0]]))
        >>> z = np.array([[0.0], [3.0], [12.0]])
        >>> float(jg.Attention(lambda z: z, lambda own, other, w: w * other[0])(graph, z)[0, 0])  # (9 + 72) / 9
        9.0
    """

    def __init__(self, psi: Message, c: PairFunction | None = None, *, logits: PairFunction | None = None) -> None:
        if (c is None) == (logits is None):
            raise ValueError("Attention needs exactly one of c and logits")
        super().__init__(psi)
        self.c = None if c is None else attach(c, "c")
        self.logits = None if logits is None else attach(logits, "logits")

    def aggregate(self, neighbors: Neighborhood) -> Array:
        if not offers(score := self.logits, Score):
            return neighbors.attend(self.psi, c=self.c, logits=self.logits)
        # A score's logits are ln w + compare(query, key). With c = w the weights are the same, and need no logarithm.
        return neighbors.attend(
            self.psi, c=lambda q, k, w: w, logits=lambda q, k, w: score.compare(q, k), query=score.query, key=score.key
        )


class PowerMean(MessageLayer):
    """z_i ← (Σ_j w_ij |ψ(z_j)|^power / Σ_j w_ij)^(1 / power), for power > 0."""

    def __init__(self, psi: Message, *, power: float) -> None:
        super().__init__(psi)
        self.power = float(_checks.positive(power, "power"))

    def aggregate(self, neighbors: Neighborhood) -> Array:
        def absolute(z: Array) -> Array:
            return jnp.abs(self.psi(z))

        def term(scale: Array, z: Array, w: Array) -> Array:
            # The weight goes under the power too: a tiny one must tame a huge ratio before it overflows.
            ratio = jnp.abs(divide(self.psi(z), scale))  # Beside its power, the absolute value shows no false kink.
            with jax.named_scope(ZERO_GUARD):
                if self.power <= 1:
                    return w * _power(ratio, self.power)
                # A weight of 0 stays outside the power, where it keeps its slope. The cap keeps its term from 0 · inf.
                inside, outside = jnp.where(w > 0, w, 1), jnp.where(w > 0, 1, w)
                cap = jnp.where(w > 0, jnp.inf, float(jnp.finfo(ratio.dtype).max) ** (0.5 / self.power))
                base = ratio * inside ** (1 / self.power)
                return outside * _power(jnp.where(base > cap, cap, base), self.power)

        # Dividing by a scale near the result keeps the powers in range. The scale is the larger of two estimates. The
        # plain mean is far too low where a message is large and its weight small. The power mean taken relative to the
        # largest message of all nodes is right there, but may underflow elsewhere.
        largest = neighbors.largest_sent(absolute)
        means = neighbors.average(lambda z: jnp.append(absolute(z), _power(divide(absolute(z), largest), self.power)))
        plain, relative = jnp.split(jax.lax.stop_gradient(means), 2, 1)
        scale = jnp.maximum(plain, largest * _power(relative, 1 / self.power))
        mean_of_powers = divide(neighbors.pair_mean(term, own=scale), _mean_weight(neighbors))
        return scale * _power(mean_of_powers, 1 / self.power)


def _mean_weight(neighbors: Neighborhood) -> Array:
    """The mean weight of a node's edges, which turns a mean over neighbours into a weighted average."""
    return neighbors.mean(lambda z: jnp.ones_like(z[:1]))


def _power(base: Array, exponent: float) -> Array:
    """base ** exponent, whose first two derivatives at 0 are finite, and exact for an exponent of 2 or more."""
    is_flat = base <= 0 if exponent < 2 else base < 0
    return jnp.where(is_flat, 0, jnp.where(is_flat, 1, base) ** exponent)


class CentralMoment(MessageLayer):
    """z_i ← Σ_j w_ij (ψ(z_j) - μ_i)^order / Σ_j w_ij, where μ_i is the weighted mean. Order 2 is the variance."""

    def __init__(self, psi: Message, *, order: int = 2) -> None:
        super().__init__(psi)
        self.order = _checks.integer(order, "order", minimum=2)

    def aggregate(self, neighbors: Neighborhood) -> Array:
        # Two passes: expanding the power would cancel when the spread is small.
        centre = neighbors.average(self.psi)
        moment = neighbors.pair_mean(lambda mean, z, w: w * (self.psi(z) - mean) ** self.order, own=centre)
        return divide(moment, _mean_weight(neighbors))


class PairConv(Layer):
    """z_i ← mean_j or max_j of w_ij ψ(z_i, z_j): a message that sees both ends of its edge, as in EdgeConv.

    Args:
        psi: Maps the node's and the neighbour's feature vectors to one message.
        reduce: "mean" or "max".

    Examples:
        >>> layer = jg.PairConv(lambda own, other: other - own)
        >>> layer(jg.DenseGraph(np.ones((2, 2))), np.array([[0.0], [3.0]])).tolist()
        [[3.0], [-3.0]]
    """

    def __init__(self, psi: Callable[[Array, Array], Array], *, reduce: Literal["mean", "max"] = "mean") -> None:
        if reduce not in ("mean", "max"):
            raise ValueError(f'reduce must be "mean" or "max", got {reduce!r}; for a sum, use neighbors.pair_sum')
        self.psi, self.reduce = attach(psi, "psi"), reduce

    def aggregate(self, neighbors: Neighborhood) -> Array:
        reduce = neighbors.pair_mean if self.reduce == "mean" else neighbors.pair_max
        return reduce(lambda own, other, w: w * self.psi(own, other))


class Aggregation(Layer):
    """Any permutation-invariant z_i ← F(z_i, neighbours' features, weights), the paper's equation 4.

    The last two arguments have shapes (m, width) and (m,). On graphs with missing edges F must also take `mask`, of
    shape (m,), which is True at the real neighbours. The limit is a Monte Carlo estimate; see `counterpart`.
    """

    def __init__(self, F: Callable[..., Array]) -> None:
        self.F = attach(F, "F")
        self.masked = "mask" in inspect.signature(F).parameters

    def aggregate(self, neighbors: Neighborhood) -> Array:
        return neighbors.apply(self.F, masked=self.masked)
