"""Rare parts and tails: the limit is right, or says why it cannot be."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from support import identity, one

import jgnnlimit as jg

KEY = jax.random.key(0)
pytestmark = pytest.mark.usefixtures("float32", "quick_compilation")


@pytest.mark.slow
def test_a_mixture_never_misses_a_part():
    parts = [jg.Uniform(1), jg.Normal(1, mean=5.0, scale=1e-4), jg.Discrete([[-7.0], [9.0]], [1, 0])]
    model, x = jg.RandomGraphModel(one, jg.Mixture(parts, [0.9, 0.1, 1e-9])), np.zeros((1, 1))
    np.testing.assert_allclose(jg.limit(jg.Conv(identity), model, identity, resolution=-2)(x), 0.95, rtol=1e-5)
    lim = jg.limit(jg.MaxConv(lambda z: jnp.append(z, -z)), model, identity, resolution=-3)
    np.testing.assert_allclose(lim(x), [[5, 7]], atol=2e-3)
    assert np.mean(model.distribution.sample(KEY, 10**5) > 4) == pytest.approx(0.1, abs=0.004)


@pytest.mark.parametrize(
    ("distribution", "signal"),
    [
        (jg.PushForward(jg.Uniform(1), jax.scipy.special.ndtri), identity),
        (jg.Normal(1), identity),
        (jg.Normal(1), lambda x: 1e4 + x),
        (jg.Uniform(1), lambda x: -jnp.log(x)),
        (lambda key, n: jax.random.normal(key, (n, 1)), identity),
        (lambda key, n: jax.random.normal(key, (n, 1)), lambda x: 1000 + x),
    ],
    ids=["push-forward", "normal", "offset", "signal", "sampler", "sampler with an offset"],
)
@pytest.mark.slow
def test_an_infinite_maximum_is_said_to_have_no_limit(distribution, signal):
    lim = jg.limit(jg.MaxConv(identity), jg.RandomGraphModel(one, distribution), signal, resolution=-3)
    with pytest.warns(UserWarning, match="no limit"):
        assert lim.error([0.5]) == np.inf


@pytest.mark.slow
def test_an_unbounded_message_under_a_decaying_kernel_has_a_limit():
    with warnings.catch_warnings(action="error"):
        lim = jg.limit(
            jg.MaxConv(identity), jg.RandomGraphModel(jg.GaussianKernel(), jg.Normal(1)), identity, resolution=-2
        )
        assert lim.error([0.0]) < 1e-3
        np.testing.assert_allclose(lim(np.zeros((1, 1))), np.exp(-0.5) / np.sqrt(2), rtol=1e-4)


@pytest.mark.parametrize(("index", "says"), [(0.8, "no limit"), (1.5, "variance may be infinite")])
def test_a_heavy_tail_is_named(index, says):
    pareto = jg.PushForward(jg.Uniform(1), Partial(lambda a, u: (1 - u) ** (-1 / a), jnp.float32(index)))
    with pytest.warns(UserWarning, match=f"heavy-tailed.*{says}"):
        jg.limit(jg.Conv(identity), jg.RandomGraphModel(one, pareto), identity, resolution=-2)([1.0])


@pytest.mark.parametrize(
    "rare", [jg.Discrete([[0.2], [3.0]], [1, 1e-6]), jg.PushForward(jg.Uniform(1), lambda u: 0.3 + 3 * (u > 0.9995))]
)
def test_a_kernel_above_one_on_rare_points(rare):
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        jg.limit(jg.Conv(identity), jg.RandomGraphModel(jnp.dot, rare, edges=jg.Bernoulli()), identity, resolution=-3)


@pytest.mark.slow
def test_an_atom_too_rare_for_float32_still_sets_a_maximum():
    model = jg.RandomGraphModel(one, jg.Discrete([[0.0], [5.0]], [1, 1e-60]))
    for layer in jg.MaxConv(identity), jg.Aggregation(lambda own, others, w: others.max(0)):
        assert jg.limit(layer, model, identity)(np.zeros((1, 1))) == 5
