"""PyG's layers for point clouds, on graphs from SciPy."""

import numpy as np
import pytest
from scipy.spatial import cKDTree

import jgnnlimit as jg

torch = pytest.importorskip("torch")
pyg = pytest.importorskip("torch_geometric")
nn, gnn = torch.nn, pyg.nn

pytestmark = pytest.mark.usefixtures("quick_compilation")


def offset(source, target):
    return source - target


def mlp(*widths):
    return nn.Sequential(nn.Linear(*widths[:2]), nn.Tanh(), nn.Linear(*widths[1:]))


# For features of width 2 and positions of dimension 2.
LAYERS = {
    "PointNetConv": lambda: gnn.PointNetConv(mlp(4, 3, 2), nn.Linear(2, 2)),
    "PointTransformerConv": lambda: gnn.PointTransformerConv(2, 2, mlp(2, 3, 2), nn.Linear(2, 2)),
    "EdgeConv": lambda: gnn.EdgeConv(mlp(4, 3, 2)),
    "NNConv": lambda: gnn.NNConv(2, 2, mlp(2, 3, 4), aggr="mean"),
    "GATConv": lambda: gnn.GATConv(2, 2, heads=2, edge_dim=2),
    "TransformerConv": lambda: gnn.TransformerConv(2, 2, heads=2, edge_dim=2),
}
WITH_EDGE_ATTR = {"NNConv", "GATConv", "TransformerConv"}


def converted(name):
    torch.manual_seed(0)
    module = LAYERS[name]().double().eval()
    return module, jg.from_pyg(module, edge_attr=offset if name in WITH_EDGE_ATTR else None)


def in_pyg(name, module, x, pos, edges):
    x, pos, edges = map(torch.tensor, (x, pos, edges))
    if name in WITH_EDGE_ATTR:
        return module(x, edges, offset(*pos[edges])).detach().numpy()
    return (module(x, pos, edges) if name.startswith("Point") else module(x, edges)).detach().numpy()


def nearest(pos, k):
    senders = cKDTree(pos).query(pos, k + 1)[1][:, 1:]
    return np.stack([senders.ravel(), np.repeat(np.arange(len(pos)), k)])


def within(pos, radius):
    pairs = cKDTree(pos).query_pairs(radius, output_type="ndarray")
    return np.vstack([pairs, pairs[:, ::-1]]).T


def cloud(pos, edges):
    return jg.as_graph(edge_index=edges, size=len(pos), directed="keep", latents=pos)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_layers_with_positions_equal_pyg(name):
    (module, net), (x, pos) = converted(name), np.random.default_rng(0).random((2, 12, 2))
    for edges in nearest(pos, 3), within(pos, 0.3):
        np.testing.assert_allclose(net(cloud(pos, edges), x), in_pyg(name, module, x, pos, edges), rtol=0, atol=1e-9)


class OnlyPositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = gnn.PointNetConv(nn.Linear(3, 2))

    def forward(self, data):
        return self.conv(None, data.pos, data.edge_index)


def test_a_data_gets_pos_if_the_module_needs_it():
    module, pos = OnlyPositions().double(), np.random.default_rng(0).random((12, 3))
    net, edges = jg.from_pyg(module), nearest(pos, 3)
    expected = module(pyg.data.Data(pos=torch.tensor(pos), edge_index=torch.tensor(edges))).detach()
    np.testing.assert_allclose(net(cloud(pos, edges), np.ones((12, 5))), expected, rtol=0, atol=1e-9)
    with pytest.raises(ValueError, match="positions of dimension 3, got 2.*pos_channels=2"):
        net(cloud(pos[:, :2], edges), pos)
    with pytest.raises(ValueError, match="the graph has none; pass latents="):
        net(jg.as_graph(edge_index=edges, directed="keep"), pos)


def test_a_graph_in_feature_space_is_refused_by_name():
    conv = gnn.EdgeConv(nn.Linear(4, 2))
    conv.__class__ = gnn.DynamicEdgeConv  # Its constructor needs pyg-lib.
    with pytest.raises(ValueError, match=r"0 \(DynamicEdgeConv\): it builds its own graph"):
        jg.from_pyg(nn.Sequential(conv))


@pytest.mark.parametrize("search", [gnn.knn_graph, gnn.radius_graph])
def test_a_forward_that_builds_its_own_graph_is_told_so(search):
    class Net(OnlyPositions):
        def forward(self, pos):
            return self.conv(None, pos, search(pos, 2))

    with pytest.raises(ValueError, match=f"{search.__name__} in Net.*builds its own graph"):
        jg.from_pyg(Net())
