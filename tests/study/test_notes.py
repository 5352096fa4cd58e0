"""A study is right on hard set-ups, or says what stands in the way."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy.special import erf
from support import gaussian_model, graph_of, identity

import jgnnlimit as jg

KEY = jax.random.key(0)
pytestmark = pytest.mark.usefixtures("float32", "quick_compilation")


def step(threshold, y):
    return 1.0 * (y[:1] > threshold)


def mass(x, low=0):
    return erf(1 - x) - erf(low - x)


@pytest.mark.slow
def test_a_study_resolves_a_jump():
    model, layer = gaussian_model(2), jg.NormalizedConv(identity)
    study = jg.convergence_study(jg.limit(layer, model, Partial(step, 0.4)), KEY, sizes=[1024], repeats=5)
    graphs = [graph_of(model, KEY, 1024, repeat) for repeat in range(5)]
    firsts = [np.asarray(graph.latents[:, :1], float) for graph in graphs]
    true = [
        np.abs(layer(g, 1.0 * (x > 0.4)) - mass(x, 0.4) / mass(x)).max() for g, x in zip(graphs, firsts, strict=True)
    ]
    assert study.resolved.all()
    np.testing.assert_allclose(study.mae[0], true, rtol=0.05)


@pytest.mark.slow
def test_a_sampler_that_depends_on_n_is_not_padded():
    def halves(key, n):
        return 0.2 * jax.random.uniform(key, (n, 1)) + 0.8 * (jnp.arange(n)[:, None] >= n // 2)

    lim = jg.limit(jg.Conv(identity), jg.RandomGraphModel(jg.GaussianKernel(), halves), identity, resolution=-2)
    with warnings.catch_warnings(action="ignore"):
        study = jg.convergence_study(lim, KEY, sizes=[64], repeats=1, refinements=0)
    np.testing.assert_allclose(study.mae[0, 0], jg.mae(lim, graph_of(lim.model, KEY, 64, 0)), rtol=1e-4)


@pytest.mark.slow
def test_a_study_says_when_the_degree_stays_bounded_over_its_sizes():
    model = jg.block_model([[0.9, 0.3], [0.3, 0.9]], edges=jg.Bernoulli(lambda n: max(3 / n, 1e-3)))
    with pytest.warns(UserWarning):
        study = jg.convergence_study(jg.limit(jg.Conv(identity), model, identity), KEY, sizes=[128, 512], repeats=5)
    for words in "does not fall", "does not outgrow ln n", "isolated at n = 128, 512":
        assert words in " ".join(study.notes)
    np.testing.assert_allclose(study.mean_degrees, 1.8, rtol=0.1)
    np.testing.assert_allclose(study.isolated, np.exp(-1.8), rtol=0.2)


@pytest.mark.slow
def test_one_huge_output_does_not_make_the_others_exact():
    def layer(neighbors):
        return jnp.where(neighbors.own == 0, 1e8, 100 * neighbors.mean(identity))

    lim = jg.limit(jg.MPGNN([layer]), jg.block_model(np.ones((2, 2)), [0.1, 0.9]), identity)
    with warnings.catch_warnings(action="ignore"):
        study = jg.convergence_study(lim, KEY, sizes=[64], repeats=5)
    assert 1 < study.mae.mean() < 10 and not study.at_floor.any()
