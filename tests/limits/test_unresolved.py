"""Where a few points carry the answer, the error is infinite and a warning names the layer and the cause."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import gaussian_model, identity, one

import jgnnlimit as jg

KEY = jax.random.key(0)
ORIGIN = np.zeros((1, 1), "float32")
pytestmark = pytest.mark.usefixtures("float32", "quick_compilation")


def own_noise(x, noise):
    return noise


def noisy_blocks(noise):
    return jg.block_model([[0.5, 0.1], [0.1, 0.5]], noise=noise, edges=jg.Bernoulli())


def unresolved(says, net, model, signal, *at, **options):
    lim = jg.limit(net, model, signal, **options)
    with pytest.warns(UserWarning, match=says):
        lim(*at)
    with pytest.warns(UserWarning, match=says):
        assert lim.error(*at) == np.inf
    return lim


@pytest.mark.parametrize(
    "kernel", [jg.RadiusKernel(0.01), lambda x, y: jnp.maximum(1 - 50 * jnp.abs(x - y).sum(), 0)], ids=["ball", "own"]
)
def test_a_neighborhood_that_holds_no_point_of_the_rule(kernel):
    model, x = jg.RandomGraphModel(kernel, jg.Uniform(3)), np.full((1, 3), 0.4, "float32")
    lim = unresolved(r"layers\[0\].*too few", jg.NormalizedConv(identity), model, identity, x, rule=jg.Sobol(1024))
    assert jax.jit(lambda lim, x: lim.error(x))(lim, x) == np.inf


@pytest.mark.slow
def test_a_study_a_readout_and_the_prediction_pass_it_on():
    model = jg.RandomGraphModel(jg.RadiusKernel(0.01), jg.Uniform(3))
    lim = jg.limit(jg.NormalizedConv(identity), model, identity, rule=jg.Sobol(1024))
    with pytest.warns(UserWarning, match="too few"):
        assert np.isnan(lim.readout("mean")).all()
    with pytest.raises(ValueError, match="in doubt.*too few"):
        jg.theory.predict_mae(lim, KEY, 100, draws=2, rule=jg.Sobol(64))
    with warnings.catch_warnings(action="ignore"):
        study = jg.convergence_study(lim, KEY, sizes=[32, 64], repeats=2, refinements=0)
    assert np.isinf(study.limit_error).all() and any("too few" in note for note in study.notes)


@pytest.mark.slow
def test_a_sharp_softmax_is_found_in_a_higher_layer_and_inherited():
    sharp = jg.Attention(identity, logits=lambda own, other, w: 4000 * other[0])
    net = jg.MPGNN([jg.NormalizedConv(identity), sharp, jg.Conv(identity)])
    unresolved(r"layers\[1\].*too few", net, gaussian_model(1, 0.5), identity, ORIGIN, rule=jg.Sobol(1024))


@pytest.mark.slow
@pytest.mark.parametrize("sharpness", [1.0, 8.0])
def test_a_softmax_over_normal_noise_gives_its_sharpness_or_is_unresolved(sharpness):
    layer = jg.Attention(identity, logits=jax.tree_util.Partial(lambda t, u, v, w: t * v[0], jnp.float32(sharpness)))
    if sharpness > 1:
        unresolved(r"layers\[0\]", layer, noisy_blocks(jg.Normal(1)), own_noise, ORIGIN, ORIGIN, resolution=-1)
    else:
        lim = jg.limit(layer, noisy_blocks(jg.Normal(1)), own_noise, resolution=-1)
        assert abs(lim(ORIGIN, ORIGIN) - sharpness) < 3 * lim.error(ORIGIN, ORIGIN) < 0.05


@pytest.mark.slow
def test_attention_far_out_on_a_normal_is_exact_until_it_reaches_the_last_nodes():
    model = jg.RandomGraphModel(jg.GaussianKernel(), jg.Normal(1, scale=2.0))
    lim, x = jg.limit(jg.Attention(identity, logits=lambda u, v, w: u @ v), model, identity), np.array([[2.5], [3.0]])
    with warnings.catch_warnings(action="ignore"):  # A few typical points lie too far out.
        np.testing.assert_allclose(lim(x), 4 * x, rtol=1e-4)
    assert lim.error(x) < 0.01
    with pytest.warns(UserWarning, match="unresolved"):
        assert lim.error(np.array([[9.0]])) == np.inf


@pytest.mark.slow
@pytest.mark.parametrize("psi", [jax.nn.soft_sign, lambda z: jnp.tanh(z / 30)], ids=["slow", "late"])
def test_a_supremum_that_is_reached_at_infinity_is_not_said_to_be_missing(psi):
    model = noisy_blocks(jg.Normal(1, scale=3.0))
    lim = unresolved("only further out", jg.MaxConv(psi), model, own_noise, ORIGIN, resolution=-3)
    assert "has no limit" not in lim.solver.notes[0]


@pytest.mark.slow
def test_a_maximum_that_levels_off_needs_neither_a_warning_nor_the_nodes_noise():
    lim = jg.limit(jg.MaxConv(jnp.tanh), noisy_blocks(jg.Normal(1)), own_noise, resolution=-3)
    assert abs(lim(ORIGIN) - 1) <= lim.error(ORIGIN) < 1e-5


@pytest.mark.slow
def test_readouts_of_an_unbounded_limit():
    model = jg.RandomGraphModel(one, jg.Normal(1))
    lim = jg.limit(jg.Join([jg.Conv(identity), -1], combine=jnp.add), model, lambda x: jnp.exp(x**2 / 5), resolution=-2)
    np.testing.assert_allclose(lim.readout("mean"), 2 / np.sqrt(0.6), rtol=1e-4)
    with pytest.warns(UserWarning, match="still grows"):
        assert np.isnan(lim.readout("max"))


@pytest.mark.slow
def test_a_kernel_as_narrow_as_the_grid_of_a_maximum():
    x = np.full((1, 2), 0.5, "float32")
    unresolved("too few", jg.MaxConv(identity), gaussian_model(2, 0.01), identity, x, resolution=-4)


@pytest.mark.slow
def test_a_gauss_rule_of_low_order_is_not_extrapolated():
    x, (y, p) = np.random.default_rng(0).random((64, 7)), np.polynomial.legendre.leggauss(40)
    weights = np.exp(-((x[..., None] - (y + 1) / 2) ** 2)) * p / 2
    expected = weights @ np.tanh((y + 1) / 2) / weights.sum(2) * weights.sum(2).prod(1, keepdims=True)
    lim = jg.limit(jg.Conv(jnp.tanh), gaussian_model(7), identity, rule=jg.GaussLegendre(3))
    assert np.abs(lim(x) - expected).max() < 3 * lim.error(x) < 0.01


@pytest.mark.slow
def test_a_limit_that_has_warned_enters_jit():
    lim = unresolved("tail", jg.Conv(identity), gaussian_model(1), lambda x: x**-0.7, ORIGIN, resolution=-2)
    graph = lim.model.sample(KEY, 50)
    with pytest.warns(UserWarning, match="tail"):
        np.testing.assert_allclose(jax.jit(jg.mae)(lim, graph), jg.mae(lim, graph), rtol=1e-4)


def test_an_aggregation_that_hears_few_of_its_sample():
    median = jg.Aggregation(lambda own, others, w, mask: jnp.nanmedian(jnp.where(mask[:, None], others, jnp.nan), 0))
    unresolved("too few", median, jg.block_model(1e-4, edges=jg.Bernoulli()), identity, ORIGIN)
