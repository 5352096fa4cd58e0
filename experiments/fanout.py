"""Hold `required_fanout` against a NumPy sampler, a full grid, and PyTorch Geometric's way of sampling.

A GraphSAGE of two layers and width 32 is trained on the nearest-neighbour graph of scikit-learn's digits, and on a
graph of communities with heavy-tailed degrees. `--timing` measures time and memory instead. Needs PyTorch Geometric.
"""

import resource
import time

import jax
import numpy as np
import scipy.sparse
import torch
import tyro
from sklearn.datasets import load_digits
from sklearn.neighbors import kneighbors_graph
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

import jgnnlimit as jg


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


def trained(data):
    module = GraphSAGE(data.num_features, 32, num_layers=2, out_channels=int(data.y.max()) + 1)
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(data.x, data.edge_index)[::2], data.y[::2]).backward()
        optimizer.step()
    return module.eval().requires_grad_(False)


class Sampler:
    """The network and the sampling in NumPy. A node keeps the edges that have the smallest random numbers."""

    def __init__(self, module, data):
        self.receivers, self.senders = data.edge_index.numpy()  # The graph is symmetric, and sorted by its first row.
        self.x, self.degrees = data.x.numpy(), np.bincount(self.receivers, minlength=data.num_nodes)
        self.ranks = np.arange(len(self.senders)) - (self.degrees.cumsum() - self.degrees)[self.receivers]
        self.weights = [[p.numpy() for p in (c.lin_l.weight.T, c.lin_l.bias, c.lin_r.weight.T)] for c in module.convs]
        self.whole = self.mean(self.senders, np.inf)
        self.classes = self.layer(1, self.whole, self.hidden(self.whole)).argmax(1)

    def shuffled(self, rng):
        return self.senders[np.argsort(self.receivers + rng.random(len(self.senders)))]

    def mean(self, senders, fanout):
        kept, counts = self.ranks < fanout, np.minimum(self.degrees, fanout).astype(int)
        entries = (1 / np.repeat(counts, counts)).astype("float32"), senders[kept], np.append(0, counts.cumsum())
        return scipy.sparse.csr_array(entries, shape=(len(counts),) * 2)

    def layer(self, index, mean, z):
        neighbors, bias, own = self.weights[index]
        return mean @ (z @ neighbors) + bias + z @ own

    def hidden(self, mean):
        return np.maximum(self.layer(0, mean, self.x), 0)

    def agreements(self, firsts, seconds, draws, rng):
        """For each pair of fan-outs, when the layers sample independently."""
        total = np.zeros((len(firsts), len(seconds)))
        for _ in range(draws):
            first, second = self.shuffled(rng), self.shuffled(rng)
            means = [self.mean(second, fanout) for fanout in seconds]
            for row, fanout in zip(total, firsts, strict=True):
                hidden = self.hidden(self.mean(first, fanout))
                row += [(self.layer(1, mean, hidden).argmax(1) == self.classes).mean() for mean in means]
        return total / draws

    def agreement_on_one_subgraph(self, fanouts, batch_size, draws, rng):
        """As `NeighborLoader` samples: a node draws once, at the hop that first reaches it, for both layers."""
        agreements = []
        for _ in range(draws):
            senders, classes = self.shuffled(rng), np.empty_like(self.classes)
            near, far = self.mean(senders, fanouts[1]), self.mean(senders, fanouts[0])
            as_seed, as_neighbor = self.hidden(near), self.hidden(far)
            for seeds in np.split(rng.permutation(len(classes)), range(batch_size, len(classes), batch_size)):
                rows, (neighbors, bias, own) = near[seeds], self.weights[1]
                heard = rows @ as_neighbor + rows[:, seeds] @ (as_seed - as_neighbor)[seeds]
                classes[seeds] = (heard @ neighbors + bias + as_seed[seeds] @ own).argmax(1)
            agreements.append((classes == self.classes).mean())
        return np.mean(agreements)

    def cost(self, first, second):
        below, kept = np.minimum(self.degrees, first), np.minimum(self.degrees, second)
        return (below + kept * (1 + self.whole @ below)).mean()


def compare(name, data, rng):
    module = trained(data)
    net, sampler = jg.from_pyg(module), Sampler(module, data)
    most = sampler.degrees.max()
    grid = np.unique(np.minimum([*range(1, 41), *np.geomspace(42, max(most, 42), 12).round().astype(int)], most))
    table, costs = sampler.agreements(grid, grid, 20, rng), np.array([[sampler.cost(a, b) for b in grid] for a in grid])
    print(f"{name}: {data.num_nodes} nodes, {data.num_edges} edges, degrees up to {most}")
    for agreement in 0.9, 0.95, 0.99:
        key = jax.random.key(rng.integers(2**31))
        found = jg.required_fanout(net, data, data.x, key, agreement=agreement, loader="dgl")
        for_pyg = jg.required_fanout(net, data, data.x, key, agreement=agreement, loader="pyg").fanouts
        reached = sampler.agreements(found.fanouts[:1], found.fanouts[1:], 200, rng).item()
        best = np.unravel_index(np.where(table >= agreement, costs, np.inf).argmin(), costs.shape)
        pyg = [sampler.agreement_on_one_subgraph(for_pyg, size, 20, rng) for size in (16, 1024)]
        print(
            f"  {agreement}: {found.fanouts} give {found.agreement:.4f}, and {reached:.4f} in NumPy; {found.edges:.0f} "
            f"edges, {sampler.cost(*found.fanouts) / costs[best]:.2f} times the grid's {grid[list(best)].tolist()}; on "
            f"one subgraph {for_pyg} give {pyg[0]:.4f} in batches of 16, and {pyg[1]:.4f} in batches of 1024"
        )


def measure_time(nodes, rng):
    net, data = jg.from_pyg(trained(communities(rng))), communities(rng, nodes)
    before, start, cpu = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter(), time.process_time()
    found = jg.required_fanout(net, data, data.x, jax.random.key(0))
    wall, cpu = time.perf_counter() - start, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{nodes} nodes, {data.num_edges} edges: {found}")
    print(
        f"{wall:.1f} s, {cpu:.1f} s of CPU; peak memory {peak / 1e3:.0f} MB, and {before / 1e3:.0f} MB before the call"
    )


def main(timing: int | None = None, seed: int = 0):
    """Print the comparison, or with `timing` the cost of a search on so many nodes."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    if timing:
        return measure_time(timing, rng)
    for make in digits, communities:
        compare(make.__name__, make(rng), rng)


if __name__ == "__main__":
    tyro.cli(main)
