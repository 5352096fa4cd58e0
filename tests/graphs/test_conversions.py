"""Features and points on their way in, and graphs on their way out."""

import jax
import numpy as np
import pandas
import pytest
import scipy.sparse
from support import gaussian_model, gram, identity

import jgnnlimit as jg

PAIR = jg.DenseGraph(np.ones((2, 2)))
KEY = jax.random.key(3)
pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize("form", ["scipy", "pandas", "torch"])
def test_features_as_users_hold_them(form):
    z = np.array([[0.0, 1.0], [2.0, 0.0]])
    if form == "torch":
        held = pytest.importorskip("torch").tensor(z, requires_grad=True)
    else:
        held = scipy.sparse.csr_array(z) if form == "scipy" else pandas.DataFrame(z).astype({0: int, 1: bool})
    np.testing.assert_array_equal(jg.Conv(identity)(PAIR, held), z[::-1])


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize(
    "build",
    [
        lambda t: jg.LatentGraph(jg.GaussianKernel(10.0), t),
        lambda t: jg.LatentGraph(jg.GaussianKernel(10.0), t + 1e6 * np.arange(50)[:, None]),
        jg.Discrete,
        lambda t: jg.Box(t.min(0), t.max(0)),
    ],
)
def test_timestamps_that_float32_blurs(build):
    with pytest.raises(ValueError, match="float64"):
        build(1.7e9 + 100 * np.random.default_rng(0).random((50, 1)))


@pytest.mark.usefixtures("float32")
def test_float32_may_not_merge_ids_but_may_round_a_constant():
    graph, ids = jg.DenseGraph(np.ones((3, 3))), np.array([[0], [2**24], [2**24 + 1]])
    with pytest.raises(ValueError, match="float64.*cast them to float32"):
        jg.MaxConv(identity)(graph, ids)
    np.testing.assert_array_equal(jg.MaxConv(identity)(graph, ids.astype("float32")), 2**24)
    np.testing.assert_allclose(jg.MaxConv(identity)(graph, np.array([[0.3], [0.1 + 0.2], [0.3]])), 0.3, rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "edges", [None, jg.Bernoulli(0.5), jg.Bernoulli(0.5, sparse=True)], ids=["weighted", "drawn", "listed"]
)
def test_a_sampled_graph_for_scipy_and_pyg(edges):
    graph = gaussian_model(2, edges=edges).sample(KEY, 30)
    expected = gram(graph.latents, graph.latents) - np.eye(30) if edges is None else graph.to_dense().mask
    np.testing.assert_allclose(graph.to_scipy().toarray(), expected, atol=1e-12)
    listed = graph.to_edge_index()
    np.testing.assert_array_equal(listed.edge_index[::-1].T, np.argwhere(expected))
    np.testing.assert_allclose(listed.edge_weight, np.asarray(expected)[np.asarray(expected) != 0])


@pytest.mark.parametrize(("edges", "count"), [(None, r"1e\+12"), (jg.Bernoulli(0.5), r"5e\+11")])
def test_a_million_dense_nodes_are_not_exported(edges, count):
    graph = jg.block_model(1.0, edges=edges).sample(KEY, 10**6)
    for export in graph.to_scipy, graph.to_edge_index:
        with pytest.raises(ValueError, match=f"about {count} edges"):
            export()
