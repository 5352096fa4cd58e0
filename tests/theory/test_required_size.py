"""The prediction under Bernoulli edges and noise, and the size that a simulation finds, against closed forms."""

import copy
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats
from scipy.spatial.distance import cdist
from support import FLAT, identity

import jgnnlimit as jg
from jgnnlimit import theory
from jgnnlimit._limits.points import Points
from jgnnlimit._sizing import predicted, trials
from jgnnlimit._study import cells
from jgnnlimit._theory.predict.edge_noise import _mean_over_copies

KEY = jax.random.key(0)
SIGNS = jg.Discrete(np.array([[-1], [1]], "float32"))
pytestmark = pytest.mark.usefixtures("float32")


def erdos_renyi(layers, sparsity=0.01):
    model = jg.block_model(1.0, edges=jg.Bernoulli(sparsity), noise=SIGNS)
    return jg.limit(jg.MPGNN(layers), model, lambda x, noise: noise, resolution=-4)


def quantile_of_a_mean(n, p, level):
    """Each node's mean of signs is the sample's, plus its own error of variance (1 - p) / (p n)."""
    shared = stats.norm.ppf((np.arange(999) + 0.5) / 999) / np.sqrt(n)
    node = stats.norm(shared, np.sqrt((1 - p) / (p * n)))
    return optimize.brentq(lambda t: np.mean((node.cdf(t) - node.cdf(-t)) ** n) - level, 0, 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_edge_noise_of_a_mean_whose_channels_are_copies():
    lim = erdos_renyi([jg.Conv(lambda z: jnp.concatenate([z, -z, z, z]))])
    for n in 10**4, 10**9:
        expected = [quantile_of_a_mean(n, 0.01, level) for level in (0.5, 0.95)]
        np.testing.assert_allclose(np.quantile(theory.predict_mae(lim, KEY, n), [0.5, 0.95]), expected, rtol=0.04)
    n = theory.required_size(lim, quantile_of_a_mean(10**6, 0.01, 0.95), largest=4096, seconds=600)
    assert n == pytest.approx(10**6, rel=0.1) and (n.basis, n.checked) == ("predicted", 4096)
    with pytest.raises(ValueError, match="only 10 neighbours.*simulation"):
        theory.predict_mae(lim, KEY, 1000, draws=25)
    assert np.isnan(jax.jit(lambda key: theory.predict_mae(lim, key, 1000, draws=25))(KEY)).all()
    barely = lim.replace(model=lim.model.replace(edges=jg.Bernoulli(lambda n: 40 * (n / 40) ** 0.01 / n)))
    with pytest.raises(ValueError, match="degrees grow too slowly"):
        theory.required_size(barely, 0.01, method="prediction", draws=25)
    with pytest.raises(ValueError, match="does not outgrow ln n"):
        theory.required_size(barely, 5.0, method="prediction", draws=25)


@pytest.mark.slow
def test_pooling_keeps_the_bias_of_the_edges():
    # The square of a mean of d signs has the mean 1 / d, and nothing is left of it at first order.
    square = jg.Update(jg.Conv(identity), activation=jnp.square)
    pooled = theory.predict_mae(
        erdos_renyi([square, jg.View(jg.Conv(identity), "everyone")], 1e-4), KEY, 10**6, draws=25
    )
    readout = theory.predict_mae(erdos_renyi([square], 1e-4), KEY, 10**6, draws=25, readout="mean")
    np.testing.assert_allclose([pooled, readout], 0.01, rtol=0.03)


@pytest.mark.slow
def test_a_rare_node_hears_itself_back():
    # After two means of centred noise, a node of degree d holds its own value plus a standard normal one, over d.
    rare, n, degree = 0.02, 10**7, 100
    lim = erdos_renyi([jg.Conv(identity)] * 2, degree / n)
    lim = lim.replace(model=lim.model.replace(noise=jg.Discrete([[-1 / 7], [7.0]], [1 - rare, rare])))
    median = (7 + stats.norm.isf(np.log(2) / (rare * n))) / degree
    assert np.median(theory.predict_mae(lim, KEY, n, draws=50)) == pytest.approx(median, rel=0.08)


def test_query_points_are_not_averaged_with_the_last_members():
    population = Points(jnp.zeros((4, 1)), None, jnp.full(2, 0.5))
    assert _mean_over_copies(jnp.array([1.0, 3, 0, 0]), population).tolist() == [2, 2, 0, 0]


@pytest.mark.slow
def test_a_kink_at_the_limit_is_not_passed_off_as_normal():
    # The ReLU of a mean of d signs has the mean 1 / √(2π d), which no term of the expansion gives.
    lim = erdos_renyi([jg.Conv(identity), jg.Conv(jax.nn.relu)], 1e-3)
    with pytest.raises(ValueError, match="far from normal.*simulation"):
        theory.predict_mae(lim, KEY, 10**9, draws=25)


@pytest.mark.slow
def test_a_squared_error_is_not_passed_off_as_normal():
    # The largest of 10^9 squares of normal numbers is near 38, and a normal law with their moments gives 10.
    lim = erdos_renyi([jg.Update(jg.Conv(identity), activation=jnp.square)], 1e-6)
    with pytest.raises(ValueError, match="far from normal.*simulation"):
        theory.predict_mae(lim, KEY, 10**9, draws=25)


@pytest.mark.slow
def test_noise_with_a_rare_value_under_a_join():
    noise = jg.Discrete([[0.0], [1.0], [1000.0]], [0.5, 0.4999, 0.0001])
    net = jg.Join([jg.Conv(identity), 0], combine=jnp.add)
    lim = jg.limit(net, jg.block_model(1.0, noise=noise), lambda x, noise: 1e-6 * noise, resolution=-4)
    deviation = 1e-6 * np.sqrt(100.4999 - 0.5999**2) / 1e4
    assert theory.predict_mae(lim, KEY, 10**8).mean() == pytest.approx(deviation * np.sqrt(2 / np.pi), rel=0.08)


def test_the_search_seldom_returns_a_size_at_which_too_many_graphs_fail():
    class HalfNormal(trials.Trials):
        """Trials whose errors are |N(0, 1 / n)|, so that 1537 nodes are the fewest that suffice."""

        def __init__(self, rng):
            self.rng, self.errors, self.limit_error, self.target = rng, {}, 0, trials.Target(0.05, None, 0.05, None)

        def draw(self, n, graphs):
            known = self.errors.setdefault(n, [])
            known += list(np.abs(self.rng.normal(size=max(graphs - len(known), 0))) / np.sqrt(n))

        def can_afford(self, n):
            return True

    found = [predicted.simulated_size(HalfNormal(rng), range(2, 10**6)) for rng in np.random.default_rng(0).spawn(20)]
    assert (2 * stats.norm.sf(0.05 * np.sqrt(found)) < 0.08).all() and max(found) < 1.5 * 1537
    assert sum(n.interval[0] <= 1537 <= n.interval[1] for n in found) >= 16  # A true 95% does worse 1 time in 400.


@pytest.mark.slow
def test_a_maximum_is_measured_without_an_option():
    # The error is the gap from the second largest of n uniform numbers to 1, and n times it has a gamma law.
    lim, scale = jg.limit(jg.MaxConv(identity), FLAT, identity, resolution=-3), stats.gamma(2).ppf(0.95)
    n = theory.required_size(lim, scale / 200, seconds=600)
    assert 200 / 1.5 < n < 200 * 1.5 and n.basis == "measured" and n.interval[0] <= n <= n.interval[1]
    assert isinstance(n, int) and f"{n}" == str(int(n)) and copy.deepcopy(n).interval == n.interval
    with pytest.raises(ValueError, match="none up to 256 passed.*256 is too small"):
        theory.required_size(lim, scale / 2000, seconds=600, largest=256)


@pytest.mark.slow
def test_the_size_where_the_limit_sits_on_a_kink():
    # The mean of n signs is nearly normal, and only its positive values pass the ReLU.
    layer = jg.Update(jg.Conv(identity), activation=lambda z: jax.nn.relu(z) + 0.1 * z)
    lim = jg.limit(layer, jg.block_model(np.ones((2, 2))), lambda x: 2 * x - 1)
    n = theory.required_size(lim, 0.01, largest=1024, seconds=600)
    assert n == pytest.approx((1.1 * stats.norm.ppf(0.95) / 0.01) ** 2, rel=0.25)


@pytest.mark.slow
def test_the_size_where_a_block_is_rare():
    # A common node's mean is the number of rare ones over n - 1, and its limit is 0.001.
    lim = jg.limit(jg.Conv(identity), jg.block_model(np.ones((2, 2)), [0.999, 0.001]), identity)
    n = theory.required_size(lim, 0.005, seconds=600)
    assert stats.binom(n, 0.001).sf(0.006 * (n - 1)) < 0.075 and n.basis == "measured"


@pytest.mark.slow
def test_a_prediction_that_graphs_contradict_is_not_returned(monkeypatch):
    lim, predict = jg.limit(jg.Conv(identity), jg.block_model(np.ones((2, 2))), identity), predicted.predict

    def halved(*arguments, **options):
        prediction = predict(*arguments, **options)
        return prediction._replace(errors=prediction.errors / 2)

    monkeypatch.setattr(predicted, "predict", halved)
    with pytest.raises(ValueError, match="none up to 256 passed.*256 is too small"):
        theory.required_size(lim, 0.001, largest=256, seconds=600)


def test_no_size_is_returned_when_time_runs_out_before_one_passes():
    lim = jg.limit(jg.Join([0]), jg.block_model(np.ones((2, 2)), [0.45, 0.55]), lambda x: jnp.append(x, 0.4999))
    with pytest.raises(ValueError, match="the time ran out.*Raise seconds"):
        theory.required_size(lim, agreement=1, readout="mean", seconds=1e-9)


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_simulation_finds_where_the_error_of_subgraphs_vanishes():
    # The pooled maximum is exact if a subgraph holds one of 10 marked nodes, and off by 1 otherwise.
    marked = (np.arange(100) < 10)[:, None] * 1.0
    lim = jg.limit(jg.Join([0]), jg.SubgraphModel(1 - np.eye(100)), marked)
    truth = next(n for n in range(100) if stats.hypergeom(100, 10, n).pmf(0) <= 0.05)
    n = theory.required_size(lim, 0.5, method="simulation", readout="max", seconds=600)
    assert truth / 1.5 < n < truth * 1.5 and n.basis == "measured"
    for method in "prediction", "bound":
        with pytest.raises(ValueError, match='not a SubgraphModel.*method="simulation"'):
            theory.required_size(lim, 0.5, method=method)


def test_refusals_name_their_cause():
    lim = erdos_renyi([jg.Conv(identity)])
    with pytest.raises(TypeError, match="takes the options.*not ..seconds"):
        theory.required_size(lim, 0.1, method="prediction", seconds=5)
    with pytest.raises(ValueError, match="A maximum depends"):
        theory.required_size(lim, 0.1, method="prediction", readout="max")
    with pytest.raises(ValueError, match="seconds must be positive"):
        theory.required_size(lim, 0.1, method="simulation", seconds=0)
    for model, cause in (FLAT.replace(noise=SIGNS), "noise"), (FLAT.replace(distribution=jg.Normal(1)), "a Normal"):
        with pytest.raises(ValueError, match=f"not one with {cause}"):
            theory.measure_assumptions(jg.Conv(identity), model, identity, KEY)


@pytest.mark.slow
def test_the_size_where_outlying_nodes_set_the_error():
    lim = jg.limit(jg.NormalizedConv(identity), jg.RandomGraphModel(jg.GaussianKernel(1.5), jg.Normal(2)), identity)
    n, failures = theory.required_size(lim, 0.5, largest=1024, seconds=600), 0
    for x in np.random.default_rng(99).normal(size=(400, n, 2)):
        weights = np.exp(-cdist(x, x, "sqeuclidean") / 1.5**2) - np.eye(n)
        failures += np.abs(weights @ x / weights.sum(1, keepdims=True) - x * 2 / (2 + 1.5**2)).max() > 0.5
    assert 0.01 <= failures / 400 <= 0.08


@pytest.mark.slow
def test_a_simulation_keeps_to_its_seconds_within_a_size(monkeypatch):
    # On this clock a batch of graphs takes a second at first, and ten later on, which no estimate could foresee.
    now, run_chunk = [0], cells.run_chunk

    def slowly(*arguments):
        now[0] += 1 if now[0] < 12 else 10
        return run_chunk(*arguments)

    monkeypatch.setattr(cells, "run_chunk", slowly)
    monkeypatch.setattr(trials, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    with pytest.raises(ValueError, match="the time ran out"):
        theory.required_size(jg.limit(jg.MaxConv(identity), FLAT, identity, resolution=-3), 0.01, method="simulation")
    assert 50 < now[0] <= 70


@pytest.mark.slow
def test_a_simulation_refines_the_limit_as_often_as_it_must():
    # The pooled error is that of a mean of n uniform numbers. The rule starts with an error far above epsilon.
    lim, epsilon = jg.limit(jg.Join([0]), FLAT, identity, rule=jg.MonteCarlo(16)), stats.norm.ppf(0.975) / np.sqrt(12e2)
    n = theory.required_size(lim, epsilon, method="simulation", readout="mean", seconds=600)
    assert 100 / 1.5 < n < 150


def test_a_limit_that_cannot_tell_its_error_gives_no_size(monkeypatch):
    lim = jg.limit(jg.Conv(identity), jg.block_model(np.ones((2, 2))), identity)
    monkeypatch.setattr(type(lim.solver), "_estimate", lambda *_: np.inf)
    monkeypatch.setattr(type(lim.solver), "notes", ("Too few points.",))
    for method in "auto", "prediction", "simulation":
        with pytest.raises(ValueError, match="cannot tell its own error.*Too few points"):
            theory.required_size(lim, 0.1, method=method)


@pytest.mark.slow
def test_a_simulation_keeps_to_the_sizes_at_which_the_sparsity_is_valid():
    model = jg.block_model(np.ones((2, 2)), edges=jg.Bernoulli(lambda n: (300 / n) ** 0.5))
    lim = jg.limit(jg.Conv(identity), model, identity)
    assert theory.required_size(lim, 5.0, method="simulation", largest=600) == 300
