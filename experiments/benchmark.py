"""Measure the figures of docs/performance.md, in float32. It needs the `peers` extra.

Each job runs in a process of its own, without a compilation cache. The peers keep each node's self loop, which spares
them a mask.
"""

import functools
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter as clock

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from flax import nnx
from networks import KINDS, gaussian_model, identity, network, user_kernel

import jgnnlimit as jg


def seconds(run):
    start = clock()
    jax.block_until_ready(run())
    return clock() - start


def warm(*runs):
    """The median time of each after a first call. They take turns, so that a busy spell slows them alike."""
    times = []
    while len(times) < 2 or (len(times) < 20 and np.sum(times[1:]) < 8):
        times.append([seconds(run) for run in runs])
    return np.median(times[1:], 0)


def compiled(function, *arguments):
    return functools.partial(jax.jit(function).lower(*arguments).compile(), *arguments)


def peak():
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB"


def torus(side=32):
    """A mesh of 2 · side² faces, with the radii 1 and 0.4."""
    around, across = np.indices((side, side)).reshape(2, -1)
    long, short = 2 * np.pi * around / side, 2 * np.pi * across / side
    distance = 1 + 0.4 * np.cos(short)
    vertices = np.column_stack([distance * np.cos(long), distance * np.sin(long), 0.4 * np.sin(short)])
    a, b, c, d = ((around + i) % side * side + (across + j) % side for i, j in ((0, 0), (1, 0), (1, 1), (0, 1)))
    return jg.Surface(vertices, np.column_stack([a, b, c, a, c, d]).reshape(-1, 3))


def pyg_model(name):
    """A PyG model's limit, the MAE of one graph, and lim.error at its nodes, with compilation."""
    import torch
    from torch_geometric import nn

    torch.manual_seed(0)
    if name.startswith("PointNet"):
        reduce, step = name.split()[1], "x, pos, edge_index -> x"
        first, second = (nn.PointNetConv(nn.MLP(w, norm=None), aggr=reduce) for w in ([6, 16, 16], [19, 16, 8]))
        module = nn.Sequential("x, pos, edge_index", [(first, step), torch.nn.ReLU(), (second, step)])
        net, model, n = jg.from_pyg(module.eval(), in_channels=3), jg.point_cloud(torus(), radius=0.3), 2048
        build = functools.partial(jg.limit, net, model, identity, resolution=-1 if reduce == "mean" else 0)
    else:
        module = nn.GAT(32, 64, 3, 7, heads=4) if name == "GAT" else nn.GraphSAGE(32, 64, 3, 7)
        net, n = jg.from_pyg(module.eval()), 5000
        model = jg.block_model(0.02 + 0.1 * np.eye(7), edges=jg.Bernoulli(), noise=jg.Normal(32))
        build = functools.partial(jg.limit, net, model, lambda x, noise: jax.nn.one_hot(x[0].astype(int), 32) + noise)
    graph, start = model.sample(jax.random.key(0), n), clock()
    lim = build()
    mae, error = float(jg.mae(lim, graph)), float(lim.error(graph.latents, graph.noise))
    return f"{clock() - start:.0f} s; lim.error is {error / mae:.1%} of the MAE on {n} nodes"


