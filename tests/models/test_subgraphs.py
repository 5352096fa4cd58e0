"""Random induced subgraphs of one graph."""

import itertools

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
import scipy.stats
from support import graph_of, identity, make_net, numpy_net

import jgnnlimit as jg

RNG = np.random.default_rng(0)
UPPER = np.triu(RNG.random((40, 40)) * (RNG.random((40, 40)) < 0.3), 1)
ADJACENCY = UPPER + UPPER.T
FEATURES = RNG.normal(size=(40, 2))
pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.usefixtures("quick_compilation")]
KEY = jax.random.key(0)


@pytest.mark.slow
def test_a_study_compares_induced_subgraphs_with_the_whole():
    kinds, key, model = ["symmetric", "gat", "max"], jax.random.key(0), jg.SubgraphModel(ADJACENCY)
    net = make_net(kinds, 2)
    whole = numpy_net(kinds, net, ADJACENCY, ADJACENCY > 0, FEATURES)
    with pytest.warns(UserWarning, match="exact to rounding at n = 40"):
        study = jg.convergence_study(jg.limit(net, model, FEATURES), key, sizes=[15, 40], repeats=3)
    for repeat in range(3):
        nodes = np.asarray(graph_of(model, key, 15, repeat).latents[:, 0])
        part = ADJACENCY[np.ix_(nodes, nodes)]
        assert len(set(nodes)) == 15
        expected = np.abs(numpy_net(kinds, net, part, part > 0, FEATURES[nodes]) - whole[nodes]).max()
        np.testing.assert_allclose(study.mae[0, repeat], expected, atol=1e-12)
    with pytest.raises(ValueError, match="at most the graph's 40 nodes"):
        model.sample(key, 41)


def test_every_ordered_choice_of_nodes_is_equally_likely():
    model = jg.SubgraphModel(1 - np.eye(5))
    nodes = jax.vmap(lambda key: model.sample(key, 3).latents[:, 0])(jax.random.split(KEY, 12_000))
    choices, counts = np.unique(nodes, axis=0, return_counts=True)
    assert choices.tolist() == [list(choice) for choice in itertools.permutations(range(5), 3)]
    assert scipy.stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.slow
def test_small_subgraphs_keep_every_edge_of_hubs():
    whole = nx.barabasi_albert_graph(5000, 3, seed=0)
    whole.add_edges_from((hub, node) for hub in range(4990, 5000) for node in range(0, 4990, 9))
    whole.add_nodes_from(range(5000, 5100))
    weights = nx.to_scipy_sparse_array(whole, dtype=float)
    weights.data = RNG.random(weights.nnz)
    model = jg.SubgraphModel(jg.as_graph(weights, directed="keep", flow="column_to_row"))
    for key in jax.random.split(jax.random.key(0), 20):
        graph = model.sample(key, 150)
        nodes = np.asarray(graph.latents[:, 0])
        np.testing.assert_array_equal(graph.to_dense().weights, weights[nodes][:, nodes].toarray())
    assert len(graph.senders) < weights.nnz / 2
    part = jg.SubgraphModel(graph).sample(key, 100)  # Its edges are unsorted, and padded.
    nodes = nodes[part.latents[:, 0]]
    np.testing.assert_array_equal(part.to_dense().weights, weights[nodes][:, nodes].toarray())


def test_the_padding_of_a_subgraph_sends_no_nan():
    net, model = jg.MPGNN([jg.Conv(identity), jg.Conv(lambda z: z / z)]), jg.SubgraphModel(1 - np.eye(8))
    padded = model.draw(KEY, 8, jnp.int32(4), None)
    np.testing.assert_allclose(net(padded, np.ones((8, 1)))[:4], 1)
