"""Compare every path with NumPy on the default device, and time the layers beside KeOps and plain JAX.

Run it once as it is, and on a Hopper card once more with JGNNLIMIT_GPU_KERNEL=1. It exits with 1 if a path is wrong.
"""

import importlib.util

import benchmark
import jax
import numpy as np
import tyro
from networks import KINDS, gaussian_model, identity, user_kernel

import jgnnlimit as jg

ROWS = 64  # NumPy checks so many nodes of each graph.


def squared(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


def in_numpy(kind, weights, is_edge, own, z):
    """The layer at some nodes, and the size that its error is measured against."""
    if kind == "max":
        return np.where(is_edge[..., None], weights[..., None] * z, -np.inf).max(1), 1
    if kind == "attention":
        score = own[:, :1] + z[:, 1]
        weights = weights * np.exp(np.maximum(score, 0.2 * score))
    weights = weights * is_edge
    weights = weights / (is_edge if kind == "conv" else weights).sum(1, keepdims=True)
    return weights @ z, weights @ np.abs(z)


def graphs(n):
    """For each path: a graph, the layers that take it, and the weights of some rows, unless the graph lists them."""
    key, table = jax.random.key(0), np.array([[0.9, 0.2], [0.2, 0.6]])
    small = gaussian_model(3, quadratic=True).sample(key, 5000)

    def gaussian(x, y):
        return np.exp(-squared(x, y))

    yield "tiles or fused kernel", small, KINDS, gaussian
    yield "stored matrix", small.to_dense(), KINDS, gaussian
    yield "expansion or pruned max", gaussian_model(3).sample(key, n), ["conv", "max"], gaussian
    yield "skeleton", jg.RandomGraphModel(user_kernel, jg.Uniform(2)).sample(key, n), KINDS[1:3], gaussian
    laplace = jg.RandomGraphModel(jg.LaplaceKernel(), jg.Uniform(3)).sample(key, n)
    yield "skeleton that gives up", laplace, ["conv"], lambda x, y: np.exp(-(squared(x, y) ** 0.5))
    blocks = jg.block_model(table).sample(key, n)
    yield "blocks", blocks, ["conv", "max"], lambda x, y: table[x.astype(int), y.T.astype(int)]
    yield "Bernoulli tiles", gaussian_model(3, edges=jg.Bernoulli(0.5)).sample(key, 2000), KINDS, None
    cloud = jg.point_cloud(jg.Sphere(3), neighbors=16).sample(key, n)
    yield "point cloud", cloud, KINDS, None
    yield "neighbour sampling", jg.NeighborSampling(cloud).sample(key, 5), ["conv"], None


def errors(n):
    for name, graph, kinds, weights_of in graphs(n):
        x = np.asarray(graph.latents, float)
        rows = np.linspace(0, len(x) - 1, ROWS, dtype=int)
        z = np.tanh(x[:, :1] + x[:, -1:] - np.linspace(0.1, 2, 4)).astype("float32")
        if weights_of is None:
            weights = graph.to_scipy()[rows].toarray()
            is_edge = weights > 0
        else:
            weights, is_edge = weights_of(x[rows], x), rows[:, None] != np.arange(len(x))
        for kind in kinds:
            expected, size = in_numpy(kind, weights, is_edge, z[rows].astype(float), z.astype(float))
            yield f"{name}, {kind}", np.max(np.abs(benchmark.layer_of(kind)(graph, z)[rows] - expected) / size)
    # The gradient of Σ_i∈rows out_i in the messages is the sum of those rows of the weights.
    (x, z), rows = benchmark.nodes(n, 2), np.arange(ROWS)
    found = jax.grad(lambda z: jg.Conv(identity)(jg.LatentGraph(user_kernel, x, self_loops=True), z)[rows].sum())(z)
    expected = np.exp(-squared(np.asarray(x, float)[rows], np.asarray(x, float))).sum(0)[:, None] / n
    yield "skeleton, gradient", np.max(np.abs(found / expected - 1))


def main(n: int = 131_072, timed: tuple[str, ...] = KINDS):
    """
    Args:
        n: The nodes of the large graphs. From 65,536 on, all paths are taken.
        timed: The layers to time, on 16,384 nodes and on n. This needs the `peers` extra.
    """
    print(jax.devices()[0].device_kind, "with JAX", jax.__version__)
    wrong = 0
    for name, error in errors(n):
        wrong += not error < 1e-4
        print(f"{name}: off by {error:.0e}" + ("" if error < 1e-4 else ", WRONG"), flush=True)
    for kind in timed if importlib.util.find_spec("pykeops") else ():
        for size in sorted({min(n, 16384), n}):
            print(f"{kind}, n = {size}:", benchmark.peers(kind, size, kernel=jg.GaussianKernel()), flush=True)
    raise SystemExit(wrong > 0)


if __name__ == "__main__":
    tyro.cli(main)
