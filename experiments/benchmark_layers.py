"""Time one layer beside KeOps, PyTorch Geometric and dense JAX, in d = 3 and float32, on the default device.

Needs the `peers` extra. The peers keep each node's self loop, which spares them a mask; jgnnlimit is timed without
loops, its default, and its output is compared with theirs with loops.
"""

import csv
import dataclasses
import functools
import itertools
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

import jax
import jax.numpy as jnp
import numpy as np
import torch
import tyro
from torch_geometric.nn import SimpleConv
from torch_geometric.utils import scatter, softmax

import jgnnlimit as jg

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
LayerName = Literal["conv", "normalized", "attention", "max"]
GraphName = Literal["user", "gaussian", "quadratic", "dense"]


@dataclasses.dataclass(frozen=True)
class Case:
    layer: LayerName
    graph: GraphName
    n: int
    h: int
    gradient: bool


def user_kernel(x, y):
    return jnp.exp(-jnp.sum((x - y) ** 2))


def ours(case, x, m, loops=False):
    def logits(own, other, w):
        return jnp.log(w) + jax.nn.leaky_relu(own[0] + other[1], 0.2)

    kinds = {"conv": jg.Conv, "normalized": jg.NormalizedConv, "max": jg.MaxConv}
    layer = kinds.get(case.layer, functools.partial(jg.Attention, logits=logits))(lambda z: z)
    if case.graph == "dense":
        return layer(jg.DenseGraph(x, self_loops=loops), m)
    kernel = user_kernel if case.graph == "user" else jg.GaussianKernel()
    return layer(jg.LatentGraph(kernel, x, self_loops=loops, quadratic=case.graph == "quadratic"), m)


def dense_jax(case, x, m):
    w = x if case.graph == "dense" else jnp.exp(-jnp.sum((x[:, None] - x[None]) ** 2, -1))
    if case.layer == "max":
        return jnp.max(w[:, :, None] * m[None], 1)
    if case.layer == "attention":
        w = w * jnp.exp(jax.nn.leaky_relu(m[:, :1] + m[:, 1], 0.2))
    return jnp.matmul(w, m, precision="highest") / (len(m) if case.layer == "conv" else w.sum(1, keepdims=True))


def keops(case, x, m):
    from pykeops.torch import LazyTensor

    squared, messages = ((LazyTensor(x[:, None]) - LazyTensor(x[None])) ** 2).sum(-1), LazyTensor(m[None])
    if case.layer == "attention":
        score = LazyTensor(m[:, None, :1].contiguous()) + LazyTensor(m[None, :, 1:2].contiguous())
        return (0.2 * score + 0.8 * score.relu() - squared).sumsoftmaxweight(messages, 1)
    if case.layer == "normalized":
        sums = ((-squared).exp() * LazyTensor(torch.cat([m, torch.ones_like(m[:, :1])], 1)[None])).sum(1)
        return sums[:, :-1] / sums[:, -1:]
    terms = (-squared).exp() * messages
    if case.layer == "conv":
        return terms.sum(1) / len(m)
    if not case.gradient:
        return terms.max(1)
    winners = terms.argmax(1).long()  # KeOps has no derivative of max.
    return torch.exp(-((x[:, None] - x[winners]) ** 2).sum(-1)) * m.gather(0, winners)


@functools.lru_cache(1)
def complete_graph(n):
    return torch.cartesian_prod(torch.arange(n), torch.arange(n)).T.contiguous().to(DEVICE)


def pyg(case, x, m):
    edges = complete_graph(len(m))
    w = (x if case.graph == "dense" else torch.exp(-(torch.cdist(x, x) ** 2))).flatten()
    if case.layer == "attention":
        w = softmax(w.log() + torch.nn.functional.leaky_relu(m[edges[1], 0] + m[edges[0], 1], 0.2), edges[1])
    out = SimpleConv({"conv": "mean", "max": "max"}.get(case.layer, "sum"))(m, edges, w)
    return out / scatter(w, edges[1])[:, None] if case.layer == "normalized" else out


class Contender(NamedTuple):
    run: Callable
    values: np.ndarray
    compile_seconds: float
    size: int  # The bytes that a call needs.


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def median_times(runs):
    """The runs take turns of at least 0.1 s, so that a busy spell of the machine slows them alike."""
    times = {name: [] for name in runs}
    for _, (name, run) in itertools.product(range(10), runs.items()):
        start = time.perf_counter()
        while sum(times[name]) < 3 and time.perf_counter() - start < 0.1:
            times[name].append(seconds(run))
    return {name: np.median(values) for name, values in times.items()}


