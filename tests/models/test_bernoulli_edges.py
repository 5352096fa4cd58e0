"""Bernoulli edges, drawn pair by pair or as a list."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from support import gaussian_model, gram, identity, make_net, numpy_net

import jgnnlimit as jg
from jgnnlimit._models.sparse_bernoulli import draw_sparse
from jgnnlimit._reductions.latent import _probability

KEY = jax.random.key(0)


@pytest.mark.usefixtures("float32")
def test_bernoulli_edges_are_symmetric_independent_and_fixed(set_tiles):
    graph = jg.block_model(0.6, edges=jg.Bernoulli(0.5)).sample(jax.random.key(0), 1000)
    mask = np.asarray(graph.to_dense().mask)
    assert (mask == mask.T).all()
    assert not mask.diagonal().any()
    assert abs(mask.sum() / 999000 - 0.3) < 0.002
    # Independent edges give a semicircle of radius 2 sqrt(n p (1 - p)); structure would stand out of it.
    assert np.abs(np.linalg.eigvalsh(mask - 0.3)).max() < 1.04 * 2 * np.sqrt(1000 * 0.21)
    z = np.random.default_rng(0).normal(size=(1000, 1))
    for tile in 37, 256:
        set_tiles(tile, tile)
        np.testing.assert_allclose(jg.Conv(identity)(graph, z), mask @ z / mask.sum(1, keepdims=True), atol=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
def test_large_graphs_need_little_memory():
    net, model = (
        make_net(["conv", "gat", "max"], 3, 4),
        jg.RandomGraphModel(jg.GaussianKernel(), jg.Uniform(3), edges=jg.Bernoulli(0.1)),
    )
    graph = model.sample(jax.random.key(0), 50_000)
    compiled = jax.jit(lambda graph: net(graph, graph.latents)).lower(graph).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 5e8


def edges_of(graph):
    used = np.asarray(graph.receivers) < graph.size
    return np.asarray(graph.senders)[used], np.asarray(graph.receivers)[used]


@pytest.mark.slow
@pytest.mark.parametrize(("n", "loops"), [(4, False), (5, True)])
def test_the_law_of_the_whole_graph_is_that_of_independent_edges(n, loops):
    points = np.linspace(0, 1, n)[:, None]
    options = {"largest_chance": 0.7, "self_loops": loops, "noise": None, "count": None}

    def mask(key):
        return draw_sparse(key, jg.GaussianKernel(1.5), jnp.array(points), jnp.array(0.7), **options).to_dense().mask

    masks = np.asarray(jax.jit(jax.vmap(mask))(jax.random.split(KEY, 100_000)))
    assert (masks == masks.mT).all() and (masks.diagonal(0, 1, 2) == loops).all()
    pairs = np.triu_indices(n, 1)
    chances, bits = 0.7 * gram(points, points, 1.5)[pairs], 1 << np.arange(len(pairs[0]))
    law = np.where(np.arange(2 * bits[-1])[:, None] & bits, chances, 1 - chances).prod(1)
    assert scipy.stats.chisquare(np.bincount(masks[:, *pairs] @ bits, minlength=len(law)), 100_000 * law).pvalue > 1e-4


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
def test_a_large_block_model_has_its_densities_and_degrees():
    n, table = 200_001, np.array([[8, 1], [1, 0]]) / 200_001
    graph = jg.block_model(table, edges=jg.Bernoulli(sparse=True)).sample(KEY, n)
    (senders, receivers), blocks = edges_of(graph), np.asarray(graph.latents[:, 0], int)
    assert len(graph.senders) < 10 * n and (senders != receivers).all()
    assert len(np.unique(senders.astype("int64") * n + receivers)) == len(senders)
    counts = np.bincount(2 * blocks[senders] + blocks[receivers], minlength=4)
    expected = (table * np.outer(*[np.bincount(blocks)] * 2)).ravel()
    assert (np.abs(counts - expected) <= 5 * np.sqrt(2 * expected)).all()
    degrees = np.bincount(receivers, minlength=n)[blocks == 0]
    assert degrees.var() == pytest.approx(degrees.mean(), rel=0.03)  # Poisson.
    assert scipy.stats.kstest((receivers - senders)[::2] % n / (n // 2), "uniform").pvalue > 1e-4


@pytest.mark.slow
def test_a_draw_is_the_same_under_jit_and_vmap():
    def edges(table, key):
        return jg.block_model(table, edges=jg.Bernoulli(0.5, sparse=True)).sample(key, 30).to_dense().mask

    table, keys = jnp.array([[0.3, 0.1], [0.1, 0.2]]), jax.random.split(KEY)
    np.testing.assert_array_equal(jax.jit(jax.vmap(edges, (None, 0)))(table, keys), [edges(table, k) for k in keys])
    model = jg.block_model(1.0, edges=jg.Bernoulli(mean_degree=3))
    with jax.enable_x64(False):  # Here the sparsity is a constant to the compiler, and the gaps between edges are long.
        compiled, eager = jax.jit(lambda key: model.sample(key, 20_000))(KEY), model.sample(KEY, 20_000)
    np.testing.assert_array_equal(compiled.senders, eager.senders)


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("within", [1e-3, 1e-2], ids=["listed", "on tiles"])
def test_a_probability_far_below_the_resolution_of_float32_gives_no_edge(within):
    graph = jg.block_model([[within, 1e-12], [1e-12, within]], edges=jg.Bernoulli()).sample(KEY, 20_000)
    blocks = np.eye(2)[np.asarray(graph.latents[:, 0], int)]
    assert not (jg.SumConv(identity)(graph, blocks) * (1 - blocks)).any()


@pytest.mark.parametrize(
    ("table", "edges"),
    [
        (1.0, jg.Bernoulli(3e-5)),
        (1.0, jg.Bernoulli(np.array(3e-5))),
        (0.5, jg.Bernoulli(lambda n: 60 / jnp.float32(n))),
        (1.0, jg.Bernoulli(mean_degree=30)),
        (3e-5, jg.Bernoulli()),
    ],
)
def test_a_large_graph_with_few_edges_is_a_list_of_them(table, edges):
    model = jg.block_model(table, edges=edges)
    assert 3e7 < len(jax.eval_shape(lambda key: model.sample(key, 10**6), KEY).senders) < 3.3e7


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
def test_a_list_that_was_not_asked_for_serves_all_that_tiles_do():
    model, n = jg.block_model([[4e-3, 1e-3], [1e-3, 2e-3]], edges=jg.Bernoulli(0.5)), 8200
    key = jax.random.fold_in(jax.random.fold_in(KEY, n), 0)
    graph, lim = model.sample(key, n), jg.limit(jg.Conv(identity), model, identity)
    matrix, z = graph.to_scipy(), np.asarray(graph.latents)
    assert len(graph.senders) < 30 * n
    total = jg.Aggregation(lambda own, others, weights, mask: (mask * weights) @ others)
    np.testing.assert_array_equal(total(graph.shard(), z), matrix @ z)
    np.testing.assert_array_equal(jg.View(total, "loops")(graph, z), matrix @ z + z)
    np.testing.assert_array_equal(jax.vmap(lambda key: model.sample(key, n).senders)(key[None])[0], graph.senders)
    study = jg.convergence_study(lim, KEY, sizes=[n], repeats=1)
    assert study.mean_degrees[0] == pytest.approx(matrix.nnz / n)
    assert study.mae[0, 0] == pytest.approx(float(jg.mae(lim, graph)))


def test_a_traced_sparsity_draws_its_edges_or_gives_nan():
    @jax.jit
    def degree(sparsity):
        graph = jg.block_model(0.5, edges=jg.Bernoulli(sparsity)).sample(KEY, 300)
        return jg.SumConv(jnp.ones_like)(graph, graph.latents).mean()

    assert degree(0.2) == pytest.approx(29.9, rel=0.05) and np.isnan(degree(3.0))


def test_graph_and_limit_clip_a_kernel_alike_where_no_check_sees_it():
    points = jg.Discrete([[0.5], [3.0]])

    @jax.jit
    def means(factor):
        model = jg.RandomGraphModel(lambda x, y: factor * x @ y, points, edges=jg.Bernoulli(0.3))
        graph = model.sample(KEY, 2000)
        on_graph = jg.Conv(identity)(graph, graph.latents).mean()
        return on_graph, jg.limit(jg.Conv(identity), model, identity).readout("mean")[0]

    on_graph, in_the_limit = map(float, means(1.0))
    assert in_the_limit == pytest.approx((2.5 + 1.75) / 2)  # W is 1/4 between the small points, and else 1.
    assert on_graph == pytest.approx(in_the_limit, abs=0.05)


def test_a_graph_rebuilt_from_its_matrix_has_the_sparsity_of_the_model():
    layer, model = jg.View(jg.Conv(jnp.ones_like), "all_pairs"), jg.block_model(0.5, edges=jg.Bernoulli(0.3))
    lim, graph = jg.limit(layer, model, identity), model.sample(KEY, 50)
    matrix = graph.to_scipy().toarray()
    for rebuilt in jg.as_graph(matrix, latents=graph.latents), jg.DenseGraph(matrix, latents=graph.latents):
        assert jg.mae(lim, rebuilt) == pytest.approx(np.abs(matrix.sum(1) / 49 / 0.3 - 0.5).max())
    assert jg.mae(lim, jg.block_model(0.5).sample(KEY, 50).to_dense()) < 1e-12  # Its weights are W itself.


def test_certain_and_impossible_edges():
    for chance, count in (1.0, 30), (0.0, 0):
        graph = jg.block_model(chance, edges=jg.Bernoulli(sparse=True)).sample(KEY, 6)
        assert len(set(zip(*edges_of(graph), strict=True))) == len(edges_of(graph)[0]) == count
        assert (graph.weights == 1).all()


@pytest.mark.slow
def test_the_room_changes_no_edge_and_too_little_gives_nan():
    def draw(bound):
        options = {"largest_chance": bound, "self_loops": False, "noise": None, "count": None}
        return jax.jit(lambda: draw_sparse(KEY, jg.GaussianKernel(), jnp.zeros((99, 1)), jnp.array(0.3), **options))()

    np.testing.assert_array_equal(edges_of(draw(0.3)), edges_of(draw(1.0)))
    assert np.isnan(draw(0.1).weights).all()
    with pytest.raises(ValueError, match="stops at 2\\^30.*sparse=False"):
        gaussian_model(1, edges=jg.Bernoulli(sparse=True)).sample(KEY, 10**6)
    with pytest.raises(TypeError, match="sparsity sets a shape"):
        jax.jit(lambda sparsity: jg.Bernoulli(sparsity, sparse=True))(0.5)


@pytest.mark.slow
def test_a_study_of_sparse_draws_has_the_same_limit_and_latents():
    plain, listed = (
        gaussian_model(1, edges=jg.Bernoulli(lambda n: jnp.log(n) / n**0.5, sparse=on)) for on in (False, True)
    )
    net, key = make_net(["conv"], 1), jax.random.fold_in(jax.random.fold_in(KEY, 256), 1)
    study = jg.convergence_study(jg.limit(net, listed, identity, resolution=-3), KEY, sizes=[256], repeats=2)
    graph = listed.sample(key, 256)
    np.testing.assert_array_equal(graph.latents, plain.sample(key, 256).latents)
    mask, x = np.asarray(graph.to_dense().mask), np.asarray(graph.latents)
    gaps = numpy_net(["conv"], net, 1.0 * mask, mask, x) - jg.limit(net, plain, identity, resolution=-3)(x)
    np.testing.assert_allclose(study.mae[0, 1], np.abs(gaps).max(), rtol=1e-9)


def test_a_weight_outside_the_unit_interval_is_clipped_to_a_probability():
    weights = jnp.array([-1e30, 0, 0.3, 1, 1.7, 1e30, np.inf, np.nan])
    np.testing.assert_array_equal(_probability(weights), np.clip(weights, 0, 1))
    assert jax.vmap(jax.grad(_probability))(weights[:-1]).tolist() == [0, 1, 1, 1, 0, 0, 0]
