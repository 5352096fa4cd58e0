"""On every path a maximum finds its first winner, and keeps a NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import column, gaussian_model, identity, one, user_kernel

import jgnnlimit as jg

BARE = {
    "conv": jg.Conv(identity),
    "normalized": jg.NormalizedConv(identity),
    "attention": jg.Attention(identity, logits=lambda u, v, w: jnp.log(w)),
    "max": jg.MaxConv(identity),
}
pytestmark = pytest.mark.usefixtures("float32")


@pytest.mark.slow
@pytest.mark.parametrize("path", ["dense", "tiled", "gaussian", "blocks", "bernoulli", "sparse"])
def test_a_nan_survives_a_maximum(path):
    n, key = 4500, jax.random.key(0)
    graph = {
        "dense": lambda: jg.DenseGraph(jnp.ones((n, n))),
        "tiled": lambda: jg.LatentGraph(one, jnp.zeros((n, 1))),
        "gaussian": lambda: gaussian_model(2).sample(key, n),
        "blocks": lambda: jg.block_model(np.full((2, 2), 0.5)).sample(key, n),
        "bernoulli": lambda: gaussian_model(2, edges=jg.Bernoulli()).sample(key, n),
        "sparse": lambda: jg.as_graph(edge_index=[[1234] * n, range(n)], self_loops="keep", directed="keep"),
    }[path]()
    out = jax.jit(lambda graph, z: BARE["max"](graph, z))(graph, jnp.ones((n, 2)).at[1234, 0].set(jnp.nan))
    assert np.isnan(out[:, 0]).all()
    assert np.isfinite(out[:, 1]).all()


def test_neither_padding_nor_the_diagonal_wins_but_a_zero_weight_does(set_tiles):
    set_tiles(2, 2)
    z, x = column(-1, -2, -3), column(0, 1, 2)
    for kernel, expected in (one, column(-2, -1, -1)), (lambda x, y: 1.0 * (x[0] + y[0] != 1), column(0, 0, -1)):
        graph = jg.LatentGraph(kernel, x)
        for form in graph, graph.to_dense():
            np.testing.assert_array_equal(BARE["max"](form, z), expected)


@pytest.mark.slow
@pytest.mark.parametrize("n", [2000, 4500])
def test_the_gradient_of_a_maximum_finds_its_winner(n):
    rng = np.random.default_rng(0)
    x, h = rng.random((n, 3), "float32"), rng.standard_normal((n, 1), "float32")
    graph = jg.LatentGraph(jg.GaussianKernel(), x)
    w = np.asarray(graph.to_dense().weights, float)
    winners = np.where(np.eye(n), -np.inf, w * h.T).argmax(1)
    gradient = jax.grad(lambda b: BARE["max"](graph, h + b).sum())(0.0)
    np.testing.assert_allclose(gradient, w[np.arange(n), winners].sum(), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("tile", [2, 3])
def test_a_tie_goes_to_the_first_neighbour(set_tiles, tile):
    set_tiles(tile, tile)
    graph, blocks = (
        jg.LatentGraph(one, column(0, 1, 2, 3)),
        jg.block_model(np.ones((2, 2))).sample(jax.random.key(0), 4),
    )
    pairs = jg.MPGNN([lambda neighbors: neighbors.pair_max(lambda u, v, w: w * v)])
    for form in graph, graph.to_dense(), jg.as_graph(1 - np.eye(4)), blocks:
        for layer in BARE["max"], pairs:
            jacobian = jax.jacrev(lambda z, form=form, layer=layer: layer(form, z[:, None])[:, 0])(jnp.ones(4))
            np.testing.assert_array_equal(jacobian, np.eye(4)[[1, 0, 0, 0]])


def test_memory_of_a_batched_max_gradient_is_set_by_the_tile():
    def loss(z, x):
        return BARE["max"](jg.LatentGraph(user_kernel, x), z).sum()

    shapes = jax.ShapeDtypeStruct((50, 3000, 16), "f4"), jax.ShapeDtypeStruct((50, 3000, 3), "f4")
    assert jax.jit(jax.vmap(jax.grad(loss))).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 2e9


@pytest.mark.parametrize("form", ["latent", "dense", "sparse"])
def test_a_message_of_minus_infinity_is_not_taken_for_a_missing_neighbour(form):
    def positive(z):
        return jnp.where(z > 0, z, -jnp.inf)

    graph = jg.LatentGraph(one, column(0, 1, 2))
    graph = {"latent": graph, "dense": graph.to_dense(), "sparse": jg.as_graph(1 - np.eye(3))}[form]
    for layer in jg.MaxConv(positive), jg.PairConv(lambda own, other: positive(other), reduce="max"):
        np.testing.assert_array_equal(layer(graph, column(5, -1, -2)), column(-np.inf, 5, 5))