def study(_):
    """The default `jgnnlimit study`, with an empty compilation cache."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jgnnlimit", "study", "--out", f"{folder}/study"]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
        start = clock()
        subprocess.run(command, env=environment, check=True, capture_output=True)
        return f"{clock() - start:.0f} s"


def first_answer(kind):
    """Three layers of width 4 in d = 3: the limit, the MAE on 1000 nodes and lim.error, with compilation."""
    net, start = network([kind] * 3, (3, 4, 4, 4)), clock()
    lim = jg.limit(net, gaussian_model(3), identity)
    graph = lim.model.sample(jax.random.key(0), 1000)
    jax.block_until_ready((jg.mae(lim, graph), lim.error(graph.latents)))
    return f"{clock() - start:.1f} s"


def million(kind):
    """Three layers of width 4 in d = 3: the limit and the MAE on 2²⁰ nodes, with compilation."""
    lim = jg.limit(network([kind] * 3, (3, 4, 4, 4)), gaussian_model(3), identity)
    return f"{seconds(lambda: jg.mae(lim, lim.model.sample(jax.random.key(0), 2**20))):.0f} s; {peak()}"


def layer_of(kind):
    def logits(own, other, w):
        return jnp.log(w) + jax.nn.leaky_relu(own[0] + other[1], 0.2)

    if kind == "smooth attention":
        return jg.Attention(identity, lambda own, other, w: w * jnp.exp(jnp.tanh(own[0] - other[1])))
    if kind == "GAT":
        return jg.Attention(identity, logits=jg.GATScore(4, rngs=nnx.Rngs(5)))
    kinds = {"conv": jg.Conv, "normalized": jg.NormalizedConv, "max": jg.MaxConv}
    return kinds.get(kind, functools.partial(jg.Attention, logits=logits))(identity)


# Each has a layer, a kernel and a dimension.
PATHS = {
    "user's kernel": ("normalized", user_kernel, 2),
    "smooth attention": ("smooth attention", jg.GaussianKernel(), 3),
    "GAT": ("GAT", jg.GaussianKernel(), 3),
    "Gaussian": ("normalized", jg.GaussianKernel(), 2),
    "max": ("max", jg.GaussianKernel(), 3),
    "Laplace": ("normalized", jg.LaplaceKernel(), 3),
    "user's ball": ("normalized", lambda x, y: 1.0 * (jnp.sum((x - y) ** 2) < 0.1), 3),
    # The worst case: pairs are cheap, the search for a skeleton succeeds, and the checks then fail.
    "cone": ("conv", lambda x, y: jnp.maximum(1 - jnp.sum((x - y) ** 2), 0), 2),
}


def nodes(n, dim, width=4):
    """Uniform points, and features as a first layer would make them."""
    rng = np.random.default_rng(5)
    x = rng.random((n, dim), "float32")
    return jnp.asarray(x), jnp.tanh((x - 0.5) @ rng.standard_normal((dim, width), "float32"))


def path(name, n=65536):
    """One layer of width 4 on 65,536 nodes, beside the tiles."""
    kind, kernel, dim = PATHS[name]
    layer, (x, z) = layer_of(kind), nodes(n, dim)

    def run(x, z, quadratic=False):
        return layer(jg.LatentGraph(kernel, x, quadratic=quadratic), z)

    start = clock()
    fast = compiled(run, x, z)
    compiling, tiled = clock() - start, compiled(functools.partial(run, quadratic=True), x, z)
    own, tiles = warm(fast, tiled)
    report = f"{own:.3f} s; {tiles / own:.3g} × tiles; compiled in {compiling:.1f} s"
    if tiles < 2 * own:
        return report
    gradient = compiled(jax.grad(lambda x, z: (run(x, z) ** 2).sum(), 1), x, z)
    larger = compiled(run, *nodes(10 * n, dim))
    own, backward, tenfold = warm(fast, gradient, larger)
    memory = np.divide(*(each.func.memory_analysis().temp_size_in_bytes for each in (larger, fast)))
    report += f"; gradient {backward / own:.1f} × value"
    return report + f"; 10 × the nodes: {tenfold / own:.1f} × the time, {memory:.1f} × the memory"


def dense_jax(kind, x, m, is_stored=False):
    w = x if is_stored else jnp.exp(-jnp.sum((x[:, None] - x[None]) ** 2, -1))
    if kind == "max":
        return jnp.max(w[:, :, None] * m[None], 1)
    if kind == "attention":
        w = w * jnp.exp(jax.nn.leaky_relu(m[:, :1] + m[:, 1], 0.2))
    return jnp.matmul(w, m, precision="highest") / (len(m) if kind == "conv" else w.sum(1, keepdims=True))


def keops(kind, x, m):
    import torch
    from pykeops.torch import LazyTensor

    x, m = (torch.from_dlpack(array) for array in (x, m))
    squared, messages = ((LazyTensor(x[:, None]) - LazyTensor(x[None])) ** 2).sum(-1), LazyTensor(m[None])
    if kind == "attention":
        score = LazyTensor(m[:, None, :1].contiguous()) + LazyTensor(m[None, :, 1:2].contiguous())
        out = (0.2 * score + 0.8 * score.relu() - squared).sumsoftmaxweight(messages, 1)
    elif kind == "normalized":
        sums = ((-squared).exp() * LazyTensor(torch.cat([m, torch.ones_like(m[:, :1])], 1)[None])).sum(1)
        out = sums[:, :-1] / sums[:, -1:]
    else:
        terms = (-squared).exp() * messages
        out = terms.sum(1) / len(m) if kind == "conv" else terms.max(1)
    return out.cpu().numpy()


def peers(kind, n=16384, dim=3, width=16, kernel=user_kernel):
    """One layer under a user's kernel beside KeOps and dense JAX: by default of width 16, on 16,384 nodes in d = 3."""
    x, m = nodes(n, dim, width)
    runs = {"jgnnlimit": compiled(lambda x, m: layer_of(kind)(jg.LatentGraph(kernel, x), m), x, m)}
    runs["KeOps"] = functools.partial(keops, kind, x, m)
    if n <= 16384:
        runs["dense JAX"] = compiled(functools.partial(dense_jax, kind), x, m)
    with_loops = layer_of(kind)(jg.LatentGraph(kernel, x, self_loops=True), m)
    for run in list(runs.values())[1:]:
        np.testing.assert_allclose(run(), with_loops, atol=1e-3)
    own, *others = warm(*runs.values())
    return f"{own:.3g} s" + "".join(f"; {t / own:.3g} × {name}" for t, name in zip(others, [*runs][1:], strict=True))


