"""The figures of a convergence study, and its notes on them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from matplotlib.figure import Figure
from support import conv_limit, gaussian_model, graph_of, identity, make_net

import jgnnlimit as jg
from jgnnlimit._limits.points import Points
from jgnnlimit._study.comparison import _LARGEST_WORK

KEY = jax.random.key(3)
SIZES = [16, 64, 256]


@pytest.fixture(scope="module")
def lim():
    return conv_limit()


@pytest.fixture(scope="module")
def study(lim):
    return jg.convergence_study(lim, KEY, sizes=SIZES, repeats=60)


@pytest.mark.slow
def test_a_cell_is_the_mae_of_its_own_graph(lim, study):
    for n, repeat in (16, 0), (64, 7), (256, 59):
        graph = graph_of(lim.model, KEY, n, repeat)
        gaps = lim.net(graph, graph.latents) - lim(graph.latents)
        np.testing.assert_allclose(study.mae[SIZES.index(n), repeat], jg.mae(lim, graph), rtol=1e-10)
        np.testing.assert_allclose(study.rms[SIZES.index(n), repeat], np.sqrt(np.mean(gaps**2)), rtol=1e-10)
    other = jg.convergence_study(lim, KEY, sizes=[256, 100, 16], repeats=7)
    np.testing.assert_array_equal(other.mae[[2, 0]], study.mae[[0, 2], :7])


@pytest.mark.slow
@pytest.mark.parametrize("edges", [None, jg.Bernoulli(lambda n: n**-0.25)], ids=["weighted", "bernoulli"])
def test_padding_changes_no_layer(edges):
    model = gaussian_model(1, edges=edges)
    lim = jg.limit(make_net(["gat", "symmetric", "max"], 1), model, identity, resolution=-3)
    study = jg.convergence_study(lim, KEY, sizes=[37], repeats=1, refinements=0, readout="mean")
    graph = graph_of(model, KEY, 37, 0)
    np.testing.assert_allclose(study.mae[0, 0], jg.mae(lim, graph), rtol=1e-9)
    np.testing.assert_allclose(study.pooled[0, 0], jg.pooled_error(lim, graph), rtol=1e-9)


def test_the_pooled_error_alone(lim, tmp_path):
    options = {"sizes": SIZES, "repeats": 6, "readout": "mean"}
    both = jg.convergence_study(lim, KEY, **options)
    jg.convergence_study(lim, KEY, nodewise=False, path=tmp_path, **options)
    alone = jg.load_study(tmp_path)
    np.testing.assert_array_equal(alone.pooled, both.pooled)
    assert np.isnan(alone.mae).all() and not alone.notes
    assert f"slope {both.pooled_slope:.2f} [" in str(alone) and "MAE" not in str(alone)
    assert alone.plot(Figure().subplots()).get_ylabel() == "error of the mean readout"
    with pytest.raises(ValueError, match="nodewise was False"):
        jg.convergence_study(lim, KEY, path=tmp_path, **options)
    with pytest.raises(ValueError, match="nothing to measure"):
        jg.convergence_study(lim, KEY, sizes=SIZES, repeats=1, nodewise=False)


def test_slope_and_table(study):
    assert study.slope == pytest.approx(np.polyfit(np.log(SIZES), np.log(study.mae.mean(1)), 1)[0])
    assert study.slope == pytest.approx(-0.5, abs=0.1)
    # The delta method gives the standard error of the slope independently of the bootstrap.
    relative = study.mae.std(1) / study.mae.mean(1) / 60**0.5
    assert np.ptp(study.slope_interval) == pytest.approx(3.92 * np.hypot(*relative[::2]) / np.log(16), rel=0.15)
    assert study.resolved.all() and not study.notes
    assert f"{study.mae[1].mean():.3e}" in str(study) and f"slope {study.slope:.2f} [" in str(study)


@pytest.mark.slow
def test_forty_sizes_share_one_compilation(lim, study, caplog):
    jg.convergence_study(lim, KEY, sizes=[9], repeats=1)
    with jax.log_compiles():
        jg.convergence_study(lim, KEY, sizes=range(10, 1000, 25), repeats=1)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0.0)
        assert "Compiling" in caplog.text


def test_a_coarse_limit_is_refined_or_reported():
    lim = conv_limit(rule=jg.GaussLegendre(2), resolution=0)
    with pytest.warns(UserWarning, match="unresolved at n = 256"):
        coarse = jg.convergence_study(lim, KEY, sizes=[256], repeats=5, refinements=0)
    assert "unresolved" in str(coarse).splitlines()[1]
    assert "unresolved" in coarse.plot(Figure().subplots()).get_legend_handles_labels()[1]
    refined = jg.convergence_study(lim, KEY, sizes=[256], repeats=5)
    assert refined.limit_error < 0.05 * refined.mae.mean()


@pytest.mark.slow
@pytest.mark.usefixtures("optimised", "float32")
def test_one_max_layer_under_a_radius_kernel_is_refined():
    lim = jg.limit(jg.MaxConv(identity), jg.RandomGraphModel(jg.RadiusKernel(0.3), jg.Uniform(2)), identity)
    finer, x = lim.solver.refined(_LARGEST_WORK).refined(_LARGEST_WORK), lim.model.sample(KEY, 4096).latents
    truth = np.minimum(x + 0.3, 1)[:256]
    graph_error = np.abs(lim.net(jg.LatentGraph(lim.model.kernel, x), x)[:256] - truth).max()
    assert np.abs(finer.outputs(Points(x[:256]))[0] - truth).max() < 0.1 * graph_error


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
def test_no_slope_is_fitted_to_rounding():
    lim = jg.limit(make_net(["normalized"], 1), gaussian_model(1), lambda x: np.full(1, 0.7))
    with pytest.warns(UserWarning, match="exact to rounding.*JAX_ENABLE_X64"):
        study = jg.convergence_study(lim, KEY, sizes=SIZES, repeats=3)
    assert np.isnan(study.slope) and "nearly constant" in str(study)
    assert study.plot(Figure().subplots()).get_legend_handles_labels()[1][0] == "exact to rounding"


@pytest.mark.slow
def test_dropout_that_is_switched_off_changes_nothing(lim, study):
    net = jg.Conv(nnx.Sequential(nnx.clone(lim.net.layers[0].psi), nnx.Dropout(0.5, rngs=nnx.Rngs(0))))
    net.eval()
    found = jg.convergence_study(jg.limit(net, lim.model, identity, resolution=-2), KEY, sizes=[16], repeats=3)
    np.testing.assert_allclose(found.mae, study.mae[:1, :3], rtol=1e-9)


def test_too_many_graphs_are_refused(lim):
    with pytest.raises(ValueError, match="repeats must be at most 2,097,152"):
        jg.convergence_study(lim, KEY, sizes=[4, 8], repeats=10**9)


def test_the_theory_follows_the_sparsity_at_the_sizes_of_the_study():
    model = gaussian_model(1, edges=jg.Bernoulli(lambda n: min(1, (n / 200) ** -0.5)))
    lim = jg.limit(jg.Conv(identity), model, identity, resolution=-3)
    for sizes, slope in ([50, 200], -0.5), ([200, 800], -0.25):
        assert jg.convergence_study(lim, KEY, sizes=sizes, repeats=1).theory_slope == pytest.approx(slope)


@pytest.mark.slow
def test_late_repeats_are_the_graphs_of_their_keys():
    lim = conv_limit()
    study = jg.convergence_study(lim, KEY, sizes=[8], repeats=1003)
    for repeat in 999, 1000, 1002:
        np.testing.assert_allclose(study.mae[0, repeat], jg.mae(lim, graph_of(lim.model, KEY, 8, repeat)), rtol=1e-9)


@pytest.mark.parametrize("unbounded", ["distribution", "noise"])
def test_no_theorem_gives_a_slope_without_a_compact_support(unbounded):
    model = gaussian_model(1).replace(**{unbounded: jg.Normal(1)})
    lim = jg.limit(jg.Conv(jnp.tanh), model, lambda *node: sum(node), resolution=-2)
    assert jg.convergence_study(lim, KEY, sizes=[16], repeats=1, refinements=0).theory_slope is None
