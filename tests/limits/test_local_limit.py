"""The limit at bounded degree, against closed forms on Poisson trees."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import erf
from support import gaussian_model, identity

import jgnnlimit as jg

pytestmark = [pytest.mark.usefixtures("float32", "quick_compilation"), pytest.mark.filterwarnings("error")]
KEY, SMALL = jax.random.key(0), {"nodes": 4096, "graphs": 16}
C = 3.0
with jax.enable_x64(False):
    ERDOS_RENYI = jg.block_model(0.01, edges=jg.Bernoulli(mean_degree=C), noise=jg.Uniform(1))


def one(x, noise):
    return jnp.ones(1)


def law_of(layers, signal=one, model=ERDOS_RENYI, key=KEY):
    return jg.local_limit(jg.MPGNN(layers), model, signal, key, **SMALL)


def assert_meets(found, expected, sharpness=0.02):
    assert (np.abs(found.value - np.array(expected)) < 4 * found.error).all()
    assert (found.error < sharpness * np.abs(expected)).all()


@pytest.mark.slow
def test_messages_return_along_an_edge():
    def first(neighbors):
        ones, noise = (lambda z: z[:1]), (lambda z: z[1:])
        return jnp.hstack([neighbors.sum(ones), neighbors.mean(ones), neighbors.max(noise), neighbors.sum(noise)])

    def second(neighbors):
        twice, own_noise = neighbors.sum(identity), neighbors.earlier(0)[:, 1:] - 0.5
        return jnp.hstack([neighbors.own[:, :3], twice[:, :1], twice[:, 3:] * own_noise])

    law = law_of([first, second], lambda x, noise: jnp.append(1, noise))
    reached = 1 - np.exp(-C)
    # A node's own noise comes back once from each neighbour, and has the variance 1 / 12.
    assert_meets(law.expect(lambda x, z: z), [C, reached, 1 - reached / C, C**2 + C, C / 12], sharpness=0.05)
    assert_meets(law.expect(lambda x, z: z[0] == 0), np.exp(-C), sharpness=0.03)
    assert law.latents.shape == (65536, 1) and law.outputs.shape == (65536, 5)
    np.testing.assert_allclose(law.readout("mean"), np.mean(np.asarray(law.outputs, float), 0), rtol=1e-5)


@pytest.mark.slow
def test_the_degree_follows_the_kernel_and_has_the_mean_asked_for():
    law = law_of([jg.SumConv(identity)], jnp.ones_like, gaussian_model(1, 0.2, edges=jg.Bernoulli(mean_degree=C)))
    x = (np.arange(10_000) + 0.5) / 10_000
    degrees = erf(x / 0.2) + erf((1 - x) / 0.2)
    degrees *= C / degrees.mean()
    found = law.expect(lambda x, z: jnp.array([z[0], z[0] * abs(x[0] - 0.5), z[0] * (z[0] - 1)]))
    assert_meets(found, [C, (degrees * abs(x - 0.5)).mean(), (degrees**2).mean()])


@pytest.mark.slow
def test_a_sparsity_c_over_n_on_blocks_and_its_gradient():
    table, masses = np.array([[0.9, 0.1], [0.1, 0.3]]), np.array([0.25, 0.75])
    model, degrees = jg.block_model(table, masses, edges=jg.Bernoulli(lambda n: 8 / n)), 8 * table @ masses

    def mean_square(weight, key):
        signal = jax.tree_util.Partial(lambda weight, x: weight * jnp.ones(1), weight)
        found = law_of([jg.SumConv(identity)], signal, model, key).expect(lambda x, z: z[0] ** 2)
        return found.value, found

    slope, found = jax.grad(mean_square, has_aux=True)(2.0, KEY)
    assert_meets(found, 4 * masses @ (degrees**2 + degrees))
    assert slope == pytest.approx(float(found.value), rel=1e-4)  # The value is a multiple of the weight's square.
    assert jax.jit(mean_square)(2.0, KEY)[0] == pytest.approx(float(found.value), rel=1e-4)


@pytest.mark.slow
def test_what_the_sample_cannot_tell_has_an_infinite_error():
    def layer(neighbors):
        return jnp.hstack([neighbors.sum(identity), neighbors.view("everyone").sum(identity)])

    law = law_of([layer])
    with pytest.warns(UserWarning, match="differs between graphs of 4096 and of 512"):
        assert np.isnan(law.readout("mean")).tolist() == [False, True]
    assert np.isfinite(law.expect(lambda x, z: z[0]).error)
    with pytest.warns(UserWarning, match="no limit"):
        assert np.isinf(law.expect(lambda x, z: z).error).tolist() == [False, True]
    with pytest.warns(UserWarning, match="a few nodes"):  # The mean is exp(3 (e² - 1)), from degrees near 22.
        assert np.isinf(law.expect(lambda x, z: jnp.exp(2 * z[0])).error)
    with pytest.raises(ValueError, match="stays random"):
        jg.mae(law, ERDOS_RENYI.sample(KEY, 100))
    with pytest.raises(ValueError, match="maximum over all nodes"):
        law.readout("max")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The limit's readout is unresolved")
def test_a_study_of_a_pooled_degree(tmp_path):
    law = law_of([jg.SumConv(lambda z: jnp.append(z, 0.9)), jg.View(jg.Conv(identity), "everyone")])
    options = {"sizes": [64], "repeats": 100, "refinements": 0, "path": tmp_path}
    study = jg.convergence_study(law, KEY, metrics={"agreement": jg.agreement}, **options)
    # The mean degree is twice a binomial number of edges over n, and so nearly normal with the variance 2 c / n.
    assert study.pooled.mean() == pytest.approx(np.sqrt(2 * C / 64 * 2 / np.pi), rel=0.25)
    assert study.pooled_limit_errors[0] == pytest.approx(np.sqrt(2 * C / 65536), rel=0.6)
    assert study.metrics["agreement"].all() and not any("ln n" in note for note in jg.load_study(tmp_path).notes)
    graph = ERDOS_RENYI.sample(KEY, 64)
    assert jg.pooled_error(law, graph) == pytest.approx(abs(graph.to_scipy().nnz / 64 - C), abs=0.04)


def test_limit_points_to_the_local_limit():
    with pytest.raises(ValueError, match="bounded.*local_limit"):
        jg.limit(jg.Conv(identity), ERDOS_RENYI, one)
    for edges in jg.Bernoulli(lambda n: 3 / n), jg.Bernoulli(lambda n: n**-1.5, sparse=True):
        with pytest.raises(ValueError, match="bounded.*local_limit.*mean_degree="):
            jg.limit(jg.Conv(identity), jg.block_model(1.0, edges=edges), jnp.ones_like)


def test_refusals_name_their_cause():
    for edges in None, jg.Bernoulli(0.001), jg.Bernoulli(lambda n: np.log(n) / n), jg.Bernoulli(lambda n: n**-1.5):
        with pytest.raises(ValueError, match="stays fixed"):
            law_of([jg.Conv(identity)], model=ERDOS_RENYI.replace(edges=edges))
    with pytest.raises(ValueError, match=r"layers\[0\].*maximum over all nodes"):
        law_of([jg.View(jg.MaxConv(identity), "everyone")])
    with pytest.raises(ValueError, match="does not take an Aggregation"):
        law_of([jg.Aggregation(lambda own, others, weights, mask: mask @ others)])
    with pytest.raises(ValueError, match="up to 1.5, above 1.*at least 3 nodes"):
        ERDOS_RENYI.sample(KEY, 2)
    with pytest.raises(ValueError, match="above 1.*raise nodes"):
        law_of([jg.Conv(identity)], model=ERDOS_RENYI.replace(edges=jg.Bernoulli(mean_degree=600)))
    with pytest.raises(ValueError, match=r"over 2\^28 edges"):
        jg.local_limit(jg.Conv(identity), ERDOS_RENYI.replace(edges=jg.Bernoulli(mean_degree=2000)), identity, KEY)
    with pytest.raises(ValueError, match="either sparsity or mean_degree"):
        jg.Bernoulli(0.5, mean_degree=3)
    with pytest.raises(ValueError, match="mean_degree must be positive"):
        jg.Bernoulli(mean_degree=0)
    with pytest.raises(ValueError, match="close to 0"):
        jg.block_model(0.0, edges=jg.Bernoulli(mean_degree=3))
