"""Fan-outs hold when they are followed: the modules run in PyTorch, on batches that are sampled in NumPy."""

import jax
import numpy as np
import pytest

import jgnnlimit as jg

torch = pytest.importorskip("torch")
pyg = pytest.importorskip("torch_geometric")
gnn = pyg.nn

pytestmark = pytest.mark.usefixtures("float32", "quick_compilation")
KEY, NODES = jax.random.key(0), 300


def trained(make):
    """A module that is trained on four communities with uneven degrees, and their graph."""
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    labels, pull = rng.integers(4, size=NODES), rng.pareto(2, NODES) + 1
    chances = np.outer(pull, pull) * np.where(labels[:, None] == labels, 5, 1)
    upper = np.triu(rng.random((NODES, NODES)) < chances * 12 * NODES / chances.sum(), 1)
    x = torch.tensor(np.eye(8)[labels] + rng.normal(size=(NODES, 8))).float()
    data, module = pyg.data.Data(x, torch.tensor(np.stack((upper | upper.T).nonzero()))), make()
    optimizer = torch.optim.Adam(module.parameters(), 0.03)
    for _ in range(30):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(data.x, data.edge_index), torch.tensor(labels)).backward()
        optimizer.step()
    return module.eval().requires_grad_(False), data


def sampled_edges(data, nodes, fanout, rng):
    """The indices of `fanout` edges into each of these nodes."""
    incoming = (np.flatnonzero(data.edge_index[1].numpy() == node) for node in nodes)
    return [edge for edges in incoming for edge in rng.permutation(edges)[:fanout]]


def in_neighbor_loader(module, data, found, seeds, rng):
    """A node is expanded once, at the hop that first reaches it, and all layers run on that subgraph."""
    edges, nodes, frontier, kept = data.edge_index.numpy(), seeds, seeds, []
    for fanout in found.num_neighbors:
        kept += sampled_edges(data, frontier, fanout, rng)
        frontier = np.setdiff1d(edges[0, kept], nodes)
        nodes = np.append(nodes, frontier)
    local = np.zeros(NODES, int)
    local[nodes] = np.arange(len(nodes))
    return module(data.x[nodes], torch.tensor(local[edges[:, kept]]))[: len(seeds)]


def on_blocks(module, data, found, seeds, rng):
    """From the last layer to the first, each samples anew for all the nodes that the next one needs."""
    nodes, blocks = seeds, []
    for fanout in found.fanouts[::-1]:
        blocks.append(data.edge_index[:, sampled_edges(data, nodes, fanout, rng)])
        nodes = np.union1d(nodes, blocks[-1][0])
    first, second = (part for part in module.modules() if isinstance(part, gnn.MessagePassing))
    return second(first(data.x, blocks[1]).relu(), blocks[0])[seeds]


def assert_holds(run, module, data, found, target, batch_size):
    """The agreement over ten epochs meets the target. Returns it with three of its standard errors."""
    rng, classes, shares = np.random.default_rng(0), module(data.x, data.edge_index).argmax(1), []
    for _ in range(10):
        batches = np.split(rng.permutation(NODES), range(batch_size, NODES, batch_size))
        same = [run(module, data, found, seeds, rng).argmax(1) == classes[seeds] for seeds in batches]
        shares.append(np.concatenate(same).mean())
    error = 3 * np.std(shares, ddof=1) / 10**0.5
    assert found.interval[0] >= target and np.mean(shares) >= target - error
    return np.mean(shares), error


def ask(module, data, **options):
    return jg.required_fanout(jg.from_pyg(module, in_channels=8), data, data.x, KEY, **options)


def cluster_gcn():
    layers = [(gnn.ClusterGCNConv(8, width), "x, edge_index -> x") for width in (8, 4)]
    return gnn.Sequential("x, edge_index", [layers[0], torch.nn.ReLU(), layers[1]])


@pytest.mark.slow
def test_without_a_loader_the_answer_holds_in_both():
    module, data = trained(lambda: gnn.GraphSAGE(8, 16, 2, 4))
    found = ask(module, data, agreement=0.85)
    assert len(found.fanouts) == 2 and max(found.fanouts) < 12
    for run in in_neighbor_loader, on_blocks:
        for batch_size in 10, 150:
            assert_holds(run, module, data, found, 0.85, batch_size)


@pytest.mark.slow
def test_a_gcn_needs_its_loader_named_and_one_more_hop():
    module, data = trained(lambda: gnn.GCN(8, 16, 2, 4))
    for loader in None, "dgl":
        with pytest.raises(ValueError, match="neighbours' degrees.*loader="):
            ask(module, data, loader=loader)
    found = ask(module, data, agreement=0.9, loader="pyg", batch_size=10)
    share, error = assert_holds(in_neighbor_loader, module, data, found, 0.9, 10)
    assert len(found.num_neighbors) == 3 and found.interval[0] - error < share < found.interval[1] + error


@pytest.mark.slow
def test_a_degree_is_not_a_layer():
    module, data = trained(cluster_gcn)
    assert len(ask(module, data, agreement=1).fanouts) == 2
    found = ask(module, data, agreement=0.9, loader="dgl")
    share, error = assert_holds(on_blocks, module, data, found, 0.9, 150)
    assert len(found.fanouts) == 2 and found.interval[0] - error < share < found.interval[1] + error


@pytest.mark.slow
def test_a_norm_over_the_nodes_sees_only_its_batch():
    module, data = trained(lambda: gnn.GraphSAGE(8, 16, 2, 4, norm="pair_norm"))
    with pytest.raises(ValueError, match='loader="pyg" and batch_size='):
        ask(module, data, loader="pyg")
    found = ask(module, data, agreement=0.8, loader="pyg", batch_size=64)
    share, error = assert_holds(in_neighbor_loader, module, data, found, 0.8, 64)
    assert found.interval[0] - error < share < found.interval[1] + error
