"""The network on a graph approaches its limit, for every layer and both edge models."""

import jax
import numpy as np
import pytest
from support import KINDS, gaussian_model, identity, make_net

import jgnnlimit as jg


@pytest.mark.parametrize("edges", [None, jg.Bernoulli()], ids=["weighted", "bernoulli"])
@pytest.mark.parametrize("kind", KINDS)
def test_error_falls_at_least_at_the_mean_rate(kind, edges):
    model, net = gaussian_model(1, edges=edges), make_net([kind], 1)
    lim = jg.limit(net, model, identity, resolution=0 if kind == "median" else -2)
    sizes, keys = (20, 500), jax.random.split(jax.random.key(0), 12)
    small, large = (np.mean([jg.mae(lim, model.sample(key, n)) for key in keys]) for n in sizes)
    # 25 times the nodes give a fifth of the error, up to sqrt(ln n) and noise. A wrong limit would leave a plateau.
    assert 0 < large < 0.4 * small
