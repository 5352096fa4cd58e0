"""A user's own graph, in every form."""

import importlib.util

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pandas
import pytest
import scipy.sparse
from support import FLAT, identity

import jgnnlimit as jg

RNG = np.random.default_rng(0)
UPPER = np.triu(RNG.random((40, 40)) * (RNG.random((40, 40)) < 0.3), 1)
ADJACENCY = UPPER + UPPER.T
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Sparse")  # PyTorch warns of its sparse tensors.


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
    with pytest.raises(ValueError, match=f', {option}="'):
        jg.as_graph(**data)
    for choice, expected in choices.items():
        np.testing.assert_allclose(matrix(**data, **{option: choice}).ravel(), expected)


PATH = np.array([[0, 0.1, 0, 0], [0.1, 0, 0.9, 0], [0, 0.9, 0, 0.2], [0, 0, 0.2, 0]])


def test_weights_under_another_name():
    graph = nx.from_numpy_array(PATH, edge_attr="strength")
    with pytest.raises(ValueError, match="weight='strength'"):
        jg.as_graph(graph)
    np.testing.assert_array_equal(matrix(graph, weight="strength"), PATH)
    for form in graph, nx.from_numpy_array(PATH), PATH:
        np.testing.assert_array_equal(matrix(form, weight=None), PATH > 0)
    with pytest.raises(ValueError, match="no edge has the attribute 'strenght'.*'strength'"):
        jg.as_graph(graph, weight="strenght")
    graph.add_edge(0, 3)
    with pytest.raises(ValueError, match="1 of the 4 edges have no 'strength'"):
        jg.as_graph(graph, weight="strength")


@pytest.mark.slow
def test_pytorch_geometric_in_every_form():
    pyg, torch = pytest.importorskip("torch_geometric"), pytest.importorskip("torch")
    directed = np.triu(PATH)  # Entry [i, j] is an edge from i to j.
    data = pyg.utils.from_networkx(nx.from_numpy_array(directed, create_using=nx.DiGraph))
    with pytest.raises(ValueError, match="weight='weight'"):
        jg.as_graph(data, directed="keep")
    data.weight.requires_grad_()
    np.testing.assert_allclose(matrix(data, weight="weight", directed="keep"), directed.T, rtol=1e-6)
    data = pyg.transforms.ToSparseTensor("weight")(data.detach())
    assert data.edge_index is None
    np.testing.assert_allclose(matrix(data, directed="keep"), directed.T, rtol=1e-6)
    np.testing.assert_allclose(matrix(data.adj_t, directed="keep", flow="column_to_row"), directed.T, rtol=1e-6)
    np.testing.assert_array_equal(matrix(torch.tensor(PATH, requires_grad=True)), PATH)


def test_a_table_is_aligned_by_its_labels(tmp_path):
    for labels in [0, 1, 2, 3], ["d", "a", "c", "b"], [1033, 35, 40, 7]:
        table = pandas.DataFrame(PATH, labels, labels).iloc[:, [2, 0, 3, 1]]
        table.to_csv(tmp_path / "graph.csv")
        for form in table, pandas.read_csv(tmp_path / "graph.csv", index_col=0):
            np.testing.assert_array_equal(matrix(form), PATH)
            assert jg.as_graph(form).nodes.tolist() == labels
    assert jg.as_graph(pandas.DataFrame(PATH, columns=list("abcd"))).nodes.tolist() == list("abcd")
    for header in "ABCD", "abcc":
        with pytest.raises(ValueError, match="labels do not match, or repeat"):
            jg.as_graph(pandas.DataFrame(PATH, list("abcd"), list(header)))


@pytest.mark.parametrize("label", [int, str, lambda k: k + 1], ids=["numbers", "text", "from one"])
def test_numbered_nodes_out_of_order(label):
    graph, order = nx.Graph(), [label(k) for k in range(40)]
    graph.add_weighted_edges_from((label(i), label(j), UPPER[i, j]) for i, j in np.argwhere(UPPER).tolist())
    with pytest.raises(ValueError, match="out of order"):
        jg.as_graph(graph)
    for nodes in "sorted", order, np.array(order):
        np.testing.assert_array_equal(matrix(graph, nodes=nodes), ADJACENCY)
    np.testing.assert_array_equal(matrix(graph, nodes=order[::-1]), ADJACENCY[::-1, ::-1])
    for nodes, cause in (order[1:], "lacks 1"), ([*order, "x"], "such as 'x'"), (order * 2, "more than once"):
        with pytest.raises(ValueError, match=cause):
            jg.as_graph(graph, nodes=nodes)


