"""The random networks that the experiments share."""

import itertools

import jax.numpy as jnp
from flax import nnx

import jgnnlimit as jg

KINDS = ("conv", "normalized", "attention", "max")


def identity(x):
    return x


def gaussian_model(dim, scale=1.0, **options):
    return jg.RandomGraphModel(jg.GaussianKernel(scale), jg.Uniform(dim), **options)


def user_kernel(x, y):
    return jnp.exp(-jnp.sum((x - y) ** 2))


def network(kinds, widths, seed=0, activation=jnp.tanh):
    """One layer of each of `kinds`, with ψ(z) = activation(z A + b) between `widths`, and GAT scores."""
    rngs, layers = nnx.Rngs(seed), []
    for kind, shape in zip(kinds, itertools.pairwise(widths), strict=True):
        psi = jg.MLP(shape, activation=activation, rngs=rngs)
        if kind == "attention":
            layers.append(jg.Attention(psi, logits=jg.GATScore(shape[0], rngs=rngs)))
        else:
            layers.append({"conv": jg.Conv, "normalized": jg.NormalizedConv, "max": jg.MaxConv}[kind](psi))
    return jg.MPGNN(layers)
