"""The measured MAE beside its prediction and its bound, for three layers of width 4 on the Gaussian model."""

import itertools
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from matplotlib.figure import Figure
from networks import KINDS, gaussian_model, identity, network

import jgnnlimit as jg
from jgnnlimit import theory

KEY = jax.random.key(0)
GRAPHS = {256: 800, 1024: 400, 4096: 400}  # One graph's MAE varies by half of its mean.


def trained(net, model):
    def loss(net, key):
        graph = model.sample(key, 200)
        return jnp.mean(
            (net(graph, graph.latents) - 0.05 * jnp.cos(jnp.pi * graph.latents.mean(1, keepdims=True))) ** 2
        )

    return jg.train(net, loss, optax.adam(0.01), KEY, steps=500).net


def compare_predictions():
    print(
        "| layers | d | weights | " + " | ".join(f"n = {n}" for n in GRAPHS) + " | seconds for n = 10⁶ |",
        "|---" * 7 + "|",
        sep="\n",
    )
    for kind, dim in itertools.product(KINDS[:3], (2, 3)):
        model, random = gaussian_model(dim), network([kind] * 3, (dim, 4, 4, 4))
        for name, net in {"random": random, "trained": trained(random, model)}.items():
            lim, cells = jg.limit(net, model, identity, resolution=-1), []
            start = time.perf_counter()
            theory.predict_mae(lim, KEY, 10**6).block_until_ready()
            seconds = time.perf_counter() - start
            for n, graphs in GRAPHS.items():
                measured = jg.convergence_study(lim, KEY, sizes=[n], repeats=graphs).mae[0]
                predicted = np.asarray(theory.predict_mae(lim, KEY, n, draws=2000))
                relative = np.hypot(
                    *(values.std() / values.mean() / len(values) ** 0.5 for values in (measured, predicted))
                )
                cells.append(f"{measured.mean() / predicted.mean():.2f} ± {relative:.2f}")
            print(f"| {kind} | {dim} | {name} | {' | '.join(cells)} | {seconds:.1f} |", flush=True)


def compare_bounds(out):
    figure, sizes = Figure(figsize=(9, 7), layout="constrained"), [64, 256, 1024, 4096]
    for ax, kind in zip(figure.subplots(2, 2).flat, KINDS, strict=True):
        for depth in 1, 3:
            lim = jg.limit(network([kind] * depth, (2, *[4] * depth)), gaussian_model(2), identity)
            study = jg.convergence_study(lim, KEY, sizes=sizes, repeats=60)
            predicted = None if kind == "max" else [theory.predict_mae(lim, KEY, n, draws=400) for n in sizes]
            bound = [theory.mae_bound(lim, n) for n in sizes]
            study.plot(ax, label=f"L = {depth}", predicted=predicted, bound=bound).set_title(kind)
            ratio = bound[2] / np.quantile(study.mae[2], 0.95)
            print(f"{kind}, L = {depth}: at n = 1024 the bound is {ratio:.1f} times the 95% quantile")
        ax.set_ylim(bottom=ax.get_ylim()[0] / 8)  # Room for the legend.
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "prediction_and_bound.png", dpi=130)


def main(out: Path = Path("out"), table: bool = False):
    """Write prediction_and_bound.png.

    Args:
        table: Print measured ÷ predicted mean MAE instead, with its standard error, for random and trained weights.
    """
    compare_predictions() if table else compare_bounds(out)


if __name__ == "__main__":
    tyro.cli(main)
