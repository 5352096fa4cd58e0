"""The gradient of a supremum that lies on a kink, against SciPy's constrained optimiser."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq, minimize
from support import gaussian_model, identity, user_kernel

import jgnnlimit as jg
from jgnnlimit._limits.suprema.cutting_planes import around, mixture

pytestmark = pytest.mark.usefixtures("float32", "quick_compilation")
SQUARE = [[0, 0], [1, 0], [1, 1], [0, 1]], [[0, 1, 2], [0, 2, 3]]


def roof(dim, planes):
    """The slopes and offsets of planes whose least peaks inside the cube, or along a ridge if there are too few."""
    rng = np.random.default_rng([dim, planes])
    slopes = rng.normal(size=(dim + 1, dim))
    slopes -= rng.dirichlet(np.full(dim + 1, 4)) @ slopes
    return 3 * slopes[:planes], 1 - 3 * slopes[:planes] @ rng.uniform(0.4, 0.6, dim)


def exact_gradient(slopes, offsets, x, weight, radius):
    def supremum(offsets):
        constraints = [
            {"type": "ineq", "fun": lambda v: weight(v[:-1]) * (slopes @ v[:-1] + offsets) - v[-1]},
            {"type": "ineq", "fun": lambda v: radius**2 - ((v[:-1] - x) ** 2).sum()},
        ]
        bounds = [(0, 1)] * len(x) + [(None, None)]
        return -minimize(lambda v: -v[-1], [*x, 0], bounds=bounds, constraints=constraints, tol=1e-13).fun

    return [(supremum(offsets + step) - supremum(offsets - step)) / 2e-4 for step in 1e-4 * np.eye(len(offsets))]


CASES = {
    "a grid": lambda: (gaussian_model(2), 3, None),
    "a pool": lambda: (jg.RandomGraphModel(user_kernel, jg.Uniform(2)), 3, None),
    "a climb": lambda: (jg.RandomGraphModel(user_kernel, jg.Uniform(3)), 4, None),
    "the edge of a ball": lambda: (jg.point_cloud(jg.Uniform(2), radius=0.2), 2, 0.2),
    "the edge of a ball on a mesh": lambda: (jg.point_cloud(jg.Surface(*SQUARE), radius=0.2), 2, 0.2),
}


@pytest.mark.parametrize("case", [pytest.param(name, marks=[pytest.mark.slow] * (name != "a grid")) for name in CASES])
def test_the_pieces_that_meet_share_the_gradient(case):
    model, planes, radius = CASES[case]()
    slopes, offsets = roof(model.distribution.dim, planes)
    x = np.full(model.distribution.dim, 0.5)

    def value(offsets):
        return jg.limit(
            jg.MaxConv(lambda z: (slopes @ z + offsets).min(keepdims=True)), model, identity, resolution=-1
        )(x)[0]

    weight = (lambda y: 1) if radius else (lambda y: np.exp(-((y - x) ** 2).sum()))
    expected = exact_gradient(slopes, offsets, x, weight, radius or 9)
    assert min(expected) > 0.05
    np.testing.assert_allclose(jax.jit(jax.grad(value))(offsets), expected, atol=0.02)


def test_the_pieces_stay_apart_if_a_climb_sees_the_kink_slightly_elsewhere():
    """So it does above another maximum, for which it takes a quicker search."""

    def tent(b, y, in_climb):
        return jnp.minimum(b[0] + y[:, 0], b[1] - 3 * y[:, 0] + 1e-3 * in_climb)

    corners = around(jnp.array([[-0.02, 0.0]]), 0.1)
    gradient = jax.jit(jax.grad(lambda b: mixture(tent, b, corners, is_rough=True)[1][0]))(np.ones(2))
    np.testing.assert_allclose(gradient, [3 / 4, 1 / 4], atol=1e-3)


@pytest.mark.slow
def test_a_peak_far_narrower_than_the_pools_spacing():
    model = jg.RandomGraphModel(lambda x, y: user_kernel(20 * x, 20 * y), jg.Uniform(3))

    def value(b):
        layer = jg.MaxConv(lambda z: (b + np.array([40, -40]) * (z[0] - 0.5)).min(keepdims=True))
        return jg.limit(layer, model, identity)(np.array([0.49, 0.45, 0.45]))[0]

    # The maximiser is at 0.5 + (b[1] - b[0]) / 80, where ln W has the slope -8.
    np.testing.assert_allclose(jax.jit(jax.grad(value))(np.ones(2)), np.exp(-0.04) * np.array([0.6, 0.4]), atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("edge", ["kernel", "support", "readout"])
def test_a_ridge_that_ends_on_a_curved_edge(edge):
    def disc(x, y=0.5):
        return 1.0 * (((x - y) ** 2).sum() < 0.09)

    parts = (disc, jg.Uniform(2)) if edge == "kernel" else (lambda x, y: 1.0, jg.Density(jg.Uniform(2), disc, bound=1))

    def value(b):
        def psi(z):
            return 0.8 * z[:1] + 0.6 * z[1:] + b[0] - abs(0.6 * z[0] - 0.8 * z[1] + 0.1 + b[1])

        layer = jg.Update(jg.Conv(lambda z: 0 * z[:1]), own=psi) if edge == "readout" else jg.MaxConv(psi)
        lim = jg.limit(layer, jg.RandomGraphModel(*parts), identity)
        return (lim.readout("max") if edge == "readout" else lim(np.full(2, 0.5)))[0]

    # The ridge runs along a radius, so moving it aside leaves the supremum as it is. Either piece alone gives ±1.
    np.testing.assert_allclose(jax.jit(jax.grad(value))(np.array([1.0, 0.0])), [1, 0], atol=0.1)


@pytest.mark.slow
def test_a_maximum_on_the_ridge_that_the_one_below_leaves():
    """The first layer hears only the ends of the interval, and the second peaks where it changes between them."""

    def value(b):
        net = jg.MPGNN([jg.MaxConv(lambda z: (2 * z - 1) ** 2 + b * z), jg.MaxConv(lambda z: 1.2 - z)])
        return jg.limit(net, gaussian_model(1), identity, resolution=-2)(np.array([0.5]))[0]

    def exact(b):
        ridge = brentq(lambda y: np.exp(-(y**2)) - (1 + b) * np.exp(-((1 - y) ** 2)), 0, 1)
        return np.exp(-((ridge - 0.5) ** 2)) * (1.2 - np.exp(-(ridge**2)))

    def in_a_scan(b):
        return jax.lax.scan(lambda total, _: (total + value(b), None), 0 * b, length=1)[0]

    points = np.array([0.1, 0.2])
    expected = [(exact(b + 1e-6) - exact(b - 1e-6)) / 2e-6 for b in points]
    np.testing.assert_allclose(jax.jit(jax.grad(lambda b: jax.vmap(in_a_scan)(b).sum()))(points), expected, rtol=0.02)
    assert jax.jacfwd(value)(0.1) == pytest.approx(expected[0], rel=0.02)


@pytest.mark.slow
def test_a_max_readout_on_a_kink_that_a_mean_keeps():
    def highest(b):
        net = jg.MPGNN([lambda neighbors: neighbors.pair_mean(lambda z, other, w: other + jnp.minimum(z, b - 3 * z))])
        return jg.limit(net, gaussian_model(1), identity, resolution=-2).readout("max")[0]

    assert jax.jit(jax.grad(highest))(1.0) == pytest.approx(1 / 4, abs=1e-3)


@pytest.mark.parametrize(
    ("model", "depth", "cause"),
    [
        (jg.point_cloud(jg.Uniform(1), radius=0.2), 2, "balls"),
        (gaussian_model(1), 4, "so many max layers"),
        pytest.param(gaussian_model(13), 2, "dimensions", marks=pytest.mark.slow),
    ],
)
def test_a_kink_that_is_out_of_reach_is_refused(model, depth, cause):
    def value(b):
        net = jg.MPGNN([jg.MaxConv(lambda z: jnp.sin(b * jnp.arange(32) + z[0])) for _ in range(depth)])
        return jg.limit(net, model, identity, resolution=-3)(np.full(model.distribution.dim, 0.5))[0]

    with pytest.raises(ValueError, match=f"may lie on a kink.*{cause}"):
        jax.eval_shape(jax.grad(value), 1.0)
