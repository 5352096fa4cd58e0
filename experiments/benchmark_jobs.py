"""Time jobs of an ordinary size, each in a new process: a PyG model's limit, one graph's MAE, and `lim.error` there."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import torch
import tyro
from torch_geometric import nn

import jgnnlimit as jg


def torus(side=32):
    """A mesh of 2 · side² faces, with the radii 1 and 0.4."""
    around, across = np.indices((side, side)).reshape(2, -1)
    long, short = 2 * np.pi * around / side, 2 * np.pi * across / side
    distance = 1 + 0.4 * np.cos(short)
    vertices = np.column_stack([distance * np.cos(long), distance * np.sin(long), 0.4 * np.sin(short)])
    a, b, c, d = ((around + i) % side * side + (across + j) % side for i, j in ((0, 0), (1, 0), (1, 1), (0, 1)))
    return jg.Surface(vertices, np.column_stack([a, b, c, a, c, d]).reshape(-1, 3))


def pointnet(aggregation, resolution):
    """Two PointNetConv layers of width 16 on a torus, with a radius of 0.3."""
    first, second = (nn.PointNetConv(nn.MLP(w, norm=None), aggr=aggregation) for w in ([6, 16, 16], [19, 16, 8]))
    step = "x, pos, edge_index -> x"
    module = nn.Sequential("x, pos, edge_index", [(first, step), torch.nn.ReLU(), (second, step)])
    net = jg.from_pyg(module.eval(), in_channels=3)
    return net, jg.point_cloud(torus(), radius=0.3), lambda x: x, resolution, 2048


def on_blocks(module):
    """A contextual block model with seven blocks, and noise in 32 dimensions."""
    model = jg.block_model(0.02 + 0.1 * np.eye(7), edges=jg.Bernoulli(), noise=jg.Normal(32))
    return jg.from_pyg(module.eval()), model, lambda x, noise: jax.nn.one_hot(x[0].astype(int), 32) + noise, 0, 5000


JOBS = {
    "pointnet-mean": lambda: pointnet("mean", -1),
    "pointnet-max": lambda: pointnet("max", 0),
    "graphsage": lambda: on_blocks(nn.GraphSAGE(32, 64, 3, 7)),
    "gat": lambda: on_blocks(nn.GAT(32, 64, 3, 7, heads=4)),
}


def measure(name):
    torch.manual_seed(0)
    net, model, signal, resolution, n = JOBS[name]()
    graph, start = model.sample(jax.random.key(0), n), time.perf_counter()
    lim = jg.limit(net, model, signal, resolution=resolution)
    mae, error = float(jg.mae(lim, graph)), float(lim.error(graph.latents, graph.noise))
    return f"{name}: {time.perf_counter() - start:.1f} s; lim.error is {error / mae:.1%} of the MAE on {n} nodes"


def main(jobs: tuple[str, ...] = tuple(JOBS)):
    for name in jobs:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(measure, name).result(), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
