"""Draw a study."""

from typing import Any

import numpy as np

from jgnnlimit._study.result import RESOLVED, Study


def draw(study: Study, ax: Any, label: str | None, pooled: bool, predicted: Any, bound: Any) -> Any:
    if pooled and study.readout is None:
        raise ValueError("the study has no pooled error; run it with readout=")
    overlays = {"predicted": (predicted, "-."), "bound": (bound, ":")}
    for name, (values, _) in overlays.items():
        if values is not None and len(values) != len(study.sizes):
            raise ValueError(f"{name} must hold one value for each of the {len(study.sizes)} sizes, got {len(values)}")
    if ax is None:
        import matplotlib.pyplot as plt

        _, ax = plt.subplots(layout="constrained")
    errors, own = (study.pooled, study.pooled_limit_errors) if pooled else (study.mae, study.limit_errors)
    sizes, mean, (slope, _) = study.sizes, errors.mean(1), study._fit(errors)
    floor = study._at_floor(errors)
    trusted = (own <= RESOLVED * mean) & ~floor
    fitted = "exact to rounding" if floor.all() else f"slope {slope:.2f}".replace("-", "−").replace("nan", "not fitted")
    if not floor.all():  # An exact 0 has no place on a logarithmic axis.
        mean = np.where(mean > 0, mean, np.nan)
    # A user's label stays text: "$" would start mathematics, and a leading "_" would hide it.
    text = fitted if label is None else "\u200b" * label.startswith("_") + label.replace("$", r"\$") + f": {fitted}"
    colour = ax.plot(sizes, mean, label=text)[0].get_color()
    ax.fill_between(sizes, *np.quantile(errors, [0.1, 0.9], 1), where=mean > 0, color=colour, alpha=0.15, linewidth=0)
    ax.plot(sizes[trusted], mean[trusted], "o", color=colour, markersize=4)
    if (~trusted & np.isfinite(mean)).any():
        ax.plot(sizes[~trusted], mean[~trusted], "o", color=colour, markersize=5, markerfacecolor="white")
        _key(
            ax,
            "unresolved" if (~trusted & ~floor).any() else "rounding floor",
            marker="o",
            linestyle="",
            markerfacecolor="white",
        )
    if study.theory_slope is not None and np.isfinite(slope):
        rate = sizes.astype(float) ** study.theory_slope  # It holds up to a constant, which is fitted.
        ax.plot(sizes, rate * np.exp(np.log(mean[~floor] / rate[~floor]).mean()), "--", color=colour, linewidth=1)
        _key(ax, "theoretical rate", linestyle="--")
    for name, (values, style) in overlays.items():
        if values is not None:
            ax.plot(sizes, [np.mean(value) for value in values], style, color=colour)
            _key(ax, name, linestyle=style)
    positive = any(np.any(np.asarray(line.get_ydata()) > 0) for line in ax.lines)
    ax.set(xscale="log", yscale="log" if positive else "linear", xlabel="number of nodes $n$")
    ax.set_ylabel(f"error of the {study.readout} readout" if pooled else "MAE")
    ax.xaxis.set_tick_params(which="minor", label1On=bool(sizes.max() < 10 * sizes.min()))
    entries = sorted(zip(*ax.get_legend_handles_labels(), strict=True), key=lambda entry: entry[0].get_gid() == "key")
    ax.legend(*zip(*entries, strict=True), fontsize="small", frameon=False)
    return ax


def _key(ax: Any, label: str, **style: Any) -> None:
    """Explain a line style in the legend, once for all the studies on the axes."""
    if label not in ax.get_legend_handles_labels()[1]:
        ax.plot([], [], color="0.4", linewidth=1, label=label, gid="key", **style)
