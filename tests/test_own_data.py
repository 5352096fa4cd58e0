"""A user's own graph, in every form, and its subgraphs."""

import jax
import networkx as nx
import numpy as np
import pytest
import scipy.sparse
from support import make_net, numpy_net

import jgnnlimit as jg

RNG = np.random.default_rng(0)
UPPER = np.triu(RNG.random((40, 40)) * (RNG.random((40, 40)) < 0.3), 1)
ADJACENCY, FEATURES = UPPER + UPPER.T, RNG.normal(size=(40, 2))


def matrix(*arguments, **options):
    return np.asarray(jg.as_graph(*arguments, **options).to_dense().weights)


def test_every_form_gives_the_same_graph():
    named = nx.relabel_nodes(nx.from_numpy_array(ADJACENCY), lambda k: f"node {39 - k}")
    for form in (
        ADJACENCY,
        ADJACENCY.tolist(),
        scipy.sparse.csr_array(ADJACENCY),
        scipy.sparse.coo_matrix(ADJACENCY),
        named,
    ):
        np.testing.assert_array_equal(matrix(form), ADJACENCY)
    index = RNG.permutation(np.argwhere(ADJACENCY)).T
    np.testing.assert_array_equal(matrix(edge_index=index, edge_weight=ADJACENCY[*index], size=40), ADJACENCY)


@pytest.mark.parametrize(
    ("edges", "option", "choices"),
    [
        (
            [(0, 1, 0.2), (0, 1, 0.3), (1, 0, 0.3), (1, 0, 0.2)],
            "duplicates",
            {"sum": [0, 0.5, 0.5, 0], "max": [0, 0.3, 0.3, 0]},
        ),
        (
            [(0, 0, 0.5), (0, 1, 1), (1, 0, 1)],
            "self_loops",
            {"keep": [0.5, 1, 1, 0], "drop": [0, 1, 1, 0], "add": [0.5, 1, 1, 1]},
        ),
        ([(0, 1, 0.5)], "directed", {"keep": [0, 0, 0.5, 0], "symmetrize": [0, 0.5, 0.5, 0]}),
        ([(0, 1, 4), (1, 0, 4)], "large_weights", {"keep": [0, 4, 4, 0], "rescale": [0, 1, 1, 0]}),
    ],
)
def test_nothing_is_changed_silently(edges, option, choices):
    data = {"edge_index": np.array(edges)[:, :2].T.astype(int), "edge_weight": np.array(edges)[:, 2]}
    with pytest.raises(ValueError, match=f'pass {option}="'):
        jg.as_graph(**data)
    for choice, expected in choices.items():
        np.testing.assert_allclose(matrix(**data, **{option: choice}).ravel(), expected)


def test_a_study_compares_induced_subgraphs_with_the_whole():
    kinds, key, model = ["symmetric", "gat", "max"], jax.random.key(0), jg.SubgraphModel(ADJACENCY)
    net = make_net(kinds, 2)
    whole = numpy_net(kinds, net, ADJACENCY, ADJACENCY > 0, FEATURES)
    with pytest.warns(UserWarning, match="exact to rounding at n = 40"):
        study = jg.convergence_study(jg.limit(net, model, FEATURES), key, sizes=[15, 40], repeats=3)
    for repeat in range(3):
        nodes = np.asarray(model.sample(jax.random.fold_in(jax.random.fold_in(key, 15), repeat), 15).latents[:, 0])
        part = ADJACENCY[np.ix_(nodes, nodes)]
        assert len(set(nodes)) == 15
        expected = np.abs(numpy_net(kinds, net, part, part > 0, FEATURES[nodes]) - whole[nodes]).max()
        np.testing.assert_allclose(study.mae[0, repeat], expected, atol=1e-12)
    with pytest.raises(ValueError, match="at most the graph's 40 nodes"):
        model.sample(key, 41)


@pytest.mark.usefixtures("float32")
def test_large_graphs_need_little_memory():
    net, model = (
        make_net(["conv", "gat", "max"], 3, 4),
        jg.RandomGraphModel(jg.GaussianKernel(), jg.Uniform(3), edges=jg.Bernoulli(0.1)),
    )
    graph = model.sample(jax.random.key(0), 50_000)
    compiled = jax.jit(lambda graph: net(graph, graph.latents)).lower(graph).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 5e8
