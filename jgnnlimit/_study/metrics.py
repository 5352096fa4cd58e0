"""A user's own measures of each graph."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jgnnlimit._graphs.graphs import Graph
from jgnnlimit._limits.setup import Setup
from jgnnlimit._study import cells
from jgnnlimit._study.csv_file import Key
from jgnnlimit._study.result import TABLE_COLUMNS
from jgnnlimit._study.store import MetricRow

Metric = Callable[[Any, Graph], ArrayLike]


def check_metrics(metrics: Mapping[str, Metric] | None) -> dict[str, Metric]:
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping) or not all(isinstance(k, str) and callable(f) for k, f in metrics.items()):
        raise TypeError('metrics must map names to functions, as in {"accuracy": fn}, with fn(lim, graph) a number')
    if taken := [name for name in metrics if name in TABLE_COLUMNS or not name.strip() or not name.isprintable()]:
        raise ValueError(f"a metric needs a printable name that is no column of study.table(), got {taken[0]!r}")
    if spaced := [name for name in metrics if name != " ".join(name.split())]:
        raise ValueError(f"a metric's name may have only single spaces between its words, got {spaced[0]!r}")
    return dict(metrics)


def measure(lim: Setup, key: Array, n: int, repeat: int, metrics: Mapping[str, Metric]) -> list[MetricRow]:
    """The graph is drawn anew at its own size, so that a user's function never sees padding."""
    graph, rows = lim.model.sample(cells.key_of(key, n, repeat), n), []
    for name, metric in metrics.items():
        value = np.asarray(metric(lim, graph))
        if value.shape != () or value.dtype.kind not in "fiub":
            raise ValueError(f"the metric {name!r} must return one number, got {value.dtype} of shape {value.shape}")
        rows.append(MetricRow(name, n, repeat, float(value)))
    return rows


def check_same(lim: Setup, key: Array, metrics: Mapping[str, Metric], saved: Mapping[Key, MetricRow]) -> None:
    """Refuse another metric under a saved name. Functions cannot be compared, so their first three values are."""
    for name, metric in metrics.items():
        for _, n, repeat, old in sorted(row for row in saved.values() if row.metric == name)[:3]:
            value = measure(lim, key, n, repeat, {name: metric})[0].value
            if not np.isclose(value, old, rtol=1e-4, atol=0, equal_nan=True):
                raise ValueError(
                    f"the folder holds another metric named {name!r}: it gave {old:.6g} where this one gives "
                    f"{value:.6g}; choose another name"
                )
