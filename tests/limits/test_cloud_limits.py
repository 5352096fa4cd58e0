"""Limits on point clouds, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.spatial import Delaunay

import jgnnlimit as jg

KEY = jax.random.key(0)


def identity(x):
    return x


def assert_covered(lim, x, expected, tolerance):
    """The limit is right to `tolerance`, and `lim.error` is neither far too small nor useless."""
    error, estimate = np.abs(lim(x) - expected).max(), float(lim.error(x))
    assert error <= tolerance and error <= 2 * estimate and estimate <= 5 * tolerance, (error, estimate)


def ball_on_the_line(x, choice):
    """The ends of the ball around x, under the density 2y on [0, 1]."""

    def ends(radius):
        return np.clip([x - radius, x + radius], 0, 1)

    return ends(choice.get("radius") or brentq(lambda r: np.diff(ends(r) ** 2)[0] - choice["share"], 0, 1, xtol=1e-14))


@pytest.mark.slow
@pytest.mark.parametrize("choice", [{"radius": 0.05}, {"share": 0.05}])
def test_means_and_maxima_on_a_line_with_a_density(choice):
    model = jg.point_cloud(jg.Density(jg.Uniform(1), lambda y: y[0], bound=1.0), **choice)
    x = np.linspace(0, 1, 41)
    low, high = np.array([ball_on_the_line(point, choice) for point in x]).T
    means = 2 / 3 * (high**3 - low**3) / (high**2 - low**2)
    assert_covered(jg.limit(jg.Conv(identity), model, identity), x[:, None], means[:, None], 3e-4)
    maxima = jg.limit(jg.MaxConv(lambda z: jnp.append(z, -z)), model, identity)
    assert_covered(maxima, x[:, None], np.column_stack([high, -low]), 3e-4)


TILT = np.array([[0.6, 0, 0.8], [0, 1, 0]])  # Puts the plane into space, and keeps its distances.


def tilted_square():
    """The unit square, in triangles whose areas differ by a factor of thousands."""
    vertices = np.vstack([[[0, 0], [1, 0], [1, 1], [0, 1]], np.random.default_rng(0).random((200, 2)) ** 2])
    return jg.Surface(vertices @ TILT, Delaunay(vertices).simplices)


@pytest.mark.slow
@pytest.mark.parametrize("choice", [{"radius": 0.1}, {"share": 0.03}])
def test_means_and_maxima_on_a_flat_mesh(choice):
    # The balls are whole discs, half discs on the left side, and a quarter disc in a corner.
    x = np.vstack([np.random.default_rng(1).uniform(0.15, 0.85, (37, 2)), [[0, 0.3], [0, 0.6], [0, 0]]])
    part = np.array([1] * 37 + [0.5, 0.5, 0.25])[:, None]
    radius = choice.get("radius") or np.sqrt(choice["share"] / (np.pi * part))
    model, inwards = jg.point_cloud(tilted_square(), **choice), np.hstack([part < 1, part < 0.5])

    def signal(x):
        return TILT @ x

    assert_covered(jg.limit(jg.Conv(identity), model, signal), x @ TILT, x + inwards * 4 * radius / (3 * np.pi), 2e-3)
    maxima = jg.limit(jg.MaxConv(lambda z: jnp.append(z, -z)), model, signal)
    assert_covered(maxima, x @ TILT, np.hstack([x + radius, -x + radius * ~inwards]), 1e-3)


@pytest.mark.slow
def test_a_maximum_crosses_a_crease_and_finds_a_tiny_face():
    # A roof whose two sides meet at a right angle over the y-axis, and far away a face with 10^-12 of its area.
    roof = [[0, -1, 0], [0, 1, 0], [-1, 0, 0], [0, 0, -1]]
    surface = jg.Surface([*roof, [5, 0, 0], [5, 1e-6, 0], [5, 0, -2e-6]], [[0, 1, 2], [0, 1, 3], [4, 5, 6]])
    lowest = jg.PairConv(lambda own, other: own[2:] - other[2:], reduce="max")
    lim = jg.limit(lowest, jg.point_cloud(surface, radius=0.1), identity, resolution=-1)
    x = np.array([[-0.06, 0, 0], [-0.09, 0.2, 0], [-0.5, 0, 0], [5, 0, 0]])
    np.testing.assert_allclose(lim(x)[:, 0], [0.08, 0.0019**0.5, 0, 2e-6], atol=1e-9)


@pytest.mark.slow
def test_a_fixed_number_of_neighbours_gives_the_pointwise_limit():
    edge_conv = jg.PairConv(lambda own, other: jnp.cos(own + 5 * (other - own)), reduce="max")
    net = jg.MPGNN([edge_conv, jg.SumConv(identity), jg.SymmetricConv(jnp.sin)])
    model = jg.point_cloud(jg.Uniform(1), neighbors=3, self_loops=True)
    lim, x = jg.limit(net, model, identity), np.linspace(0, 1, 9)[:, None]
    assert_covered(lim, x, np.sin(4 * np.cos(x)), 1e-12)
    study = jg.convergence_study(lim, KEY, sizes=[128, 8192], repeats=5, progress=False)
    assert -1.1 < study.slope < -0.7 and not study.notes  # The largest gap between points falls as ln n / n.


@pytest.mark.slow
def test_a_layer_that_magnifies_differences_is_no_pointwise_one():
    direction = jg.PairConv(lambda own, other: jnp.sign(other - own), reduce="max")
    with pytest.warns(UserWarning, match="come no closer"):
        assert jg.limit(direction, jg.point_cloud(jg.Uniform(1), neighbors=3), identity).error([0.5]) == np.inf


def test_clouds_without_a_limit_are_refused():
    with pytest.raises(ValueError, match="stays random"):
        jg.limit(jg.Conv(identity), jg.point_cloud(jg.Uniform(1), neighbors=3, noise=jg.Normal(1)), jnp.add)
    with pytest.raises(ValueError, match="with atoms"):
        jg.limit(jg.Conv(identity), jg.point_cloud(jg.PushForward(jg.Uniform(1), jnp.round), share=0.1), identity)


@pytest.mark.slow
def test_a_weighted_maximum_on_a_mesh_has_its_gradient():
    square = jg.Surface([[0, 0], [1, 0], [1, 1], [0, 1]], [[0, 1, 2], [0, 2, 3]])
    model = jg.RandomGraphModel(jg.GaussianKernel(0.5), square)

    def maximum(slope):  # Of exp(slope · y₀ - 4 |x - y|²), which lies at y₀ = x₀ + slope / 8.
        signal = jax.tree_util.Partial(lambda slope, y: slope * y[:1], slope)
        return jg.limit(jg.MaxConv(jnp.exp), model, signal, resolution=-2)(np.array([0.3, 0.5]))[0]

    expected = np.exp(0.3 + 1 / 16) * np.array([1, 0.3 + 1 / 8])
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(maximum))(1.0), expected, rtol=1e-3)


def test_a_share_is_refused_even_for_a_light_atom():
    points = jg.Mixture([jg.Uniform(1), jg.Discrete([[0.5]])], [0.992, 0.008])
    with pytest.raises(ValueError, match="atoms"):
        jg.limit(jg.Conv(lambda z: z), jg.point_cloud(points, share=0.008), lambda x: x)


@pytest.mark.slow
def test_a_fixed_number_of_neighbors_never_settles_at_a_jump():
    layer, model = jg.PairConv(lambda a, b: b - a, reduce="max"), jg.point_cloud(jg.Uniform(2), neighbors=8)
    with pytest.warns(UserWarning, match="no closer"):
        jg.limit(layer, model, lambda x: 1.0 * (x[:1] > 0.5), resolution=-3)([0.2, 0.2])


@pytest.mark.usefixtures("float32")
def test_pairs_at_exactly_the_radius_are_joined_in_the_cloud_and_in_the_limit():
    lattice = np.stack(np.meshgrid(*[np.arange(6) * 0.1] * 2), -1).reshape(-1, 2)
    model = jg.point_cloud(jg.Discrete(lattice), radius=0.3)
    lim = jg.limit(jg.MaxConv(identity), model, identity)
    np.testing.assert_allclose(lim(lattice), np.minimum(lattice + 0.3, 0.5), atol=1e-6)
    assert jg.mae(lim, model.sample(KEY, 1000)) == 0
