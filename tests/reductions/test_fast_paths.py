"""The linear-time paths give what tiles give."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import FOUR, gaussian_model, gram, identity, make_net, uneven

import jgnnlimit as jg
from jgnnlimit._reductions import latent

N = 4200  # Just large enough for the low-rank path and the GPU kernel.


def inputs(dim, width=2, dtype="float64"):
    rng = np.random.default_rng(0)
    return rng.random((N, dim), dtype), rng.standard_normal((N, width), dtype)


def run(layer, x, z, scale=1.0, **options):
    return layer(identity)(jg.LatentGraph(jg.GaussianKernel(scale), x, **options), z)


@pytest.fixture
def without_tiles(monkeypatch):
    """Make the quadratic path return NaN, which shows where it is taken."""
    jax.clear_caches()
    monkeypatch.setattr(latent.KernelEdges, "_weighted_sums", lambda self, rows, m, squares: jnp.nan * m[rows[1]])
    yield
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.usefixtures("without_tiles")
@pytest.mark.parametrize(("dim", "scale", "dtype"), [(1, 0.1, "float64"), (2, 1.0, "float64"), (3, 1.0, "float32")])
@pytest.mark.parametrize("self_loops", [False, True])
def test_low_rank_is_exact_to_rounding(dim, scale, dtype, self_loops):
    x, z = inputs(dim, dtype=dtype)
    w = gram(x.astype(float), x.astype(float), scale) - np.eye(N) * (not self_loops)
    out = run(jg.NormalizedConv, x, z + 1, scale, self_loops=self_loops)
    assert out.dtype == dtype
    np.testing.assert_allclose(out, w @ (z + 1) / w.sum(1, keepdims=True), rtol=0, atol=100 * np.finfo(dtype).eps)


@pytest.mark.slow
@pytest.mark.usefixtures("without_tiles")
def test_low_rank_gives_way_to_tiles():
    x, z = inputs(1)
    lonely = np.append(x[1:] / 10, [[1.0]], 0)
    assert np.isfinite(run(jg.NormalizedConv, x, z, 0.1)).all()
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(run(jg.NormalizedConv, lonely, z, 0.1)).any(1)), [N - 1])
    for points, options in (3 * x, {}), (x, {"quadratic": True}), (inputs(4)[0], {}):
        assert np.isnan(run(jg.NormalizedConv, points, z, 0.1, **options)).all()


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "dtype", "tolerance"), [(0.1, "float32", 1e-4), (1.0, "float64", 1e-11)])
def test_low_rank_is_right_at_every_node(scale, dtype, tolerance):
    x, _ = inputs(1, dtype=dtype)
    w, z = (gram(x.astype(float), x.astype(float), scale) - np.eye(N)) / (N - 1), uneven(x)
    out = jax.vmap(lambda z: run(jg.Conv, x, z, scale))(z)
    assert (np.abs(out - w @ z) <= tolerance * (w @ np.abs(z)) + np.finfo(dtype).tiny).all()


@pytest.mark.slow
def test_low_rank_is_right_at_targets_that_are_not_the_sources():
    (x, _), targets = inputs(1), np.linspace(0, 1, 5000)[:, None]
    masses, z = np.exp(-30 * x[:, 0]), uneven(x)[1]
    edges = latent.KernelEdges(jg.GaussianKernel(0.1), targets, x, masses, side=1.0)
    np.testing.assert_allclose(
        jax.jit(latent.KernelEdges.sums)(edges, z), gram(targets, x, 0.1) * masses @ z, rtol=1e-11
    )


@pytest.mark.usefixtures("float32")
def test_blocks_are_right_at_every_node():
    n, table = 50_000, np.array([[0.9, 1e-9], [1e-9, 0.5]])
    graph = jg.block_model(table).sample(jax.random.key(0), n)
    labels = np.asarray(graph.latents[:, 0], int)
    z = np.hstack(uneven(np.linspace(0, 1, n, dtype="float32")[:, None]))
    rows, out = [0, 1, 2, 3, n - 1], jg.Conv(identity)(graph, z)
    w = table[labels[rows]][:, labels] * (np.arange(n) != np.c_[rows]) / (n - 1)
    assert (np.abs(np.asarray(out)[rows] - w @ z) <= 1e-6 * (w @ np.abs(z))).all()


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_low_rank_gradients_and_fallback_equal_tiles():
    def loss(x, z, quadratic):
        return jnp.sum(run(jg.SymmetricConv, x, z, quadratic=quadratic) ** 2)

    x, z = inputs(2)
    fast, slow = (jax.jit(jax.value_and_grad(functools.partial(loss, quadratic=q), (0, 1))) for q in (False, True))
    for case in (x, z), (4 * x, z), (x, z * (np.arange(N) == 9)[:, None]):  # Tiles redo none, all, and node 9.
        for a, b in zip(jax.tree.leaves(fast(*case)), jax.tree.leaves(slow(*case)), strict=True):
            np.testing.assert_allclose(a, b, rtol=0, atol=1e-10 * np.abs(b).max())


@pytest.mark.slow
@pytest.mark.usefixtures("without_tiles")
def test_the_limit_takes_the_low_rank_path_too():
    lim = jg.limit(jg.NormalizedConv(identity), gaussian_model(2), identity)
    x = np.random.default_rng(0).random((20000, 2))
    np.testing.assert_allclose(lim(x) + lim(1 - x), 1, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["normalized", "max"])
@pytest.mark.parametrize("self_loops", [False, True])
def test_blocks_equal_tiles_for_any_features(kind, self_loops):
    net, table = make_net([kind], 2), np.array([[0.9, 0, 0.2], [0, 0.5, 1], [0.2, 1, 0]])
    model = jg.block_model(table, [10, 5, 1], self_loops=self_loops)
    both = jax.jit(jax.value_and_grad(lambda z, graph: jnp.sum(jnp.arange(12)[:, None] * net(graph, z))))
    for seed in range(20):  # Some of these graphs have an empty block, or a block of one node.
        graph, z = model.sample(jax.random.key(seed), 12), np.random.default_rng(seed).normal(size=(12, 2))
        for a, b in zip(both(z, graph), both(z, graph.to_dense()), strict=True):
            np.testing.assert_allclose(a, b, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FOUR)
def test_the_mae_of_a_million_node_block_model(kind):
    model = jg.block_model([[0.9, 0.2], [0.2, 0.6]])
    lim = jg.limit(make_net([kind] * 2, 1), model, identity)
    assert jg.mae(lim, model.sample(jax.random.key(0), 10**6)) < (1e-15 if kind == "max" else 5e-3)
