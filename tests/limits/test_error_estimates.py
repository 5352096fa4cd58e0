"""A limit knows its error at jumps, at edges and where all is smooth."""

import hunt
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy.special import erf
from support import gaussian_model, identity

import jgnnlimit as jg

pytestmark = pytest.mark.usefixtures("float32")


def step(threshold, y):
    return 1.0 * (y[:1] > threshold)


def mass(x, low=0):
    return erf(1 - x) - erf(low - x)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_set_ups_against_numpy(seed):
    rng = np.random.default_rng(seed)
    shape = hunt.draw_shape(rng, smooth=seed % 3 == 0, dims=(1, 2))
    for draw in range(3):
        found = hunt.trial(shape, rng, nodes=0 if draw else 60)
        assert found["error"] <= 3 * found["estimate"], (shape, found)
        sharp = found["estimate"] <= 10 * max(found["error"], found["rounding"])
        assert sharp or not shape.smooth, (shape, found)
        assert found["paths"] < 1e-4, (shape, found)


@pytest.mark.slow
def test_the_estimate_survives_a_jump_anywhere():
    x, model, layer = np.random.default_rng(0).random((4, 2)), gaussian_model(2), jg.NormalizedConv(identity)
    for threshold in np.arange(0.1, 0.9, 0.04):
        lim = jg.limit(layer, model, Partial(step, jnp.float32(threshold)))
        assert np.abs(lim(x) - mass(x[:, :1], threshold) / mass(x[:, :1])).max() <= 3 * lim.error(x) < 0.15


@pytest.mark.slow
def test_the_estimate_covers_a_maximum_that_gathers_rounding_along_each_axis():
    shape, rng = hunt.Shape(8, "gaussian", "uniform", "wave", "max", True, False), np.random.default_rng(0)
    for phase in np.linspace(0.3, 0.7, 5):  # The least of each factor 0.6 + 0.4 sin(3y + 6 · phase) is 0.2.
        lim, x = hunt.build(shape, [0.5, 0.5, phase], -1.0), rng.random((4, 8), "float32")
        assert np.abs(np.asarray(lim(x), float) + 0.2**8).max() <= 3 * lim.error(x) < 1e-4 * 0.2**8


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("kernel", [jg.GaussianKernel(0.2), lambda x, y: jnp.exp(-25 * jnp.sum((x - y) ** 2))])
def test_the_estimate_covers_the_last_rounding_before_the_edge(kernel):
    lim = jg.limit(jg.MaxConv(identity), jg.RandomGraphModel(kernel, jg.Uniform(1)), lambda x: -jnp.ones(1))
    x = np.array([[0.05]], "float32")
    truth = -np.exp(-25 * (1 - x.astype(float)) ** 2)
    assert np.abs(np.asarray(lim(x), float) - truth).max() <= 3 * lim.error(x) < 1e-4 * np.abs(truth).max()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dim", "kernel", "slope", "largest"),
    [
        # The replicate has 19 points on an axis, and at worst is half a step from the maximiser on all four.
        (4, jg.GaussianKernel(0.25), 1.0, np.exp(0.8) * -np.expm1(-4 * 16 / 36**2)),
        (2, lambda x, y: jnp.exp(-16 * jnp.sum((x - y) ** 2)), 0.1, 0.05),
    ],
    ids=["grid", "pool"],
)
def test_the_estimate_covers_a_maximiser_next_to_the_point_itself(dim, kernel, slope, largest):
    lim = jg.limit(jg.MaxConv(identity), jg.RandomGraphModel(kernel, jg.Uniform(dim)), lambda x: jnp.exp(slope * x[:1]))
    points = np.random.default_rng(0).uniform(0.1, 0.8, (40, dim))
    truth = np.exp(slope * points[:, :1] + slope**2 / 64)  # At y = x + slope / 32 on the first axis.
    errors, estimates = np.abs(lim(points) - truth)[:, 0], np.array([lim.error(x) for x in points])
    assert (errors <= 3 * estimates).all() and estimates.max() < largest


def test_the_estimate_stays_sharp_where_all_is_smooth():
    x = np.random.default_rng(0).random((30, 2))
    lim = jg.limit(jg.Conv(jnp.ones_like), gaussian_model(2), identity, rule=jg.GaussLegendre(4))
    error = np.abs(lim(x)[:, 0] - np.prod(np.sqrt(np.pi) / 2 * mass(x), 1)).max()
    assert error / 3 <= lim.error(x) <= 10 * error


@pytest.mark.slow
def test_a_cluster_between_the_nodes_is_found():
    def limit(centre):
        def bump(y):
            return 1 + 2000 * jnp.exp(-((y - centre) ** 2).sum() / (2 * 0.002**2))

        model = jg.RandomGraphModel(jg.GaussianKernel(), jg.Density(jg.Uniform(2), bump, bound=2001))
        return jg.limit(jg.Conv(identity), model, identity, rule=jg.GaussLegendre(10))

    with pytest.warns(UserWarning, match="disagrees with a large sample"):
        assert limit(0.46).error([0.5, 0.5]) == np.inf  # No order from 7 to 10 has a node near it.
    # The odd orders have one at 0.5, so there the estimate itself sees the cluster, whose mass is 0.048.
    with_cluster, without = 0.5, 0.5 * 0.9226**2  # W(x, y) y at the centre, and its mean over the square.
    assert limit(0.5).error(np.full((1, 2), 0.5)) > 0.048 * (with_cluster - without)