def prepare_jax(function, case, x, m):
    forward = functools.partial(function, case)
    program = jax.value_and_grad(lambda x, m: jnp.sum(forward(x, m) ** 2), 1) if case.gradient else forward
    start = time.perf_counter()
    compiled = jax.jit(program).lower(x, m).compile()
    compile_seconds, size = time.perf_counter() - start, compiled.memory_analysis().temp_size_in_bytes
    if function is ours:
        forward = functools.partial(forward, loops=True)
    checked = jax.grad(lambda x, m: jnp.sum(forward(x, m) ** 2), 1) if case.gradient else forward
    values = np.asarray(jax.jit(checked)(x, m))
    return Contender(lambda: jax.block_until_ready(compiled(x, m)), values, compile_seconds, size)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def prepare_torch(function, case, x, m):
    x, m = (torch.tensor(np.asarray(array), device=DEVICE) for array in (x, m))
    m.requires_grad_(case.gradient)

    def run():
        out = function(case, x, m)
        out = torch.autograd.grad((out**2).sum(), m)[0] if case.gradient else out
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return out

    compile_seconds = max(seconds(run) - seconds(run), 0)
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return Contender(run, run().cpu().numpy(), compile_seconds, torch.cuda.max_memory_allocated())
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak of the resident set.
    before = resident("VmRSS")
    return Contender(run, run().numpy(), compile_seconds, resident("VmHWM") - before)


def contenders(case, memory):
    yield "jgnnlimit", prepare_jax, ours
    if case.graph != "dense":
        yield "keops", prepare_torch, keops
    if 4 * case.n**2 * (case.h * 2 + 4 if case.layer == "max" and case.gradient else 6) < memory:
        yield "dense jax", prepare_jax, dense_jax
    if 4 * case.n**2 * (case.h * (5 if case.gradient else 3) + 12) < memory:
        yield "pyg", prepare_torch, pyg


def main(
    out: Path = Path("out"),
    layers: tuple[LayerName, ...] = ("conv", "normalized", "attention", "max"),
    graphs: tuple[GraphName, ...] = ("user", "gaussian", "dense"),
    sizes: tuple[int, ...] = (128, 1024, 16384),
    widths: tuple[int, ...] = (2, 16, 64),
    gradients: tuple[bool, ...] = (False, True),
    gigabytes: float = 12,
):
    """Write benchmark_layers.csv, and print how many times faster jgnnlimit is than each peer.

    Args:
        graphs: A user's kernel; the built-in Gaussian; the same with quadratic=True; a stored matrix.
        gigabytes: Peers that would need more memory than this are left out.
    """
    out.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    with (out / "benchmark_layers.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow([*Case.__annotations__, "library", "seconds", "compile_seconds", "megabytes", "difference"])
        for case in itertools.starmap(Case, itertools.product(layers, graphs, sizes, widths, gradients)):
            x, m = rng.random((case.n, 3), "float32"), rng.standard_normal((case.n, case.h), "float32")
            if case.graph == "dense":
                x = jg.LatentGraph(jg.GaussianKernel(), x).to_dense().weights
            x, m = jnp.asarray(x), jnp.asarray(m)  # One copy for all, as the speed of reading varies between copies.
            results = {name: prepare(f, case, x, m) for name, prepare, f in contenders(case, gigabytes * 1e9)}
            times = median_times({name: contender.run for name, contender in results.items()})
            (_, reference, own_compile, own_bytes), own_time = results["jgnnlimit"], times["jgnnlimit"]
            line = f"{case}: {own_time * 1e3:.3g} ms, {own_bytes / 1e6:.0f} MB, compiled in {own_compile:.1f} s"
            for name, (_, values, compile_time, size) in results.items():
                # A near-tie in a max moves one entry of a gradient, so those are compared in the mean.
                gap = (np.mean if case.gradient else np.max)(np.abs(values - reference)) / np.abs(reference).max()
                if not gap < 1e-3:
                    raise SystemExit(f"{name} disagrees on {case}: relative difference {gap:.2g}")
                table.writerow([*dataclasses.astuple(case), name, times[name], compile_time, size / 1e6, gap])
                line += f"; {times[name] / own_time:.3g} x {name}" * (name != "jgnnlimit")
            print(line, flush=True)


if __name__ == "__main__":
    tyro.cli(main)