def smooth_kernel(kind):
    """A user's kernel in d = 2 beside KeOps, with width 4 on 65,536 nodes."""
    return peers(kind, 65536, 2, 4)


def stored(kind):
    """One layer of width 2 on a stored matrix of 4096 nodes, beside dense JAX."""
    x, m = nodes(4096, 3, 2)
    w = jg.LatentGraph(user_kernel, x).to_dense().weights
    ours = compiled(lambda w, m: layer_of(kind)(jg.DenseGraph(w), m), w, m)
    own, dense = warm(ours, compiled(functools.partial(dense_jax, kind, is_stored=True), w, m))
    return f"{own:.2g} s; {dense / own:.2g} × dense JAX"


def edge_list(name):
    """Two layers of width 16 on 10⁶ nodes, beside PyTorch Geometric."""
    import torch
    from torch_geometric import nn

    def edge_conv(width):
        mlp = jg.MLP((2 * width, 16), activation=jax.nn.relu, rngs=nnx.Rngs(0))
        psi = jax.tree_util.Partial(lambda mlp, own, other: mlp(jnp.append(own, other - own)), mlp)
        return jg.PairConv(psi, reduce="max")

    if name == "EdgeConv":
        model, net = jg.point_cloud(jg.Sphere(3), neighbors=16), jg.MPGNN([edge_conv(16), edge_conv(16)])
        layer = nn.EdgeConv(torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.ReLU()))
    else:
        model = jg.block_model([[1, 0.5], [0.5, 1]], edges=jg.Bernoulli(mean_degree=30))
        net, steps = network(["conv"] * 2, (16, 16, 16)), [(torch.nn.Linear(16, 16), "x -> x"), torch.nn.Tanh()]
        layer = nn.Sequential("x, edges", [*steps, (nn.SimpleConv("mean"), "x, edges -> x")])
    _, z = nodes(10**6, 3, 16)
    start = clock()
    graph = jax.block_until_ready(model.sample(jax.random.key(0), len(z)))
    drawing, own = clock() - start, seconds(compiled(lambda graph, z: net(graph, z), graph, z))
    edges, z = torch.tensor(graph.to_edge_index().edge_index), torch.tensor(np.asarray(z))
    with torch.no_grad():
        theirs = seconds(lambda: layer(layer(z, edges), edges).numpy())
    return f"drawn in {drawing:.1f} s with compilation; {own:.1f} s; {theirs / own:.2g} × PyTorch Geometric"


JOBS = {
    job.__name__: (job, cases)
    for job, cases in [
        (pyg_model, ["PointNet mean", "PointNet max", "GraphSAGE", "GAT"]),
        (study, [""]),
        (first_answer, KINDS),
        (million, ["conv", "attention"]),
        (path, list(PATHS)),
        (smooth_kernel, ["normalized"]),
        (peers, ["conv", "attention", "max"]),
        (stored, ["conv", "attention", "max"]),
        (edge_list, ["conv", "EdgeConv"]),
    ]
}


def main(jobs: tuple[str, ...] = tuple(JOBS)):
    """Print each job's figures. "3 × tiles" means three times faster than the tiles."""
    for job, cases in map(JOBS.__getitem__, jobs):
        print(job.__doc__)
        for case in cases:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(f"    {case}:", process.submit(job, case).result(), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
