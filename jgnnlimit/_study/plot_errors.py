"""Draw a curve of errors against the size."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

# Which minor ticks get a label, by leading digit: 2, 3 and 5 on an axis of under 1 decade, 2 and 5 under 1.5, etc.
_LABELLED = {1: (2, 3, 5), 1.5: (2, 5), 2.5: (3,), math.inf: ()}
_SIZE_LABELS = {"n": "number of nodes $n$", "k": "fan-out $k$"}


class Curve(NamedTuple):
    name: str
    sizes: np.ndarray
    mean: np.ndarray
    band: np.ndarray  # (2, sizes)
    slope: float | None  # None for a metric, which need not fall.
    theory_slope: float | None
    unresolved: np.ndarray
    at_floor: np.ndarray


def across(curves: Sequence[Curve]) -> Curve:
    """The mean of the curves and of their slopes, in a band that holds them all. A doubt about one shows in it."""
    if len({(curve.name, *np.sort(curve.sizes)) for curve in curves}) != 1:
        raise ValueError("a list under one label must hold one or more studies of the same sizes and the same error")
    first = curves[0]
    means, unresolved, at_floor = (
        np.array([getattr(curve, field)[np.argsort(curve.sizes)] for curve in curves])
        for field in ("mean", "unresolved", "at_floor")
    )
    slope = None if first.slope is None else float(np.array([curve.slope for curve in curves]).mean())
    theory = first.theory_slope if len({curve.theory_slope for curve in curves}) == 1 else None
    band, hollow = np.array([means.min(0), means.max(0)]), np.array([unresolved.any(0), at_floor.all(0)])
    return Curve(first.name, np.sort(first.sizes), means.mean(0), band, slope, theory, *hollow)


def _literal(text: str) -> str:
    """A user's label stays text: "$" would start mathematics, and a leading "_" would hide it."""
    return "\u200b" * text.startswith("_") + text.replace("$", r"\$")  # U+200B is a space of no width.


def new_axes() -> "Axes":
    import matplotlib.pyplot as plt  # Slow to import.

    return plt.subplots(layout="constrained")[1]


def draw(
    curve: Curve, size_symbol: str, ax: "Axes | None", label: str | None, overlays: Mapping[str, Sequence[ArrayLike]]
) -> "Axes":
    order = np.argsort(curve.sizes)
    sizes, mean, at_floor = curve.sizes[order], curve.mean[order], curve.at_floor[order]
    for name, values in overlays.items():
        if len(values) != len(sizes):
            raise ValueError(f"{name} must hold one value for each of the {len(sizes)} sizes, got {len(values)}")
    ax = new_axes() if ax is None else ax
    if curve.slope is not None and not at_floor.all():  # An exact 0 has no place on a logarithmic axis.
        mean = np.where(mean > 0, mean, np.nan)
    colour = ax.plot(sizes, mean, label=_legend_text(curve, label))[0].get_color()
    low, high = curve.band[:, order]
    ax.fill_between(sizes, low, high, where=(mean > 0) | (curve.slope is None), color=colour, alpha=0.15, linewidth=0)
    hollow = curve.unresolved[order] | at_floor
    ax.plot(sizes[~hollow], mean[~hollow], "o", color=colour, markersize=4)
    if (hollow & np.isfinite(mean)).any():
        ax.plot(sizes[hollow], mean[hollow], "o", color=colour, markersize=5, markerfacecolor="white")
        meaning = "unresolved" if (hollow & ~at_floor).any() else "rounding floor"
        _explain_style(ax, meaning, marker="o", linestyle="", markerfacecolor="white")
    if curve.theory_slope is not None and curve.slope is not None and np.isfinite(curve.slope):
        rate = sizes.astype(float) ** curve.theory_slope
        fitted_constant = np.exp(np.log(mean[~at_floor] / rate[~at_floor]).mean())
        ax.plot(sizes, rate * fitted_constant, "--", color=colour, linewidth=1)
        _explain_style(ax, "theoretical rate", linestyle="--")
    for name, values in overlays.items():
        style = "-." if name == "predicted" else ":"
        ax.plot(sizes, np.array([np.mean(value) for value in values])[order], style, color=colour)
        _explain_style(ax, name, linestyle=style)
    logarithmic = curve.slope is not None and any(np.any(np.asarray(line.get_ydata()) > 0) for line in ax.lines)
    ax.set(xscale="log", yscale="log" if logarithmic else "linear", xlabel=_SIZE_LABELS[size_symbol])
    ax.set_ylabel(_literal(curve.name))
    for axis in (ax.xaxis, ax.yaxis) if logarithmic else (ax.xaxis,):
        axis.set_major_formatter(functools.partial(_tick_label, axis, True))
        axis.set_minor_formatter(functools.partial(_tick_label, axis, False))
        axis.set_tick_params(which="minor", pad=5)  # In line with the labels of the longer ticks.
    # The entries of `_explain_style` go last, after the curves of all studies.
    entries = sorted(zip(*ax.get_legend_handles_labels(), strict=True), key=lambda entry: entry[0].get_gid() == "key")
    ax.legend(*zip(*entries, strict=True), fontsize="small", frameon=False)
    return ax


def _tick_label(axis: "Axis", major: bool, value: float, _position: int | None) -> str:
    """A short logarithmic axis may hold just one power of ten, so it labels some ticks between them too."""
    low, high = sorted(axis.get_view_interval())
    decades, exponent = math.log10(high / low), math.floor(math.log10(value) + 1e-9)
    lead = round(value / 10.0**exponent, 6)
    labelled = next(leads for span, leads in _LABELLED.items() if decades < span)
    if not (major or decades < 0.5 or lead in labelled):
        return ""
    if decades < 2.5 and low > 1e-4 and high < 1e5:
        return f"{value:g}"
    return f"$10^{{{exponent}}}$" if lead == 1 else rf"${lead:g}{{\times}}10^{{{exponent}}}$"


def _legend_text(curve: Curve, label: str | None) -> str:
    if curve.slope is None:
        return _literal(curve.name if label is None else label)
    fitted = "slope not fitted" if np.isnan(curve.slope) else f"slope {curve.slope:z.2f}".replace("-", "−")
    fitted = "exact to rounding" if curve.at_floor.all() else fitted
    return fitted if label is None else f"{_literal(label)}: {fitted}"


def _explain_style(ax: "Axes", label: str, **style: Any) -> None:
    """Explain a line style in the legend, once for all the studies on the axes."""
    if label not in ax.get_legend_handles_labels()[1]:
        ax.plot([], [], color="0.4", linewidth=1, label=label, gid="key", **style)
