"""Limits of mean-type layers that are known exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special
from scipy.special import erf
from support import FOUR, gaussian_model, identity, make_net, numpy_net

import jgnnlimit as jg

RNG = np.random.default_rng(0)


def degree(x):
    return np.prod(np.sqrt(np.pi) / 2 * (special.erf(x) + special.erf(1 - x)), -1, keepdims=True)


def centre(x):
    return x + (np.exp(-(x**2)) - np.exp(-((1 - x) ** 2))) / (np.sqrt(np.pi) * (special.erf(x) + special.erf(1 - x)))


def assert_limit(layers, model, x, expected, atol=1e-10, signal=identity, **options):
    lim = jg.limit(jg.MPGNN(layers), model, signal, **options)
    np.testing.assert_allclose(lim(x), np.broadcast_to(expected, lim(x).shape), rtol=0, atol=atol)
    return lim


@pytest.mark.slow
@pytest.mark.parametrize("dim", [1, 2, 3])
def test_one_layer_on_the_gaussian_model(dim):
    rng, model = np.random.default_rng(dim), gaussian_model(dim)
    x, A, b, (a, s) = rng.random((9, dim)), rng.normal(size=(dim, 2)), rng.normal(size=2), rng.normal(size=(2, dim))

    def affine(y):
        return y @ A + b

    assert_limit([jg.Conv(affine)], model, x, degree(x) * affine(centre(x)))
    assert_limit([jg.NormalizedConv(affine)], model, x, affine(centre(x)))
    tilted = np.exp(x @ s + s @ s / 4)[:, None] * degree(x + s / 2)
    assert_limit([jg.Conv(lambda y: jnp.exp(y @ s)[None])], model, x, tilted)
    attention = jg.Attention(affine, lambda u, v, w: w * jnp.exp(u @ a + v @ s))
    assert_limit([attention], model, x, affine(centre(x + s / 2)))


@pytest.mark.slow
@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize("kind", FOUR)
def test_block_model_and_its_graphs_follow_one_recursion(kind, self_loops):
    table, masses = np.array([[0.9, 0.1, 0, 1], [0.1, 0.5, 0.3, 1], [0, 0.3, 0.7, 1], [1, 1, 1, 1]]), [0.5, 0.3, 0.2, 0]
    features, net = np.random.default_rng(0).normal(size=(4, 2)), make_net([kind] * 3, 2)
    model = jg.block_model(table, masses, self_loops=self_loops)
    lim = jg.limit(net, model, lambda x: jnp.asarray(features)[x[0].astype(int)])
    exact = numpy_net([kind] * 3, net, table, np.tile(masses, (4, 1)), features)
    np.testing.assert_allclose(lim(np.arange(4)[:, None]), exact, atol=1e-13)
    graph = model.sample(jax.random.key(0), 60)
    blocks = np.asarray(graph.latents[:, 0], int)
    counts = np.maximum(np.bincount(blocks, minlength=4) - np.eye(4) * (not self_loops), 0)
    finite = numpy_net([kind] * 3, net, table, counts, features)[blocks]
    np.testing.assert_allclose(jg.mae(lim, graph), np.abs(finite - exact[blocks]).max(), atol=1e-13)


@pytest.mark.slow
def test_rank_one_kernel_at_depth_four():
    rng, x = np.random.default_rng(1), np.linspace(0, 1, 7)[:, None]
    maps, start = [(rng.normal(size=(2, 2)), rng.normal(size=2)) for _ in range(4)], rng.normal(size=2)
    model = jg.RandomGraphModel(lambda x, y: (1 + x[0]) * (1 + y[0]) / 4, jg.Uniform(1))
    psis = [lambda z, M=M, b=b: M @ z + b for M, b in maps]
    conv, normalized, largest = start, start * (7 / 12) / (3 / 4), start
    for M, b in maps:
        conv, normalized, a = 7 / 12 * M @ conv + 3 / 4 * b, M @ normalized + b, M @ largest
        largest = np.max([a * t**2 + b * t for t in (0.5, 1, np.clip(-b / (2 * a), 0.5, 1))], 0)
    options = {"signal": lambda x: (1 + x) / 2 * start, "resolution": -2}
    assert_limit(map(jg.Conv, psis), model, x, (1 + x) / 2 * conv, **options)
    assert_limit(map(jg.NormalizedConv, psis), model, x, normalized, **options)
    assert_limit(map(jg.MaxConv, psis), model, x, (1 + x) / 2 * largest, 1e-7, **options)


@pytest.mark.slow
def test_bernoulli_edges_have_their_own_limit():
    x = np.array([[0.3]])
    for edges, mean, largest in (None, 0.25, 0.5), (jg.Bernoulli(0.1), 0.5, 1.0):
        model = jg.RandomGraphModel(lambda x, y: 0.5, jg.Uniform(1), edges=edges)
        assert_limit([jg.Conv(identity)], model, x, mean)
        assert_limit([jg.MaxConv(identity)], model, x, largest)
    x = RNG.random((5, 2))
    assert_limit([jg.Conv(identity)], gaussian_model(2, edges=jg.Bernoulli()), x, centre(x))
    assert_limit([jg.Conv(identity)], jg.block_model(0.3, edges=jg.Bernoulli()), [[0]], 2, signal=lambda x: x + 2)


@pytest.mark.parametrize("edges", [None, jg.Bernoulli(0.5)])
def test_symmetric_normalisation(edges):
    def exact(x):
        value = integrate.quad(lambda y: np.exp(-((x - y) ** 2)) * y / np.sqrt(degree(np.array([y]))[0]), 0, 1)[0]
        return value / np.sqrt(degree(np.array([x])))

    x = np.array([0, 0.4, 1])
    assert_limit([jg.SymmetricConv(identity)], gaussian_model(1, edges=edges), x[:, None], list(map(exact, x)))


def test_box():
    low, high, x = np.array([-1, 2]), np.array([2, 2.5]), np.array([[0, 2.2], [2, 2]])
    per_axis = 0.5 * np.sqrt(np.pi) / 2 * (special.erf((high - x) / 0.5) + special.erf((x - low) / 0.5)) / (high - low)
    model = jg.RandomGraphModel(jg.GaussianKernel(0.5), jg.Box(low, high))
    assert_limit([jg.Conv(jnp.ones_like)], model, x, per_axis.prod(1, keepdims=True))


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "atol"), [(2, 1e-10), (3, 1e-5), (5, 1e-3)])
def test_sphere(dim, atol):
    # On a sphere the Gaussian kernel is a von Mises–Fisher density of concentration 2.
    model = jg.RandomGraphModel(jg.GaussianKernel(), jg.Sphere(dim))
    x = np.asarray(model.distribution.sample(jax.random.key(0), 9))
    expected = x * special.iv(dim / 2, 2) / special.iv(dim / 2 - 1, 2)
    lim = assert_limit([jg.NormalizedConv(identity)], model, x, expected, atol)
    assert np.abs(lim(x) - expected).max() <= 3 * lim.error(x)


def test_density_and_push_forward():
    x = np.linspace(0, 1, 5)[:, None]
    ramp = jg.Density(jg.Uniform(1), lambda y: y[0], bound=1)
    assert_limit([jg.Conv(jnp.ones_like)], jg.RandomGraphModel(jg.GaussianKernel(), ramp), x, 2 * degree(x) * centre(x))
    diagonal = jg.PushForward(jg.Uniform(1), lambda t: jnp.append(0.6 * t, 0.8 * t))
    model = jg.RandomGraphModel(jg.GaussianKernel(), diagonal)
    assert_limit([jg.NormalizedConv(identity)], model, x * [0.6, 0.8], centre(x) * [0.6, 0.8])


def test_laplace_and_radius_kernels():
    x = np.linspace(0, 1, 9)[:, None]
    laplace = jg.RandomGraphModel(jg.LaplaceKernel(0.5), jg.Uniform(1))
    assert_limit([jg.Conv(jnp.ones_like)], laplace, x, 0.5 * (2 - np.exp(-2 * x) - np.exp(2 * x - 2)), 1e-6)
    low, high = np.maximum(x - 0.3, 0), np.minimum(x + 0.3, 1)
    radius = jg.RandomGraphModel(jg.RadiusKernel(0.3), jg.Uniform(1))
    assert_limit([jg.Conv(identity)], radius, x, (high**2 - low**2) / 2, 4e-4)  # One node's mass, of 4096.
    disc = jg.RandomGraphModel(jg.RadiusKernel(0.3), jg.Uniform(2))
    assert_limit([jg.Conv(jnp.ones_like)], disc, [[0.5, 0.4], [0, 0]], np.pi * 0.09 / np.array([[1], [4]]), 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [jg.GaussLegendre(2), jg.Sobol(256), jg.MonteCarlo(4096), "midpoints", "sampler"])
def test_each_rule_reports_its_error(rule):
    x, model = np.random.default_rng(0).random((30, 2)), gaussian_model(2)
    if rule == "midpoints":
        rule = jg.Quadrature((np.indices((5, 5)).reshape(2, -1).T + 0.5) / 5, np.ones(25))
    if rule == "sampler":
        rule, model = None, jg.RandomGraphModel(jg.GaussianKernel(), lambda key, n: jax.random.uniform(key, (n, 2)))
    lim = jg.limit(jg.Conv(identity), model, identity, rule=rule)
    error = np.abs(lim(x) - degree(x) * centre(x)).max()
    assert 1e-6 < error < 0.02
    assert error / 3 <= lim.error(x) <= 10 * error


@pytest.mark.parametrize(("dim", "scale", "rtol"), [(1, 0.01, 1e-6), (3, 0.1, 1e-3), (10, 1.0, 2e-3)])
def test_default_rule_follows_scale_and_dimension(dim, scale, rtol):
    x = np.random.default_rng(0).random((20, dim))
    exact = np.prod(scale * np.sqrt(np.pi) / 2 * (special.erf(x / scale) + special.erf((1 - x) / scale)), 1)
    lim = jg.limit(jg.Conv(lambda z: jnp.ones(1)), gaussian_model(dim, scale), identity)
    np.testing.assert_allclose(lim(x)[:, 0], exact, rtol=rtol)


@pytest.mark.slow
def test_readouts():
    lim = jg.limit(jg.Conv(jnp.ones_like), gaussian_model(1), identity)
    mean = np.sqrt(np.pi) * special.erf(1) + np.exp(-1) - 1
    np.testing.assert_allclose(lim.readout("mean"), mean, atol=1e-10)
    np.testing.assert_allclose(lim.readout("max"), degree(np.array([0.5])), atol=1e-8)
    graph = lim.model.sample(jax.random.key(0), 50)
    outputs = lim.net(graph, graph.latents)
    np.testing.assert_allclose(jg.pooled_error(lim, graph), abs(outputs.mean() - mean), atol=1e-10)
    np.testing.assert_allclose(jg.pooled_error(lim, graph, readout="max"), abs(outputs.max() - lim.readout("max"))[0])


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
def test_the_finest_resolution_on_a_line():
    lim = jg.limit(jg.Conv(jnp.ones_like), gaussian_model(1), identity, resolution=3)
    np.testing.assert_allclose(lim([0.3]), np.sqrt(np.pi) / 2 * (erf(0.3) + erf(0.7)), rtol=1e-5)
