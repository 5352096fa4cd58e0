"""Draw a limit over its latent space, with the outputs of a graph."""

from typing import TYPE_CHECKING

import jax
import numpy as np

from jgnnlimit import _checks
from jgnnlimit._distributions.base import Atomic, Boxed
from jgnnlimit._graphs.graphs import Graph
from jgnnlimit._limits.distances import noise_of, outputs_on
from jgnnlimit._limits.limit import Limit
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._reductions.offers import offers

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_limit(lim: Limit, graph: Graph | None = None, *, channel: int = 0) -> "Figure":
    """Draw one channel of a limit in one or two dimensions, and return the matplotlib figure.

    With a `graph`, its outputs are drawn over the limit, and a second panel shows each node's error. Where a node's
    output depends on its own noise, the limit is drawn at the noise's mean.

    Raises:
        ValueError: If the latent points have more than two coordinates, or the model is a `SubgraphModel`.

    Examples:
        >>> model = jg.RandomGraphModel(jg.GaussianKernel(0.3), jg.Uniform(1))
        >>> lim = jg.limit(jg.Conv(jnp.sin), model, lambda x: 6 * x)
        >>> len(jg.plot_limit(lim, model.sample(jax.random.key(0), 200)).axes)
        2
    """
    import matplotlib.pyplot as plt  # Slow to import.

    if not isinstance(lim, Limit) or not isinstance(lim.model, RandomGraphModel) or lim.model.distribution.dim > 2:
        raise ValueError("plot_limit draws the limit on a RandomGraphModel with latent points in one or two dimensions")
    channel = _checks.integer(channel, "channel", minimum=0, maximum=lim.program.widths[-1] - 1)
    x, fills_box = _points(lim.model)
    values = np.asarray(lim(x, _mean_noise(lim.model, len(x))))[:, channel]
    panels = 1 if graph is None else 2
    figure, axes = plt.subplots(1, panels, figsize=(4.8 * panels, 3.8), layout="constrained", squeeze=False)
    nodes = outputs = None
    if graph is not None:
        graph.check_unpadded("plot_limit")
        outputs, nodes = np.asarray(outputs_on(lim, graph))[:, channel], np.asarray(graph.latents)
        _draw_errors(axes[0, 1], nodes, outputs - np.asarray(lim(nodes, noise_of(lim, graph)))[:, channel])
    (_draw_line if x.shape[1] == 1 else _draw_surface)(axes[0, 0], x, values, fills_box, nodes, outputs)
    axes[0, 0].set_title(f"channel {channel} of the limit" + ("" if nodes is None else f", and of {len(nodes)} nodes"))
    if x.shape[1] == 2:
        axes[0, 0].margins(0.02 if fills_box else 0.05)
        axes[0, -1].set_ylim(axes[0, 0].get_ylim())
    axes[0, -1].set_xlim(axes[0, 0].get_xlim())
    for ax in axes[0]:
        ax.set(**({"xlabel": "$x$"} if x.shape[1] == 1 else {"xlabel": "$x_1$", "ylabel": "$x_2$"}))
    return figure


def _points(model: RandomGraphModel) -> tuple[np.ndarray, bool]:
    """Points of the support, and whether they fill a box."""
    distribution = model.distribution
    if offers(distribution, Atomic):
        return np.asarray(distribution.points)[np.asarray(distribution.masses) > 0], False
    if not offers(distribution, Boxed):
        return np.asarray(distribution.sample(jax.random.key(0), 4096)), False
    axes = np.linspace(distribution.low, distribution.high, 400 if distribution.dim == 1 else 64).T
    return np.stack(np.meshgrid(*axes), -1).reshape(-1, distribution.dim), True


def _mean_noise(model: RandomGraphModel, rows: int) -> np.ndarray | None:
    return None if model.noise is None else np.tile(model.noise.sample(jax.random.key(0), 1 << 14).mean(0), (rows, 1))


def _draw_line(
    ax: "Axes", x: np.ndarray, values: np.ndarray, fills_box: bool, nodes: np.ndarray | None, outputs: np.ndarray | None
) -> None:
    ax.plot(x[:, 0], values, "-" if fills_box else ".", color="black", markersize=3, label="limit", zorder=3)
    if nodes is not None and outputs is not None:
        ax.plot(nodes[:, 0], outputs, ".", markersize=4, alpha=0.6, label="graph")
    ax.legend(frameon=False)


def _draw_surface(
    ax: "Axes", x: np.ndarray, values: np.ndarray, fills_box: bool, nodes: np.ndarray | None, outputs: np.ndarray | None
) -> None:
    shown = np.append(values, [] if outputs is None else outputs)
    low, high = np.nanmin(shown), np.nanmax(shown)
    if fills_box:
        ax.tripcolor(x[:, 0], x[:, 1], values, shading="gouraud", vmin=low, vmax=high)
    else:
        ax.scatter(x[:, 0], x[:, 1], c=values, s=8, vmin=low, vmax=high)
    ax.figure.colorbar(ax.collections[-1], ax=ax)
    if nodes is not None:
        area = _marker_area(len(nodes))
        rim = 0.1 * area**0.5
        ax.scatter(nodes[:, 0], nodes[:, 1], c=outputs, s=area, edgecolors="white", linewidths=rim, vmin=low, vmax=high)


def _marker_area(count: int) -> float:
    """Large enough to show a colour, and small enough to leave the limit visible between the nodes."""
    return float(np.clip(8000 / count, 2, 36))


def _draw_errors(ax: "Axes", nodes: np.ndarray, errors: np.ndarray) -> None:
    worst = np.argmax(np.abs(errors))
    largest, heights = abs(errors[worst]), errors if nodes.shape[1] == 1 else nodes[:, 1]
    area = _marker_area(len(nodes)) * (0.4 if nodes.shape[1] == 1 else 0.8)
    points = ax.scatter(nodes[:, 0], heights, c=errors, s=area, cmap="coolwarm", vmin=-largest, vmax=largest)
    ax.scatter(nodes[worst, 0], heights[worst], s=160, facecolors="none", edgecolors="black")
    ax.set_title(f"graph − limit; {errors[worst]:.2g} at the circled node".replace("-", "−"))
    if nodes.shape[1] == 1:
        ax.axhline(0, color="0.5", linewidth=0.5)
    else:
        ax.figure.colorbar(points, ax=ax)