def test_raw_ids_are_noticed_and_can_be_relabelled():
    ids, index = np.array([35, 1033, 40, 90_000]), np.argwhere(PATH).T
    with pytest.raises(ValueError, match='only 4 nodes.* 90,001.*nodes="sorted"'):
        jg.as_graph(edge_index=ids[index])
    assert jg.as_graph(edge_index=ids[index], size=90_001).size == 90_001
    assert jg.as_graph(edge_index=ids[index] * 10**12, nodes="sorted").nodes.tolist() == sorted(ids * 10**12)
    for labels in np.append(ids, 7), np.array(list("dacbe")):  # The last node is isolated.
        np.testing.assert_array_equal(
            matrix(edge_index=labels[index], edge_weight=PATH[*index], nodes=labels), np.pad(PATH, (0, 1))
        )


def test_ids_that_their_type_cannot_tell_apart_are_refused():
    ids = np.array([[2**24, 2**24 + 1], [1, 2]])
    assert jg.as_graph(edge_index=ids.astype(float), nodes="sorted", directed="keep").size == 4
    with pytest.raises(ValueError, match="too large for float32"):
        jg.as_graph(edge_index=ids.astype("float32"), nodes="sorted", directed="keep")


def test_advice_names_the_function_that_takes_the_option():
    for build in jg.SubgraphModel, jg.NeighborSampling:
        with pytest.raises(ValueError, match=r'as_graph\(..., self_loops="keep"\)'):
            build(np.ones((3, 3)))


@pytest.mark.parametrize("library", ["jax", "torch"])
def test_weights_in_bfloat16(library):
    def short(values):
        if library == "jax":
            return jnp.asarray(values, "bfloat16")
        return pytest.importorskip("torch").tensor(values).bfloat16()

    weights = np.round(8 * PATH) / 8
    index = np.argwhere(weights).T
    np.testing.assert_array_equal(matrix(short(weights)), weights)
    np.testing.assert_array_equal(matrix(edge_index=index, edge_weight=short(weights[*index])), weights)


def test_labels_follow_their_nodes_and_stay_out_of_jit():
    first, second = (jg.as_graph(nx.path_graph(labels)) for labels in ("abc", [(0, 1), (0, 2), (5, 5)]))
    assert first.relabel([2, 0, 1]).nodes.tolist() == ["b", "c", "a"] and second.nodes[2] == (5, 5)
    assert jg.SubgraphModel(first).graph.nodes.tolist() == ["a", "b", "c"]
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert jax.jit(lambda graph: graph)(second).nodes is None


def test_the_direction_of_a_matrix_is_a_choice():
    graph = nx.DiGraph([(0, 1), (1, 2)])
    own = nx.to_numpy_array(graph)
    np.testing.assert_array_equal(matrix(own, directed="keep", flow="row_to_column"), matrix(graph, directed="keep"))
    np.testing.assert_array_equal(matrix(own, directed="keep", flow="column_to_row"), own)
    with pytest.raises(ValueError, match="flow="):
        jg.as_graph(own, directed="keep")
    np.testing.assert_array_equal(matrix(own, directed="symmetrize"), own + own.T)


def test_all_problems_come_in_one_error():
    edges = {"edge_index": [[0, 0, 1, 2], [1, 1, 1, 0]], "edge_weight": [0.6, 0.6, 1, -1]}
    causes = r"negative.*duplicates=.*self_loops=.*directed=.*\(1, if duplicates are summed\); .*large_weights="
    with pytest.raises(ValueError, match=causes):
        jg.as_graph(**edges)


def sparse_matrices(rows, columns, values, shape):
    """The same stored entries in each sparse container that is installed."""
    yield scipy.sparse.coo_array((values, (rows, columns)), shape)
    starts = np.searchsorted(rows, np.arange(shape[0] + 1))
    yield scipy.sparse.csr_array((values, columns, starts), shape)
    if importlib.util.find_spec("torch_geometric"):
        import torch
        from torch_geometric.data import Data

        coo = torch.sparse_coo_tensor([rows, columns], values, shape, dtype=torch.float64)
        yield from (coo, torch.sparse_csr_tensor(starts, columns, values, shape, dtype=torch.float64))
        yield Data(x=torch.ones(shape[0], 1), adj_t=coo)


