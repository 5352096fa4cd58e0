"""Polynomials in the graphon shift, against NumPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import FLAT, gaussian_model, identity

import jgnnlimit as jg

pytestmark = pytest.mark.usefixtures("quick_compilation")
KEY = jax.random.key(0)
TAPS = np.random.default_rng(0).normal(size=(3, 2, 4))


def polynomial(shift, z):
    return sum(np.linalg.matrix_power(shift, k) @ z @ tap for k, tap in enumerate(TAPS))


@pytest.mark.parametrize("sparsity", [None, 0.3])
def test_on_a_graph_and_on_blocks(sparsity):
    edges, table, masses = sparsity and jg.Bernoulli(sparsity), np.array([[0.8, 0.1], [0.1, 0.5]]), [0.7, 0.3]
    model, z = jg.block_model(table, masses, edges=edges), np.random.default_rng(1).normal(size=(20, 2))
    graph, padded = model.sample(KEY, 20), model.sample(KEY, 20, pad_to=24)
    expected = polynomial(graph.to_scipy().toarray() / 19 / (sparsity or 1), z)
    np.testing.assert_allclose(jg.GraphFilter(TAPS)(graph, z), expected)
    np.testing.assert_allclose(jg.GraphFilter(TAPS)(padded, np.resize(z, (24, 2)))[:20], expected)
    lim = jg.limit(jg.GraphFilter(TAPS), model, lambda x: jnp.append(x, 1 - x))
    np.testing.assert_allclose(lim(np.array([[0.0], [1.0]])), polynomial(table * masses, np.array([[0, 1], [1, 0]])))


def test_training_at_infinite_size_finds_the_taps_and_saves_them(tmp_path):
    def loss(layer, key):  # Here T maps x to 1 / 2.
        lim = jg.limit(layer, FLAT, identity, rule=jg.GaussLegendre(4))
        return lim.expect(lambda x, z: (z[0] - 2 * x[0] + 1) ** 2).value

    start = jg.GraphFilter(np.zeros((2, 1, 1)))
    jg.save_weights(jg.train(start, loss, optax.sgd(1.5), KEY, steps=200).net, tmp_path / "taps")
    np.testing.assert_allclose(jg.load_weights(start, tmp_path / "taps").taps[...].ravel(), [2, -2], atol=1e-6)


def test_the_bound_adds_up_those_of_the_shifts():
    lim = jg.limit(
        jg.GraphFilter(np.array([5.0, 2.0, -3.0]).reshape(3, 1, 1)), jg.block_model(np.ones((2, 2))), identity
    )
    hoeffding = np.sqrt(np.log(2 * 10_000 * 2 / 0.05) / (2 * 9_999))  # S z errs by this, and S² z by twice as much.
    assert jg.theory.mae_bound(lim, 10_000) == pytest.approx((2 + 3 * 2) * hoeffding)


@pytest.mark.slow
@pytest.mark.parametrize("edges", [None, jg.Bernoulli(0.5)])
def test_the_prediction_meets_drawn_graphs(edges):
    lim = jg.limit(jg.GraphFilter(TAPS[:, :1]), gaussian_model(1, edges=edges), identity, resolution=-2)
    errors = jax.lax.map(lambda key: jg.mae(lim, lim.model.sample(key, 300)), jax.random.split(KEY, 200))
    assert jg.theory.predict_mae(lim, KEY, 300, draws=400).mean() == pytest.approx(float(errors.mean()), rel=0.2)


def test_refusals():
    with pytest.raises(ValueError, match=r"shape \(K, in, out\)"):
        jg.GraphFilter(np.ones(3))
    with pytest.raises(ValueError, match=r"need taps of shape \(K, 1, out\)"):
        jg.limit(jg.GraphFilter(TAPS), FLAT, identity)
    with pytest.raises(ValueError, match="divides by their number"):
        jg.required_fanout(jg.GraphFilter(TAPS), 1 - np.eye(4), np.eye(4, 2), KEY, loader="pyg")
