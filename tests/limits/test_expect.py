"""Means over a typical node, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import FLAT, identity

import jgnnlimit as jg

pytestmark = pytest.mark.usefixtures("quick_compilation")
PRODUCT = jg.RandomGraphModel(lambda x, y: x[0] * y[0], jg.Uniform(1))


def product_limit(a=1.0):
    """The limit is a x / 3."""
    return jg.limit(jg.Conv(lambda z: a * z), PRODUCT, identity, rule=jg.GaussLegendre(16))


def test_entries_have_their_own_values_and_errors():
    scales = np.array([1.0, 1e6])
    found = product_limit().expect(lambda x, z: jnp.outer(scales, jnp.array([z[0] ** 2, abs(x[0] - 0.3)])))
    assert (abs(found.value - np.outer(scales, [1 / 27, 0.29])) <= 3 * found.error).all()
    assert found.error[0, 0] < 1e-12 and found.error[0, 1] < 1e-2


def test_under_jit_vmap_and_grad_in_the_weights_and_in_what_the_function_reads():
    def risk(a, b):
        return product_limit(a).expect(lambda x, z: (z[0] - b * x[0]) ** 2).value

    a, b = np.array([1.0, 6.0]), np.array([2.0, 1.0])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(risk, (0, 1))))(a, b)
    np.testing.assert_allclose(values, (a / 3 - b) ** 2 / 3)
    np.testing.assert_allclose(slopes, [2 * (a / 3 - b) / 9, -2 * (a / 3 - b) / 3])
    with pytest.raises(ValueError, match="moves a jump"):
        jax.jit(jax.grad(lambda b: product_limit().expect(lambda x, z: z[0] > b).value))(0.1)


def test_the_mean_is_over_the_noise_too():
    model = jg.block_model(1.0, noise=jg.Normal(1, scale=2.0))
    lim = jg.limit(jg.Update(jg.Conv(jnp.square), own=identity), model, lambda x, noise: noise)
    found = lim.expect(lambda x, z: z[0] ** 2)  # z = 4 + noise.
    assert abs(found.value - 20) <= 3 * found.error and found.error < 0.01 * 20


def test_on_one_graph_it_is_the_mean_over_the_nodes():
    lim = jg.limit(jg.Conv(identity), jg.SubgraphModel(1 - np.eye(3)), np.array([[0.0], [2.0], [4.0]]))
    labels = jnp.array([3.0, 0.0, 0.0])
    assert lim.expect(lambda x, z: (z[0] - labels[x[0]]) ** 2).value == pytest.approx(5 / 3)


def test_a_mean_that_does_not_exist_has_an_infinite_error():
    with pytest.warns(UserWarning, match="error is infinite"):
        assert jg.limit(jg.Conv(identity), FLAT, identity).expect(lambda x, z: z[0] / x[0]).error == np.inf


def test_an_event_that_was_never_seen_has_an_error():
    def events(x, z):
        return jnp.array([x[0] < 1e-6, x[0] > 1e-6])

    sparse = jg.RandomGraphModel(jg.GaussianKernel(), jg.Uniform(1), edges=jg.Bernoulli(mean_degree=2))
    law = jg.local_limit(jg.Conv(identity), sparse, identity, jax.random.key(0), nodes=256, graphs=16)
    for found in law.expect(events), product_limit().expect(events):
        assert found.value[0] == 0 and (found.error > 1e-6).all()


def test_thresholds_between_the_nodes_of_a_grid():
    lim = jg.limit(jg.Conv(identity), jg.RandomGraphModel(jg.GaussianKernel(), jg.Uniform(3)), identity)
    places = np.append(np.random.default_rng(0).random(100), [0.005, 0.46, 0.53])
    sharp = lim.expect(lambda x, z: x[0] < places)
    assert (abs(sharp.value - places) <= 3 * sharp.error).all() and (sharp.error < 0.005).all()
    steep = lim.expect(lambda x, z: jnp.tanh(500 * (places[-2:] - x[0])))
    assert (abs(steep.value - (2 * places[-2:] - 1)) <= 3 * steep.error).all()


@pytest.mark.usefixtures("float32")
def test_an_event_on_blocks_with_noise_has_the_error_of_a_draw_and_not_of_a_block():
    model = jg.block_model(np.ones((2, 2)), noise=jg.Normal(1))
    lim = jg.limit(jg.Join([0]), model, lambda block, noise: block - 0.5 + noise)
    found = lim.expect(lambda x, z: (z[0] > 0) == x[0].astype(bool))
    assert abs(found.value - stats.norm.cdf(0.5)) <= found.error < 1e-3
