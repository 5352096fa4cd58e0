"""Follow the advice of `required_fanout` in the real loaders of PyTorch Geometric and DGL.

Four networks are trained on the nearest-neighbour graph of scikit-learn's digits, and on a graph of communities with
heavy-tailed degrees. Needs scikit-learn, DGL, and PyTorch Geometric with torch-sparse or pyg-lib.
"""

import itertools

import dgl
import jax
import numpy as np
import scipy.sparse
import torch
import tyro
from sklearn.datasets import load_digits
from sklearn.neighbors import kneighbors_graph
from torch_geometric import nn
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader

import jgnnlimit as jg

MODULES = {
    "GraphSAGE": lambda features, classes: nn.GraphSAGE(features, 32, 2, classes),
    "GAT": lambda features, classes: nn.GAT(features, 32, 2, classes, heads=2),
    "GCN": lambda features, classes: nn.GCN(features, 32, 2, classes),
    "SGConv": lambda features, classes: nn.SGConv(features, classes, K=2),
}
BATCH_SIZES = 64, 1024


def as_data(adjacency, x, y):
    edge_index = torch.tensor(np.stack((adjacency + adjacency.T).nonzero())).long()
    return Data(torch.tensor(x).float(), edge_index, y=torch.tensor(y))


def digits(rng):
    """The graph joins similar images, and a node's features are a noisy copy of its image."""
    images, labels = load_digits(return_X_y=True)
    return as_data(kneighbors_graph(images, 15), images / 16 + rng.normal(0, 1, images.shape), labels)


def communities(rng, nodes=3000, degree=14):
    """Five communities. Ends of edges are drawn in proportion to weights with a Pareto tail."""
    labels, weights = rng.integers(5, size=nodes), 1 + rng.pareto(2, nodes)
    ends = rng.choice(nodes, (2, 10 * nodes * degree), p=weights / weights.sum())
    joined = (ends[0] != ends[1]) & ((labels[ends[0]] == labels[ends[1]]) | (rng.random(ends.shape[1]) < 0.1))
    ends = ends[:, joined][:, : nodes * degree // 2]
    adjacency = scipy.sparse.csr_array((np.ones(ends.shape[1]), tuple(ends)), shape=(nodes, nodes))
    return as_data(adjacency, 0.5 * np.eye(5, 32)[labels] + rng.normal(size=(nodes, 32)), labels)


def trained(make, data):
    module = make(data.num_features, int(data.y.max()) + 1)
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(data.x, data.edge_index)[::2], data.y[::2]).backward()
        optimizer.step()
    return module.eval().requires_grad_(False)


def epoch_in_pyg(module, data, found, batch_size):
    """Each batch's seed nodes, and their outputs."""
    for batch in NeighborLoader(data, found.num_neighbors, batch_size=batch_size, shuffle=True):
        yield batch.n_id[: batch.batch_size], module(batch.x, batch.edge_index)[: batch.batch_size]


def epoch_in_dgl(module, data, found, batch_size):
    graph, sampler = dgl.graph(tuple(data.edge_index)), dgl.dataloading.NeighborSampler(found.fanouts)
    for seeds in torch.randperm(data.num_nodes).split(batch_size):
        inputs, _, blocks = sampler.sample_blocks(graph, seeds)
        z = data.x[inputs]
        for conv, activation, block in zip(module.convs, (torch.relu, torch.nn.Identity()), blocks, strict=True):
            z = activation(conv(z, torch.stack(block.edges()))[: block.num_dst_nodes()])
        yield seeds, z


def reached(epoch, module, data, found, batch_size, epochs):
    classes = module(data.x, data.edge_index).argmax(1)
    batches = (batch for _ in range(epochs) for batch in epoch(module, data, found, batch_size))
    return torch.cat([outputs.argmax(1) == classes[seeds] for seeds, outputs in batches]).float().mean().item()


def main(agreement: float = 0.97, epochs: int = 10, seed: int = 0):
    """Print the agreement that each answer reaches, in batches of 64 and of 1024."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    dgl.seed(seed)
    print("| graph | network | `loader` | fan-outs | in PyG | in DGL |", "|---" * 6 + "|", sep="\n")
    for graph, (name, make) in itertools.product((digits, communities), MODULES.items()):
        data = graph(rng)
        module = trained(make, data)
        net = jg.from_pyg(module)
        for loader in None, "pyg", "dgl":
            key, cells = jax.random.key(rng.integers(2**31)), [graph.__name__, name, str(loader)]
            try:
                found = jg.required_fanout(net, data, data.x, key, agreement=agreement, loader=loader, progress=False)
            except ValueError:
                print(f"| {' | '.join(cells)} | refused | | |", flush=True)
                continue
            cells.append(str(found.fanouts))
            for served, epoch in ("pyg", epoch_in_pyg), ("dgl", epoch_in_dgl):
                sizes = BATCH_SIZES if loader in (None, served) else ()
                cells.append(", ".join(f"{reached(epoch, module, data, found, size, epochs):.3f}" for size in sizes))
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
