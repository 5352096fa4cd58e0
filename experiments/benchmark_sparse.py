"""Time sparse graphs, subgraphs and saving, each beside its baseline: `benchmark_sparse.py [PART ...]`.

The parts are `scaling`, `million`, `subgraphs` and `saving`. `million` compares with PyTorch Geometric if it is
installed, and should run first or alone, as it reports the process's peak memory. Times exclude compilation.
"""

import importlib.util
import resource
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jgnnlimit as jg

KEY, DEGREE, WIDTH = jax.random.key(0), 30, 16


def seconds(*calls, rounds=3):
    """The best wall and processor time of each call, after one warm-up. Rounds interleave the calls."""
    times = np.zeros((rounds + 1, len(calls), 2))
    for row in times:
        for entry, call in zip(row, calls, strict=True):
            start = time.perf_counter(), time.process_time()
            jax.block_until_ready(call())
            entry[:] = time.perf_counter() - start[0], time.process_time() - start[1]
    return times[1:].min(0)


def show(times):
    return f"{times[0]:.3g} s ({times[1]:.3g} s of processor)"


def blocks():
    """Two communities, with a mean degree of 30 at any size."""
    return jg.block_model([[1, 0.5], [0.5, 1]], edges=jg.Bernoulli(lambda n: DEGREE / 0.75 / n))


def two_layers():
    rngs = nnx.Rngs(0)
    return jg.MPGNN([jg.Conv(jg.MLP((WIDTH, WIDTH), rngs=rngs)) for _ in range(2)])


def scaling():
    net, model = two_layers(), blocks()
    run = jax.jit(lambda key, z: net(model.sample(key, len(z)), z))
    for n in 3_000, 30_000, 300_000:
        z = jax.random.normal(KEY, (n, WIDTH))
        (times,) = seconds(lambda z=z: run(KEY, z), rounds=1 if n > 3000 else 3)
        print(f"draw and two layers, n = {n:,}: {show(times)}")


def million(n=10**6):
    model, net, z = blocks(), two_layers(), jax.random.normal(KEY, (n, WIDTH))
    (draw,) = seconds(lambda: model.sample(KEY, n), rounds=1)
    graph = model.sample(KEY, n)
    (forward,) = seconds(lambda: net(graph, z), rounds=1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"n = {n:,}: draw {show(draw)}, two layers {show(forward)}, peak memory {peak:.2f} GB")
    if importlib.util.find_spec("torch_geometric") is None:
        return
    import torch
    from torch_geometric.nn import SimpleConv

    used = np.asarray(graph.receivers) < n
    index = torch.tensor(np.stack([np.asarray(graph.senders)[used], np.asarray(graph.receivers)[used]])).long()

    def pyg():
        x = torch.tensor(np.asarray(z))
        for layer in net.layers:
            weight, bias = (torch.tensor(np.asarray(p[0][...])) for p in (layer.psi.weights, layer.psi.biases))
            x = SimpleConv("mean")(torch.tanh(x @ weight + bias), index)
        return x.numpy()

    np.testing.assert_allclose(pyg(), net(graph, z), atol=1e-5)
    ours, theirs = seconds(lambda: net(graph, z), pyg, rounds=1)
    print(f"{index.shape[1]:,} edges: two layers {show(ours)}, PyTorch Geometric {show(theirs)}")


@jax.jit
def sort_and_scan(whole, key):
    """The plain way: permute all nodes, and test every edge."""
    nodes = jax.random.permutation(key, whole.size)[:1000]
    inside = jnp.zeros(whole.size, bool).at[nodes].set(True)
    return nodes, jnp.nonzero(inside[whole.senders] & inside[whole.receivers], size=40_000)


def subgraphs():
    keys = jax.random.split(KEY, 10)
    for n in 10**5, 10**6:
        pairs = np.random.default_rng(0).integers(n, size=(2, 5 * n))
        options = {"size": n, "duplicates": "max", "self_loops": "drop", "directed": "symmetrize"}
        model = jg.SubgraphModel(jg.as_graph(edge_index=pairs, **options))
        ours, plain = seconds(
            lambda model=model: [model.sample(key, 1000) for key in keys],
            lambda model=model: [sort_and_scan(model.graph, key) for key in keys],
            rounds=2,
        )
        print(f"ten subgraphs of 1000 from {n:,} nodes: {show(ours)}, plain {show(plain)}")


def saving():
    model = jg.RandomGraphModel(jg.GaussianKernel(), jg.Uniform(1))
    lim = jg.limit(jg.Conv(jg.MLP((1, 2), rngs=nnx.Rngs(0))), model, lambda x: x, resolution=-2)
    for n in 16, 256:

        def study(path=None, n=n):
            return jg.convergence_study(lim, KEY, sizes=[n], repeats=10_000, path=path, progress=False).mae

        def saved():
            with tempfile.TemporaryDirectory() as folder:
                return study(folder)

        without, with_path = seconds(study, saved)
        print(f"10,000 repeats of n = {n}: {show(without)}, saved {show(with_path)}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (million, scaling, subgraphs, saving)}
    for name in sys.argv[1:] or parts:
        parts[name]()
