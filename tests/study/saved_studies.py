"""The set-ups of the studies in tests/data, which must not change."""

import jax.numpy as jnp
import numpy as np

import jgnnlimit as jg


def weighted():
    model = jg.RandomGraphModel(jg.GaussianKernel(jnp.array(0.5)), jg.Uniform(2))
    return jg.limit(jg.MPGNN([jg.Conv(jnp.cos), jg.MaxConv(jnp.sin)]), model, lambda x: x, resolution=-2)


def blocks(**options):
    return jg.limit(jg.Conv(jnp.cos), jg.block_model([[0.8, 0.1], [0.1, 0.5]], **options), lambda x: x)


def bernoulli():
    return blocks(edges=jg.Bernoulli())


def subgraph():
    nodes = np.arange(40)
    model = jg.SubgraphModel(np.where(np.subtract.outer(nodes, nodes) % 3, 1.0, 0.0))
    return jg.limit(jg.Conv(jnp.cos), model, nodes[:, None] / 40)
