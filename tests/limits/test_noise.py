"""Random node features, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import erf, ndtr
from scipy.stats import norm
from support import gaussian_model, graph_of, identity, make_net, numpy_net

import jgnnlimit as jg
from jgnnlimit._limits.points import Points

KEY = jax.random.key(0)
TABLE, MASSES = np.array([[0.8, 0.2], [0.2, 0.5]]), np.array([0.4, 0.6])
BLOCKS = np.array([[0.0], [1.0]])
pytestmark = pytest.mark.usefixtures("quick_compilation")


def added(x, noise):
    return x + noise


def test_noise_is_independent_of_the_latents_and_the_edges():
    plain, noisy = (
        gaussian_model(2, edges=jg.Bernoulli(), noise=n).sample(KEY, 2000)
        for n in (None, jg.Normal(2, mean=[1, 5], scale=2))
    )
    np.testing.assert_array_equal(plain.to_dense().mask, noisy.to_dense().mask)
    np.testing.assert_allclose([noisy.noise.mean(0), noisy.noise.std(0)], [[1, 5], [2, 2]], atol=0.15)
    assert np.abs(np.corrcoef(noisy.latents.T, noisy.noise.T)[:2, 2:]).max() < 0.08
    np.testing.assert_array_equal(noisy.relabel(np.arange(2000)[::-1]).to_dense().noise, noisy.noise[::-1])


@pytest.mark.slow
@pytest.mark.parametrize("edges", [None, jg.Bernoulli()], ids=["weighted", "bernoulli"])
@pytest.mark.parametrize("kinds", [["sage", "gat", "symmetric"], pytest.param(["max", "sage"], marks=pytest.mark.slow)])
def test_noise_on_atoms_equals_numpy_on_the_joint_atoms(kinds, edges):
    values, shares, net = np.array([[-1.0], [0.5], [2.0]]), np.array([0.2, 0.5, 0.3]), make_net(kinds, 1)
    lim = jg.limit(
        net, jg.block_model(TABLE, MASSES, edges=edges, noise=jg.Discrete(values, shares)), added, resolution=-2
    )
    x, noise = np.repeat([[0.0], [1.0]], 3, 0), np.tile(values, (2, 1))
    w, mass = np.kron(TABLE, np.ones((3, 3))), np.tile(np.kron(MASSES, shares), (6, 1))
    expected = numpy_net(kinds, net, *((w, mass) if edges is None else (np.ones_like(w), w * mass)), x + noise)
    np.testing.assert_allclose(lim(x, noise), expected, atol=1e-12)
    np.testing.assert_allclose(lim.readout("mean"), mass[0] @ expected, atol=1e-12)


@pytest.mark.slow
@pytest.mark.usefixtures("float32", "optimised")
@pytest.mark.parametrize(("kind", "share"), [("relu", 0.05), ("attention", 0.1)])
def test_128_dimensions_of_normal_noise(kind, share):
    rng = np.random.default_rng(0)
    A, score = rng.normal(size=(128, 4)) / 128**0.5, rng.normal(size=128) / 128**0.5
    model = jg.block_model(TABLE, MASSES, noise=jg.Normal(128))
    means, weights, x = np.outer([0, 1], np.ones(128)) * 0.3, TABLE * MASSES, np.array([[0.0], [1.0]])
    if kind == "relu":
        layer, centre, spread = jg.NormalizedConv(lambda z: jax.nn.relu(z @ A)), means @ A, np.linalg.norm(A, axis=0)
        messages = centre * ndtr(centre / spread) + spread * np.exp(-((centre / spread) ** 2) / 2) / np.sqrt(2 * np.pi)
    else:  # The score tilts each normal law by its own vector.
        layer = jg.Attention(lambda z: z @ A, lambda own, other, w: w * jnp.exp((own + other) @ score))
        messages, weights = (means + score) @ A, weights * np.exp(means @ score)
    exact = weights @ messages / weights.sum(1, keepdims=True)

    def signal(x, noise):
        return 0.3 * x + noise

    graphs = [model.sample(key, 4096) for key in jax.random.split(KEY, 5)]
    outputs = [(layer(g, 0.3 * g.latents + g.noise), np.asarray(g.latents[:, 0], int)) for g in graphs]
    mae = np.mean([np.abs(z - exact[blocks]).max() for z, blocks in outputs])
    lim, noise = jg.limit(layer, model, signal), rng.normal(size=(2, 128))
    assert np.abs(lim(x, noise) - exact).max() <= min(share * mae, 3 * lim.error(x, noise))


@pytest.mark.slow
def test_a_self_term_keeps_the_noise_and_a_plain_layer_drops_it():
    mixture = jg.Mixture([jg.Normal(1, mean=-1.0, scale=0.5), jg.Box([0], [2])], [0.25, 0.75])
    model, x, noise = gaussian_model(1, noise=mixture), np.array([[0.2], [0.7]]), np.array([[1.0], [-2.0]])
    degree = np.sqrt(np.pi) / 2 * (erf(x) + erf(1 - x))
    plain = jg.limit(jg.Conv(jnp.square), model, lambda x, noise: noise, resolution=-1)
    np.testing.assert_allclose(plain(x), degree * (0.25 * 1.25 + 0.75 * 4 / 3), rtol=1e-3)
    kept = plain.replace(net=jg.Update(jg.Conv(jnp.square), own=identity))
    np.testing.assert_allclose(kept(x, noise), plain(x) + noise, atol=1e-12)
    with pytest.raises(ValueError, match=r"pass noise of shape \(2, 1\)"):
        kept(x)
    study = jg.convergence_study(kept, KEY, sizes=[50], repeats=1, refinements=0)
    graph = graph_of(model, KEY, 50, 0)
    np.testing.assert_allclose(study.mae[0, 0], jg.mae(kept, graph), rtol=1e-9)
    with pytest.raises(ValueError, match="must carry its own"):
        jg.mae(kept, jg.LatentGraph(model.kernel, graph.latents))


@pytest.mark.slow
def test_a_maximum_over_noise_needs_a_bound():
    model = jg.block_model(TABLE, noise=jg.Box([-1], [3]))
    lim = jg.limit(jg.MaxConv(identity), model, added, resolution=-3)
    np.testing.assert_allclose(lim(np.array([[0.0], [1.0]]), np.zeros((2, 1))), [[2.4], [2.0]], atol=1e-9)
    with pytest.warns(UserWarning, match="no limit"):
        assert lim.replace(model=model.replace(noise=jg.Normal(1))).error(BLOCKS) == np.inf


@pytest.mark.slow
def test_the_scale_of_the_noise_is_learnt_through_the_limit():
    def loss(scale, key):
        model = jg.block_model(1.0, noise=jg.Normal(1, scale=scale))
        return (jg.limit(jg.Conv(jnp.square), model, added, resolution=-2)(np.zeros((1, 1)))[0, 0] - 4) ** 2

    assert jg.train(jnp.ones(()), loss, optax.sgd(0.02), KEY, steps=50).net == pytest.approx(2, abs=0.005)


def test_noise_is_independent_of_sobol_nodes():
    model = jg.RandomGraphModel(jg.RadiusKernel(0.3), jg.Uniform(2), noise=jg.Normal(1))
    lim = jg.limit(jg.NormalizedConv(identity), model, lambda x, noise: jnp.append(noise, noise**2), resolution=-1)
    assert np.abs(lim(jax.random.uniform(KEY, (16, 2))) - np.array([0, 1])).max() < 0.03


def test_the_error_covers_a_jump_in_the_noise():
    thresholds = np.linspace(0.3, 3.2, 12)
    model = jg.block_model(1.0, noise=jg.Normal(1))
    lim = jg.limit(jg.Conv(identity), model, lambda x, noise: 1.0 * (noise > thresholds))
    values = lim(BLOCKS[:1])[0]
    spread = np.max([np.abs(other[0] - values) for other in lim.solver.replicated(Points(BLOCKS[:1]))], 0)
    assert (np.abs(values - norm.sf(thresholds)) <= 3 * spread).all()


@pytest.mark.slow
def test_a_mean_readout_averages_the_noise_though_no_layer_takes_a_mean():
    model = jg.block_model(TABLE, edges=jg.Bernoulli(), noise=jg.Uniform(1))
    lim = jg.limit(jg.Update(jg.MaxConv(identity), own=jnp.square), model, lambda x, noise: noise, resolution=-2)
    np.testing.assert_allclose(lim.readout("mean"), 4 / 3, rtol=1e-4)
