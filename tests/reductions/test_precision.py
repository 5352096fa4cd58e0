"""Reductions keep their digits in float32, give no NaN of their own, and hide none."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import FOUR, column, gaussian_model, identity, make_net, one

import jgnnlimit as jg

BARE = {
    "conv": jg.Conv(identity),
    "normalized": jg.NormalizedConv(identity),
    "attention": jg.Attention(identity, logits=lambda u, v, w: jnp.log(w)),
    "max": jg.MaxConv(identity),
}
KEY = jax.random.key(0)
pytestmark = pytest.mark.usefixtures("float32", "quick_compilation")


@pytest.mark.slow
@pytest.mark.parametrize("kind", FOUR)
def test_a_nan_latent_or_weight_reaches_the_mae(kind):
    model, net = gaussian_model(1), make_net([kind], 1)
    latents = jnp.linspace(0, 1, 4500)[:, None]

    @jax.jit
    def mae(net, latents):
        return jg.mae(jg.limit(net, model, jnp.ones_like, resolution=-3), jg.LatentGraph(model.kernel, latents))

    assert np.isfinite(mae(net, latents))
    assert np.isnan(mae(net, latents.at[1234].set(jnp.nan)))
    assert np.isnan(mae(jax.tree.map(lambda a: a.at[..., 0].set(jnp.nan), net), latents))


@pytest.mark.slow
@pytest.mark.parametrize("kind", FOUR)
def test_a_lone_node_gives_zero_with_finite_gradients(kind):
    mask = np.array([[0, 1, 0], [1, 0, 0], [0, 0, 0]])

    def run(w, z):
        return BARE[kind](jg.DenseGraph(w, mask=mask), z)

    arguments = jnp.ones((3, 3)), column(1, 2, 3)
    np.testing.assert_allclose(run(*arguments), column(2, 1, 0))
    chex.assert_tree_all_finite(jax.grad(lambda *a: run(*a).sum(), (0, 1))(*arguments))
    np.testing.assert_allclose(BARE[kind](jg.as_graph(mask), arguments[1]), column(2, 1, 0))


@pytest.mark.slow
@pytest.mark.parametrize("logits", [(0, 1, -1), (0, 201, 199), (200, 1, -1), (0, -2000, -2002)])
def test_large_logits(logits):
    layer = jg.Attention(lambda z: z[:1], logits=lambda u, v, w: v[1])
    z = jnp.array([[0, 0], [5, logits[0]], [1, logits[1]], [0, logits[2]]], float)
    mask = np.ones((4, 4)) - np.eye(4)
    mask[0, 1] = mask[1, 0] = 0
    for graph in jg.DenseGraph(np.ones((4, 4)), mask=mask), jg.as_graph(mask):
        np.testing.assert_allclose(layer(graph, z)[0, 0], 0.880797, atol=1e-6)
        chex.assert_tree_all_finite(jax.grad(lambda z, graph=graph: layer(graph, z)[0, 0])(z))


@pytest.mark.parametrize("kernel", [jg.LaplaceKernel(), lambda x, y: jnp.exp(-jnp.linalg.norm(x - y))])
def test_the_diagonal_leaves_no_nan_in_a_gradient(kernel):
    for form in identity, jg.LatentGraph.to_dense:
        gradient = jax.grad(lambda x, form=form: BARE["conv"](form(jg.LatentGraph(kernel, x)), column(1, 1)).sum())
        np.testing.assert_allclose(gradient(column(0, 1)), column(0.735759, -0.735759), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("n", [2, 4500])
def test_points_far_from_the_origin(n):
    x = jnp.full((n, 1), 1000.1).at[0].set(1000)
    for kind in "conv", "max":
        out = BARE[kind](jg.LatentGraph(jg.GaussianKernel(0.1), x), jnp.ones((n, 1)))
        np.testing.assert_allclose(out[0], 0.36806, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FOUR)
def test_products_keep_full_precision(kind):
    z = jnp.full((1024, 16), 1 + 2**-12)
    for graph in jg.DenseGraph(jnp.ones((1024, 1024))), jg.LatentGraph(one, jnp.zeros((1024, 1))):
        out, pullback = jax.vjp(lambda z, graph=graph: BARE[kind](graph, z), z)
        np.testing.assert_allclose(out, 1.000244, atol=2e-5)
        np.testing.assert_allclose(pullback(z)[0].mean(0), 1.000244, atol=2e-5)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "float16"])
def test_narrow_types_do_not_overflow(dtype):
    ones = np.ones((300, 300), dtype)
    for kind in "conv", "normalized", "max":
        out = BARE[kind](jg.DenseGraph(ones), ones[:, :2])
        assert out.dtype == jnp.float32
        np.testing.assert_allclose(out, 1, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["low rank", "blocks", "sparse", "limit"])
def test_the_mean_of_a_million_messages(path):
    n = 10**6
    z = jnp.full((n, 1), 0.7)
    if path == "limit":
        model = jg.RandomGraphModel(one, jg.Uniform(1))
        out = jg.limit(BARE["conv"], model, lambda x: z[0], rule=jg.MonteCarlo(n))([[0.5]])
    elif path == "sparse":
        out = BARE["conv"](jg.as_graph(edge_index=[np.arange(1, n), np.zeros(n - 1, int)], directed="keep"), z)[0]
    elif path == "blocks":
        out = BARE["conv"](jg.block_model(1.0).sample(jax.random.key(0), n), z)
    else:
        out = BARE["normalized"](gaussian_model(1).sample(jax.random.key(0), n), z)
    np.testing.assert_allclose(out, 0.7, atol=2e-6, rtol=0)


@pytest.mark.parametrize("power", [0.5, 2, 9])
def test_a_power_mean_far_from_its_only_messages(power):
    graph = gaussian_model(1, 0.1, self_loops=True).sample(KEY, 200)
    x = np.asarray(graph.latents, float)
    w = np.exp(-100 * (x - x.T) ** 2)
    expected = (w @ (x > 0.8) / w.sum(1, keepdims=True)) ** (1 / power)
    np.testing.assert_allclose(jg.PowerMean(identity, power=power)(graph, 1.0 * (x > 0.8)), expected, 1e-3, 1e-30)


@pytest.mark.parametrize("kind", ["normalized", "attention"])
def test_the_gradient_at_a_node_far_from_all_others(kind):
    # The last node's total weight is about 1e-27, whose square underflows.
    x, z = np.float32([[0], [0.01], [7.9]]), column(1, 2, 3).astype("float32")
    gradient = jax.jit(jax.grad(lambda x: BARE[kind](jg.LatentGraph(jg.GaussianKernel(), x), z)[2, 0]))(x)
    share = 1 / (1 + np.exp(7.89**2 - 7.9**2))
    np.testing.assert_allclose(gradient[:2, 0], 2 * share * (1 - share) * np.array([-7.9, 7.89]), rtol=1e-3)
