"""The model, networks and task that the command works with."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import jgnnlimit as jg

AggregationName = Literal["conv", "normalized", "attention", "max"]
# Each aggregation, with the title of its panel.
AGGREGATIONS = {"conv": "convolution", "normalized": "normalised convolution", "attention": "attention", "max": "max"}
# The range of each flag. The square of the scale must fit in single precision.
_RANGES = {"dim": (1, 64), "dims": (1, 64), "depth": (1, 32), "width": (1, 256), "scale": (1e-15, 1e15)}
_RANGES |= {"seed": (0, 2**31 - 1), "size": (2, 1 << 20), "steps": (1, 10**7)}


def check(**flags: Any) -> None:
    """Refuse flags that are out of range. A flag may hold a tuple of values."""
    for name, given in flags.items():
        (smallest, largest), values = _RANGES[name], given if isinstance(given, tuple) else (given,)
        if not values or not all(smallest <= value <= largest for value in values):
            got = " ".join(map(str, values)) or "nothing"
            raise ValueError(f"--{name} must be from {smallest:.10g} to {largest:.10g}, got {got}")


def signal(x: Array) -> Array:
    """Two channels in any dimension, so that one network serves every d and only d changes between curves."""
    return jnp.stack([x.mean(), x[0]])


def model(dim: int, scale: float) -> jg.RandomGraphModel:
    return jg.RandomGraphModel(jg.GaussianKernel(scale), jg.Uniform(dim))


def network(aggregation: str, depth: int, width: int, seed: int, *, readout: bool = False) -> jg.MPGNN:
    """Layers with ψ(z) = tanh(z A + b). For one seed, all aggregations share their ψ. `readout` adds an affine head."""
    # The scores draw from a stream of their own, so that they leave ψ as it is. Any large number would serve for 2**30.
    psi_rngs, score_rngs = nnx.Rngs(seed), nnx.Rngs(jax.random.fold_in(jax.random.key(seed), 2**30))
    widths, layers = [2, *[width] * depth], list[jg.Layer]()
    for fan_in, fan_out in zip(widths, widths[1:], strict=False):
        psi = jg.MLP((fan_in, fan_out), rngs=psi_rngs)
        if aggregation == "attention":
            layers.append(jg.Attention(psi, logits=jg.GATScore(fan_in, rngs=score_rngs)))
        else:
            layers.append({"conv": jg.Conv, "normalized": jg.NormalizedConv, "max": jg.MaxConv}[aggregation](psi))
    if readout:  # A max of weighted messages cannot go far below 0 by itself, as distant nodes offer nearly 0.
        layers[-1] = jg.Update(layers[-1], activation=jg.MLP((width, 1), activation=jnp.positive, rngs=psi_rngs))
    return jg.MPGNN(layers)


def target(x: Array) -> Array:
    """What `jgnnlimit train` regresses: a wave along the cube's diagonal."""
    return jnp.cos(jnp.pi * x.mean(-1, keepdims=True))


def set_precision(float64: bool) -> bool:
    """Turn on float64 if the flag or JAX's own setting asks for it, and return whether it is on."""
    float64 = float64 or jax.config.values["jax_enable_x64"]
    jax.config.update("jax_enable_x64", float64)
    return float64
