"""The experiment of the paper's journal version (arXiv 2304.11140).

Gaussian kernel on the unit cube, self loops, f(x) = a·x, and four layers of width 2 with ψ(z) = sigmoid(z Θ); a and Θ
are uniform in [0, 1]. Mean aggregation has a mean readout, and max aggregation a max readout.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from jax.tree_util import Partial
from matplotlib.figure import Figure

import jgnnlimit as jg


def psi(theta, z):
    return jax.nn.sigmoid(z @ theta)


def limit(readout, dim, depth, resolution):
    rng, layer = np.random.default_rng(0), jg.Conv if readout == "mean" else jg.MaxConv
    thetas = [jnp.asarray(rng.random((2 if k else 1, 2))) for k in range(depth)]
    model = jg.RandomGraphModel(jg.GaussianKernel(), jg.Uniform(dim), self_loops=True)
    net = jg.MPGNN([layer(Partial(psi, theta)) for theta in thetas])
    return jg.limit(net, model, Partial(jnp.dot, jnp.asarray(rng.random((1, dim)))), resolution=resolution)


def main(out: Path = Path("out"), quick: bool = False):
    """Write journal.png."""
    dims, depth = ((1,), 2) if quick else ((2, 3, 5, 10), 4)
    sizes = np.geomspace(10, 1000, 40).round().astype(int)
    readouts, start, slopes = ("mean", "max"), time.perf_counter(), {}

    def run(readout, dim):
        coarse = readout == "max" and dim <= 5  # The study refines a grid that is too coarse.
        return jg.convergence_study(
            limit(readout, dim, depth, -2 if coarse else 0),
            jax.random.key(0),
            sizes=sizes[:25:12] if quick else sizes,
            repeats=50 if readout == "mean" else 100,
            readout=readout,
            nodewise=False,
            refinements=1,
            progress=False,
        )

    # Two at a time, so that one computes while the other compiles. The slowest start first.
    with ThreadPoolExecutor(2) as pool:
        studies = {(readout, dim): pool.submit(run, readout, dim) for readout in readouts[::-1] for dim in dims[::-1]}
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for ax, readout in zip(figure.subplots(1, 2), readouts, strict=True):
        title = f"{readout} aggregation"
        for dim in dims:
            study = studies[readout, dim].result()
            study.plot(ax, label=f"d = {dim}").set_title(title)
            slopes[title, dim] = study.pooled_slope
            print(f"{title}, d = {dim}: slope {study.pooled_slope:.2f} {study.pooled_slope_interval.round(2)}")
    print(f"{time.perf_counter() - start:.0f} s")
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "journal.png", dpi=130)
    return slopes


if __name__ == "__main__":
    tyro.cli(main)