def test_an_entry_that_is_stored_twice_needs_a_choice():
    for form in sparse_matrices([0, 0, 1, 1], [1, 1, 0, 0], [0.2, 0.3, 0.3, 0.2], (2, 2)):
        with pytest.raises(ValueError, match=r"duplicate edges \(2\)"):
            jg.as_graph(form)
        assert matrix(form, duplicates="max")[0, 1] == 0.3 and matrix(form, duplicates="sum")[0, 1] == 0.5


def test_a_matrix_that_is_not_square_is_refused():
    for form in np.ones((3, 6)), pandas.DataFrame(np.ones((6, 2))), *sparse_matrices([0, 1], [5, 0], [1, 1], (3, 6)):
        with pytest.raises(ValueError, match="square matrix.*got shape"):
            jg.as_graph(form, directed="keep")


def test_a_stored_zero_is_no_edge_in_a_matrix_and_a_neighbour_in_data():
    for form in sparse_matrices([0, 1, 1, 2], [1, 0, 2, 1], [0.0, 0.0, 0.5, 0.5], (3, 3)):
        assert len(jg.as_graph(form).senders) == (4 if hasattr(form, "adj_t") else 2)
    cleared = scipy.sparse.csr_array(PATH + np.eye(4))
    cleared.setdiag(0)
    np.testing.assert_array_equal(matrix(cleared, weight=None), PATH > 0)


def test_a_masked_entry_is_no_edge():
    np.testing.assert_array_equal(matrix(np.ma.masked_less(PATH, 0.15)), PATH * (PATH > 0.15))


@pytest.mark.parametrize("nodes", [None, "sorted"])
def test_a_blank_is_no_node_and_no_weight(nodes):
    table = pandas.DataFrame({"source": [10, 20, 30], "target": [20, 30, None]})
    indices = [table.T, table.astype("Int64").T, np.ma.masked_equal([[1, 2], [2, -1]], -1)]
    indices += [[["a", "b"], ["b", blank]] for blank in (np.nan, None, "", pandas.NA)]
    forms = [{"edge_index": index} for index in indices] + [{"graph": nx.from_pandas_edgelist(table)}]
    forms += [{"graph": pandas.DataFrame(PATH, *[[1, 2, 3, np.nan]] * 2)}]
    for blank in [1, np.nan], [1, None], np.ma.masked_equal([1, 2], 2), pandas.array([1, None], "Int64"):
        forms.append({"edge_index": [[0, 1], [1, 0]], "edge_weight": blank})
    forms += [{"graph": pandas.DataFrame(PATH).replace(0, np.nan)}, {"graph": nx.Graph([(0, 1, {"weight": None})])}]
    forms += [{"graph": np.where(PATH, PATH, np.nan), "weight": None}]
    for form in forms:
        with pytest.raises(ValueError, match="blank"):
            jg.as_graph(**form, nodes=nodes, directed="symmetrize")


@pytest.mark.parametrize("labels", [[0, 1, 2, 3], list("abcd")])
@pytest.mark.parametrize(
    "ends",
    [([0, 1, 2], [1, 2, 3]), ([0, 1, 1], [1, 2, 3]), ([0, 1, 2, 3], [1, 0, 0, 0]), ([0, 1, 2], [1, 0, 3])],
    ids=["square", "oblong", "fewer columns", "last label differs"],
)
def test_a_crosstab_is_aligned_by_its_labels(labels, ends):
    table, expected = pandas.crosstab(*(pandas.Series(np.array(labels)[end]) for end in ends)), np.zeros((4, 4))
    expected[ends] = 1
    np.testing.assert_array_equal(matrix(table, directed="keep", flow="row_to_column"), expected.T)
    assert jg.as_graph(table, directed="symmetrize").nodes.tolist() == labels


def test_a_table_without_row_labels_is_read_by_position():
    table = pandas.DataFrame(PATH, columns=["1", "2", "3", "4"])
    np.testing.assert_array_equal(matrix(table), PATH)


