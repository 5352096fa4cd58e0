"""Eigenvectors against SciPy and PyTorch Geometric, and their limits against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from support import assert_gradient_matches_differences, gaussian_model, identity

import jgnnlimit as jg
from jgnnlimit._core import eigenvectors

pytestmark = pytest.mark.usefixtures("quick_compilation")
KEY = jax.random.key(0)
BLOCKS = np.array([[0.0], [1.0], [2.0]])
TABLE, MASSES = np.array([[0.9, 0.2, 0.1], [0.2, 0.6, 0.1], [0.1, 0.1, 0.7]]), np.array([0.5, 0.3, 0.2])
X = np.linspace(0.05, 0.95, 7)[:, None]


def expected(matrix, k, signal, operator="adjacency", masses=None):
    """The eigenfunctions of the matrix under these masses, which are equal by default."""
    masses = np.full(len(matrix), 1 / len(matrix)) if masses is None else masses
    degrees = matrix @ masses if operator == "normalized" else np.ones(len(matrix))
    scale = np.sqrt(masses / np.where(degrees > 0, degrees, 1))
    vectors = scipy.linalg.eigh(scale[:, None] * matrix * scale)[1][:, ::-1][:, :k] / np.sqrt(masses)[:, None]
    return vectors * np.sign(masses @ (vectors * signal[:, :1]))


def then(activation, k):
    return jg.Update(jg.Eigenvectors(k), activation=activation)


@pytest.mark.parametrize("operator", ["adjacency", "normalized"])
@pytest.mark.parametrize(
    ("model", "n", "pad_to"),
    [
        (gaussian_model(2, 0.5), 6, 9),  # Its last eigenvalues are negative, and the padding's 0 must not outrank them.
        (gaussian_model(2, 0.5), 6, 600),
        (gaussian_model(1, 0.3, edges=jg.Bernoulli(mean_degree=12)), 600, None),
    ],
)
def test_on_graphs_they_are_scipys(model, n, pad_to, operator):
    z = np.random.default_rng(0).normal(size=(pad_to or n, 2))
    found = jg.Eigenvectors(5, operator=operator)(model.sample(KEY, n, pad_to=pad_to), z)[:n]
    np.testing.assert_allclose(
        found, expected(model.sample(KEY, n).to_scipy().toarray(), 5, z[:n], operator), atol=1e-8
    )


@pytest.mark.usefixtures("float32")
def test_the_normalised_ones_are_pytorch_geometrics():
    transforms, data = (pytest.importorskip(f"torch_geometric.{name}") for name in ("transforms", "data"))
    torch, graph = pytest.importorskip("torch"), gaussian_model(1, 0.2, edges=jg.Bernoulli(0.5)).sample(KEY, 600)
    theirs = data.Data(edge_index=torch.tensor(graph.to_edge_index().edge_index), num_nodes=600)
    theirs = transforms.AddLaplacianEigenvectorPE(3, is_undirected=True)(theirs).laplacian_eigenvector_pe.numpy()
    ours = np.asarray(jg.Eigenvectors(4, operator="normalized")(graph, graph.latents))[:, 1:] / 600**0.5
    np.testing.assert_allclose(ours, theirs * np.sign((ours * theirs).sum(0)), atol=1e-4)


@pytest.mark.usefixtures("float32")
def test_tiny_weights_have_the_same_eigenvectors():
    x = np.linspace(0, 1, 600)[:, None]
    weights = np.minimum(x, x.T)
    found = jg.Eigenvectors(2)(jg.DenseGraph(1e-20 * weights, self_loops=True), x**4)
    np.testing.assert_allclose(found, expected(weights, 2, x**4), atol=1e-3)


def test_every_copy_of_a_repeated_eigenvalue_is_found():
    labels = np.arange(600) // 200
    graph = jg.as_graph((labels[:, None] == labels) * (1 - np.eye(600)))
    vectors = jg.Eigenvectors(3)(graph, np.ones((600, 1)))
    np.testing.assert_allclose(vectors @ vectors.T, 3 * (labels[:, None] == labels), atol=1e-9)


@pytest.mark.parametrize("operator", ["adjacency", "normalized"])
def test_the_limit_on_blocks(operator):
    model = jg.block_model(TABLE, MASSES, edges=jg.Bernoulli(0.1), self_loops=True, noise=jg.Normal(1))
    lim = jg.limit(jg.Eigenvectors(3, operator=operator), model, lambda x, noise: x**2 + noise, resolution=-2)
    np.testing.assert_allclose(lim(BLOCKS), expected(TABLE, 3, BLOCKS**2, operator, MASSES), atol=1e-12)
    assert lim.error(BLOCKS) < 0.01  # The signs are determined, whatever the draws of the noise.


def test_the_limit_for_the_minimum_and_for_rank_one():
    model = jg.RandomGraphModel(lambda x, y: jnp.minimum(x[0], y[0]), jg.Uniform(1))
    lim = jg.limit(jg.Eigenvectors(3), model, jnp.ones_like, resolution=-1)
    assert abs(lim(X) - 2**0.5 * np.sin((np.arange(3) + 0.5) * np.pi * X)).max() <= 3 * lim.error(X) < 1e-3
    model = jg.RandomGraphModel(lambda x, y: x[0] * y[0], jg.Uniform(1))
    np.testing.assert_allclose(jg.limit(jg.Eigenvectors(1), model, jnp.negative, resolution=-1)(X), -(3**0.5) * X)
    with pytest.raises(ValueError, match="at most its rank"):
        jg.limit(jg.Eigenvectors(2), model, identity, resolution=-1)


@pytest.mark.parametrize("rule", [jg.GaussLegendre(12), jg.Sobol(256)])
def test_the_error_is_large_only_if_an_open_choice_matters(rule):
    def error(activation, k, dim, signal=jnp.ones_like):
        return jg.limit(then(activation, k), gaussian_model(dim, 0.5), signal, rule=rule).error(X.repeat(dim, 1))

    # On the interval, the second eigenfunction is odd. On the square, the second and the third share their eigenvalue.
    assert error(jax.nn.relu, 2, 1) > 1 and error(lambda u: jax.nn.relu(u[1:2] * u[3:]), 4, 1) > 1
    assert error(jnp.abs, 2, 1) < 0.1 and error(jax.nn.relu, 2, 1, identity) < 0.1
    assert error(jnp.abs, 3, 2) > 0.5 and error(jnp.abs, 2, 2) > 0.5
    assert error(lambda u: jnp.linalg.norm(u, keepdims=True), 3, 2) < 0.2


def test_a_sum_may_set_the_signs():
    lim = jg.limit(jg.MPGNN([jg.SumConv(identity), jg.Eigenvectors(2)]), jg.block_model(TABLE, MASSES), identity)
    np.testing.assert_allclose(lim(BLOCKS), expected(TABLE, 2, TABLE * MASSES @ BLOCKS, masses=MASSES))
    assert lim.error(BLOCKS) < 1e-9


def test_an_open_sign_passes_to_a_later_layer():
    net = jg.MPGNN([then(lambda u: u[1:] + 0.1, 2), jg.Eigenvectors(2)])
    assert jg.limit(net, jg.block_model([[0.8, 0.2], [0.2, 0.8]]), jnp.ones_like).error(BLOCKS[:2]) == pytest.approx(2)


def test_under_jit_an_open_sign_shows_and_a_missing_eigenvalue_is_nan():
    @jax.jit
    def at_blocks(table):
        lim = jg.limit(jg.Eigenvectors(2), jg.block_model(table), jnp.ones_like)
        return lim(BLOCKS[:2]), lim.error(BLOCKS[:2])

    assert at_blocks(np.array([[0.8, 0.2], [0.2, 0.8]]))[1] == pytest.approx(2)
    values, error = at_blocks(np.array([[0.2, 0.8], [0.8, 0.2]]))
    assert np.isnan(values).all() and error == np.inf


@pytest.mark.slow
@pytest.mark.parametrize("n", [12, 520])
def test_gradients_on_a_graph(n):
    def loss(latents, scale):
        graph = jg.LatentGraph(jg.GaussianKernel(scale), latents)
        return (jg.Eigenvectors(3, operator="normalized")(graph, latents) * weigh).sum()

    latents, weigh = np.split(np.random.default_rng(0).random((n, 5)) ** 2, [2], 1)
    assert_gradient_matches_differences(loss, {"latents": latents, "scale": jnp.array(0.6)}, step=1e-5)


@pytest.mark.slow
def test_derivatives_of_the_limit():
    def closed_form(p):  # Under W = x y, φ = x / √(E x²).
        return 0.5 / jnp.sqrt(p * 0.25 + (1 - p))

    def value(p):
        atoms = jg.Discrete(np.array([[0.5], [1.0]]), jnp.array([p, 1 - p]))
        return jg.limit(jg.Eigenvectors(1), jg.RandomGraphModel(jnp.dot, atoms), identity)(jnp.array([0.5]))[0]

    for derivative in jax.grad, jax.hessian:
        assert jax.jit(derivative(value))(0.3) == pytest.approx(derivative(closed_form)(0.3))
    try:
        in_loop = jax.jit(jax.hessian(lambda p: jax.lax.map(lambda x: x * value(p), jnp.ones(2)).mean()))(0.3)
    except ValueError as error:
        assert "no second derivative inside a scan" in str(error)
    else:
        assert in_loop == pytest.approx(jax.hessian(closed_form)(0.3))


def test_an_iteration_that_has_not_converged_gives_no_number(monkeypatch):
    monkeypatch.setattr(eigenvectors, "MOST_STEPS", 5)
    path = jg.as_graph(np.eye(513, k=1) + np.eye(513, k=-1))
    with pytest.raises(ValueError, match="converge in 5 steps"):
        jg.Eigenvectors(1)(path, np.ones((513, 1)))


def test_refusals():
    layer, ones, whole = jg.Eigenvectors(2), np.ones((4, 1)), 1 - np.eye(4)
    lim, sparse = jg.limit(layer, jg.block_model(TABLE), identity), gaussian_model(1, edges=jg.Bernoulli(mean_degree=3))
    normalized, lonely = jg.Eigenvectors(1, operator="normalized"), {"edges": jg.Bernoulli(), "self_loops": True}
    for call, message in [
        (lambda: jg.limit(normalized, jg.block_model([[0.8, 0], [0, 0]], **lonely), identity), "its own loop"),
        (lambda: jg.Eigenvectors(5)(jg.DenseGraph(whole), ones), "only 4 nodes"),
        (lambda: jg.Eigenvectors(3)(gaussian_model(1).sample(KEY, 2, pad_to=4), ones), "number of nodes"),
        (lambda: layer(jg.DenseGraph(np.ones((4, 4)), self_loops=True), ones), "rank"),
        (lambda: layer(jg.DenseGraph(whole, mask=np.tri(4)), ones), "directed"),
        (lambda: jg.limit(jg.Eigenvectors(4), lim.model, identity), "only 3 nodes or blocks"),
        (lambda: jg.limit(layer, jg.point_cloud(jg.Uniform(1), share=0.1), identity), "undirected"),
        (lambda: jg.required_fanout(layer, whole, ones, KEY), "undirected"),
        (lambda: jg.local_limit(layer, sparse, identity, KEY), "bounded degree"),
        (lambda: jg.theory.predict_mae(lim, KEY, 100), "does not cover Eigenvectors"),
        (lambda: jg.theory.mae_bound(lim, 100), "no proof"),
        (lambda: jg.counterpart(layer, lim.model, identity, BLOCKS, KEY), "whole graph"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
