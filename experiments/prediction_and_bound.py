"""The measured MAE beside its prediction and its bound, for three layers of width 4 on the Gaussian model."""

from pathlib import Path

import jax
import numpy as np
import tyro
from matplotlib.figure import Figure
from networks import KINDS, gaussian_model, identity, network

import jgnnlimit as jg
from jgnnlimit import theory

KEY = jax.random.key(0)


def main(out: Path = Path("out")):
    """Write prediction_and_bound.png."""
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


if __name__ == "__main__":
    tyro.cli(main)
