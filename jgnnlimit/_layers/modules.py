"""Trainable message maps and attention scores."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jgnnlimit import _checks


def _normal(rngs: nnx.Rngs, shape: tuple[int, ...], deviation: float) -> nnx.Param:
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be flax.nnx.Rngs(seed), got {type(rngs).__name__}")
    # Drawn in single precision, so that a seed gives the same network with and without float64.
    # All small shapes take the start of a draw of 256 numbers, so that the draw is compiled only once.
    draw = jax.random.normal(rngs.params(), (max(math.prod(shape), 256),), "float32")
    return nnx.Param(_cut(draw, shape, deviation))


@functools.partial(jax.jit, static_argnames="shape")
def _cut(draw: Array, shape: tuple[int, ...], deviation: float) -> Array:
    return (deviation * draw[: math.prod(shape)]).reshape(shape).astype(float)


def _product(z: Array, weight: nnx.Param) -> Array:
    if z.shape[-1:] != weight.shape[:1]:
        raise ValueError(f"the module expects features of width {weight.shape[0]}, got shape {z.shape}")
    return jnp.matmul(z, weight[...].astype(jnp.result_type(z, 1.0)), precision="highest")


class MLP(nnx.Module):
    """z ↦ activation(z A + b), once for each step of `widths` = (in, ..., out).

    `weights[k]` starts from N(0, 2.25 / fan-in) and `biases[k]` from N(0, 0.09), so messages are signed and vary.

    Args:
        widths: The widths of the input, any hidden layers, and the output.
        activation: Applied after every step, the last one too.
        rngs: Draws the initial weights.

    Examples:
        >>> jg.MLP((2, 16, 3), rngs=nnx.Rngs(0))(jnp.ones(2)).shape
        (3,)
    """

    def __init__(self, widths: Sequence[int], *, activation: Callable[[Array], Array] = jnp.tanh, rngs: nnx.Rngs):
        self.widths = tuple(_checks.integer(width, "each of widths", minimum=1) for width in widths)
        if len(self.widths) < 2:
            raise ValueError(f"widths must be (in, ..., out), got {widths}")
        self.activation = activation
        shapes = list(itertools.pairwise(self.widths))
        self.weights = nnx.List([_normal(rngs, shape, 1.5 / shape[0] ** 0.5) for shape in shapes])
        self.biases = nnx.List([_normal(rngs, shape[1:], 0.3) for shape in shapes])

    def __call__(self, z: Array) -> Array:
        for weight, bias in zip(self.weights, self.biases, strict=True):
            z = _product(z, weight)
            z = self.activation(z + bias[...].astype(z.dtype))
        return z


def _leaky_relu(x: Array) -> Array:
    return jnp.maximum(x, 0.2 * x)


class Score(nnx.Module):
    """Logits ln w + score(z_i, z_j), so that c = w · exp(score). A score compares a query of z_i with a key of z_j."""

    own: nnx.Param  # The matrix that maps z_i to the query.
    other: nnx.Param  # The matrix that maps z_j to the key.

    def __call__(self, own: Array, other: Array, weight: Array) -> Array:
        return jnp.where(weight == 0, -jnp.inf, jnp.log(jnp.where(weight == 0, 1, weight)) + self.score(own, other))

    def score(self, own: Array, other: Array) -> Array:
        """The logits without ln w."""
        return self.compare(self.query(own), self.key(other))

    def query(self, z: Array) -> Array:
        return _product(z, self.own)

    def key(self, z: Array) -> Array:
        return _product(z, self.other)

    def compare(self, query: Array, key: Array) -> Array:
        raise NotImplementedError


class GATScore(Score):
    """Attention logits ln w + LeakyReLU(z_i · own + z_j · other), for `Attention(psi, logits=...)`.

    `own` and `other` have shape (width, heads). The negative slope is 0.2.
    """

    def __init__(self, width: int, *, heads: int = 1, rngs: nnx.Rngs) -> None:
        shape = _checks.integer(width, "width", minimum=1), _checks.integer(heads, "heads", minimum=1)
        self.own, self.other = _normal(rngs, shape, width**-0.5), _normal(rngs, shape, width**-0.5)

    def compare(self, query: Array, key: Array) -> Array:
        return _leaky_relu(query + key)


class GATv2Score(Score):
    """Attention logits ln w + mix · LeakyReLU(z_i own + z_j other + bias), for `Attention(psi, logits=...)`.

    `own` and `other` have shape (width, heads · hidden), and `mix` has shape (heads, hidden).
    """

    def __init__(self, width: int, *, hidden: int = 4, heads: int = 1, rngs: nnx.Rngs) -> None:
        for name, value in {"width": width, "hidden": hidden, "heads": heads}.items():
            _checks.integer(value, name, minimum=1)
        shape = width, heads * hidden
        self.own, self.other = _normal(rngs, shape, width**-0.5), _normal(rngs, shape, width**-0.5)
        self.bias, self.mix = _normal(rngs, shape[1:], 0.3), _normal(rngs, (heads, hidden), hidden**-0.5)

    def query(self, z: Array) -> Array:
        query = _product(z, self.own)
        return query + self.bias[...].astype(query.dtype)

    def compare(self, query: Array, key: Array) -> Array:
        mix = self.mix[...].astype(query.dtype)
        heads = zip(mix, query.reshape(mix.shape), key.reshape(mix.shape), strict=True)
        return jnp.stack([jnp.sum(a * _leaky_relu(q + k)) for a, q, k in heads])