def pyg_data(**fields):
    pyg, torch = pytest.importorskip("torch_geometric"), pytest.importorskip("torch")
    fields = {"x": np.ones((4, 1)), "edge_index": np.argwhere(PATH).T} | fields
    return pyg.data.Data(**{name: torch.tensor(value) for name, value in fields.items()})


@pytest.mark.parametrize("layout", [None, "sparse_coo", "sparse_csr"])
def test_attributes_are_read_alike_beside_edge_index_and_adj_t(layout):
    pyg, torch = pytest.importorskip("torch_geometric"), pytest.importorskip("torch")
    convert = pyg.transforms.ToSparseTensor(layout=getattr(torch, layout)) if layout else identity
    weights = PATH * np.array([[1], [0.5], [0.3], [0.7]])  # Entry [i, j] is an edge from i to j.
    with pytest.raises(ValueError, match="weight='edge_attr'.*None"):
        jg.as_graph(data := convert(pyg_data(edge_attr=weights[PATH > 0])))
    np.testing.assert_array_equal(matrix(data, weight="edge_attr", directed="keep"), weights.T)
    np.testing.assert_array_equal(matrix(data, weight=None), PATH > 0)
    with pytest.raises(ValueError, match="weight='strength'"):
        jg.as_graph(convert(pyg_data(strength=weights[PATH > 0])))


def test_a_heterogeneous_graph_is_named():
    data = pyg_data().to_heterogeneous(node_type_names=["user"], edge_type_names=[("user", "to", "user")])
    with pytest.raises(ValueError, match="HeteroData.*to_homogeneous"):
        jg.as_graph(data)
    np.testing.assert_array_equal(matrix(data.to_homogeneous(add_edge_type=False)), PATH > 0)


POINTS = np.array([[0.1, 0.2], [0.9, 0.4], [0.5, 0.5], [0.3, 0.8]])


@pytest.mark.usefixtures("quick_compilation")
def test_the_mae_of_ones_own_cloud():
    lim = jg.limit(jg.NormalizedConv(identity), FLAT.replace(distribution=jg.Uniform(2)), identity, resolution=-3)
    expected = np.abs(PATH @ POINTS / PATH.sum(1, keepdims=True) - 0.5).max()
    np.testing.assert_allclose(jg.mae(lim, jg.as_graph(PATH, latents=POINTS)), expected)
    with pytest.raises(ValueError, match="latents must have 4 rows"):
        jg.as_graph(PATH, latents=POINTS[:3])


def test_positions_are_the_default_latents_and_follow_their_nodes():
    data, order = pyg_data(pos=POINTS), [2, 0, 3, 1]
    np.testing.assert_array_equal(jg.as_graph(data).latents, POINTS)
    np.testing.assert_array_equal(jg.as_graph(data, nodes=order).latents, POINTS[order])
    np.testing.assert_array_equal(jg.as_graph(data, nodes=order, latents=2 * POINTS).latents, 2 * POINTS)
    np.testing.assert_array_equal(jg.as_graph(pyg_data(pos=POINTS[:, 0])).latents, POINTS[:, :1])
    with pytest.raises(ValueError, match="pos must be finite.*latents="):
        jg.as_graph(pyg_data(pos=np.nan * POINTS))


@pytest.mark.usefixtures("quick_compilation")
def test_subgraphs_know_a_node_by_its_number_whatever_its_position():
    data = pyg_data(pos=np.array([[3.0], [2], [0], [1]]))  # These could pass for numbers.
    lim, whole = jg.limit(jg.Conv(identity), jg.SubgraphModel(data), POINTS), jg.as_graph(data)
    assert lim.model.graph.latents[:, 0].tolist() == [0, 1, 2, 3]
    for graph in whole, whole.relabel([1, 2, 3, 0]), whole.to_dense().relabel([1, 2, 3, 0]):
        assert jg.mae(lim, graph) < 1e-15


def test_a_graph_of_this_library_comes_in_through_its_edges():
    graph = jg.DenseGraph(np.array([[0, 0.5], [0.5, 0]]))
    with pytest.raises(ValueError, match="is a graph already.*to_edge_index"):
        jg.as_graph(graph)
    np.testing.assert_array_equal(matrix(graph.to_edge_index()), graph.weights)
