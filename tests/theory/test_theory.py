"""The paper's statements, its assumptions as measured, and the prediction of the MAE."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import (
    FLAT,
    assert_gradient_matches_differences,
    gaussian_model,
    identity,
    make_net,
)

import jgnnlimit as jg
from jgnnlimit import theory

KEY = jax.random.key(0)


def test_rates():
    rate = theory.bounded_difference_rate(100, depth=3, width=4, bounded_difference=0.02, bias=0.001, rho=0.1)
    assert rate == pytest.approx(0.06 * np.sqrt(100 * np.log(32000)) + 0.003)
    assert theory.max_rate(101, depth=3, width=4, dim=2, rho=0.1) == pytest.approx(0.3 * np.sqrt(np.log(16160)))


def test_lemma_holds_in_its_range_and_is_refused_outside():
    radius = theory.sample_max_bound(200, theory.volume_retention(jg.Uniform(1)), lipschitz=1)
    assert 0.045 < (1 - radius) ** 200 <= 0.05  # The exact chance that the largest of 200 falls short by more.
    with pytest.raises(ValueError, match="n ≥ 6"):
        theory.sample_max_bound(3, theory.VolumeRetention(0.1, 2.5, 1), lipschitz=1)


@pytest.mark.parametrize(
    "distribution", [jg.Uniform(2), jg.Box([0, -1], [0.5, 2]), jg.Sphere(2), jg.Sphere(3)], ids=repr
)
def test_volume_retention_is_below_what_samples_show(distribution):
    proved = theory.volume_retention(distribution)
    seen = theory.estimate_volume_retention(distribution, KEY, r0=proved.r0 / 2, samples=20000)
    assert seen.kappa / 4 < proved.kappa < 1.1 * seen.kappa
    assert proved.proved and not seen.proved


def test_multiset_distance_equals_brute_force():
    for first, second in np.random.default_rng(0).normal(size=(20, 2, 5, 2)):
        best = min(np.abs(first - second[list(order)]).max() for order in itertools.permutations(range(5)))
        assert theory.multiset_distance(first, second) == best


@pytest.mark.slow
def test_assumptions_of_a_mean_a_ratio_and_a_maximum():
    def measure(layer, model, **options):
        return theory.measure_assumptions(layer, model, identity, KEY, sizes=(9, 33), **options)

    mean, largest = measure(jg.Conv(identity), FLAT), measure(jg.MaxConv(identity), FLAT)
    np.testing.assert_allclose(mean.bounded_differences, [1 / 8, 1 / 32])
    np.testing.assert_allclose([mean.bias, mean.own_lipschitz, mean.multiset_lipschitz - 1], 0, atol=1e-12)
    np.testing.assert_allclose(largest.bounded_differences, 1)
    np.testing.assert_allclose(largest.bias, [1 / 9, 1 / 33], rtol=0.1)
    assert mean.corollary_applies and not largest.corollary_applies
    ratio = measure(jg.NormalizedConv(identity), gaussian_model(1), draws=1 << 14)
    np.testing.assert_allclose(ratio.bias * [8, 32], 0.06629, rtol=0.15)  # -E[W² (g - μ)] / (E W)² at x = 0.
    assert ratio.corollary_applies


@pytest.mark.slow
@pytest.mark.parametrize("readout", [None, "mean"])
def test_prediction_of_a_plain_mean_is_half_normal(readout):
    draws = theory.predict_mae(jg.limit(jg.Conv(identity), FLAT, identity), KEY, 10**9, draws=2000, readout=readout)
    assert stats.kstest(draws, stats.halfnorm(scale=(12e9) ** -0.5).cdf).statistic < 0.045  # Exceeded 1 time in 1000.


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
def test_prediction_matches_graphs():
    lim = jg.limit(make_net(["conv", "gat", "normalized"], 2, 4), gaussian_model(2), identity, resolution=-2)
    measured = jg.convergence_study(lim, KEY, sizes=[256], repeats=500).mae[0]
    predicted = theory.predict_mae(lim, KEY, 256, draws=1000)
    assert measured.mean() / predicted.mean() == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_prediction_is_differentiable():
    def mean(net):
        return theory.predict_mae(jg.limit(net, gaussian_model(1), identity), KEY, 100, draws=8).mean()

    assert_gradient_matches_differences(mean, {"net": make_net(["normalized"] * 2, 1)})


@pytest.mark.slow
def test_required_size_from_the_prediction():
    n = theory.required_size(jg.limit(jg.Conv(identity), FLAT, identity), 1e-4, draws=4000, largest=1024)
    assert n == pytest.approx(1.96**2 / 12 / 1e-8, rel=0.1) and (n.basis, n.checked) == ("predicted", 1024)


def test_prediction_refuses_a_maximum():
    with pytest.raises(ValueError, match="only on the support.*simulation"):
        theory.predict_mae(jg.limit(jg.MaxConv(jnp.sin), FLAT, identity, resolution=-5), KEY, 100)


@pytest.mark.slow
def test_prediction_resolves_a_narrow_density():
    narrow = jg.Density(jg.Uniform(2), lambda x: jnp.exp(-jnp.sum((x - 0.5) ** 2) / (2 * 0.025**2)), bound=1)
    lim = jg.limit(jg.NormalizedConv(lambda z: z[:1]), jg.RandomGraphModel(jg.GaussianKernel(), narrow), identity)
    assert theory.predict_mae(lim, KEY, 100).mean() == pytest.approx(0.0025 * np.sqrt(2 / np.pi), rel=0.1)


@pytest.mark.slow
def test_prediction_where_the_central_limit_theorem_fails():
    # The mean of n signs is a centred binomial number, and ReLU makes half of its values 0.
    net, model = jg.MPGNN([jg.Conv(identity), jg.Conv(jax.nn.relu)]), jg.block_model(np.ones((2, 2)))
    errors = theory.predict_mae(jg.limit(net, model, lambda x: 2 * x - 1), KEY, 10**4, draws=4000)
    assert np.quantile(errors, 0.95) == pytest.approx(stats.norm.ppf(0.95) / 100, rel=0.08)
    # A graph that expects one rare node has exactly one, and so no error, with probability 1 / e.
    rare = jg.limit(jg.Conv(identity), jg.block_model(np.ones((2, 2)), [0.999, 0.001]), identity)
    assert np.mean(theory.predict_mae(rare, KEY, 1000, draws=4000) < 5e-4) == pytest.approx(1 / np.e, abs=0.03)


def test_a_predicted_size_leaves_no_node_without_neighbours():
    rare = jg.limit(jg.Conv(identity), jg.block_model(np.eye(2), [0.99, 0.01]), identity)
    assert 900 < theory.required_size(rare, 0.5, method="prediction") < 1100  # 0.01 n = ln(n / 0.05)


@pytest.mark.slow
def test_rounding_is_not_taken_for_a_bounded_difference():
    found = theory.measure_assumptions(
        jg.NormalizedConv(jnp.tanh), gaussian_model(1), jnp.ones_like, KEY, sizes=[9, 33], draws=64
    )
    assert found.corollary_applies and not found.bounded_differences.any()
