"""The result of a convergence study."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from jgnnlimit._limits.solver import precision
from jgnnlimit._study.csv_file import Key
from jgnnlimit._study.plot_errors import Curve, across, draw, new_axes
from jgnnlimit._study.store import MetricRow, Row, SizeFacts

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TABLE_COLUMNS = "n", "repeat", "mae", "rms", "pooled", "limit_error", "resolved"
RESOLVED = 0.05  # The share of the mean MAE that the limit's own error may reach.
_FACTS = "limit_spread", "limit_size", "theory_slope", "dtype", "readout", "nodewise"


def fit_slope(sizes: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The least-squares slope of ln(errors) on ln(sizes), along the first axis."""
    x = np.log(sizes) - np.log(sizes).mean()
    with np.errstate(divide="ignore", invalid="ignore"):
        return x @ np.log(errors) / (x @ x)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Study:
    """The errors of graphs of each size. `print(study)` shows a table.

    - `sizes`: numbers of nodes, or the fan-outs of `NeighborSampling`.
    - `mae` and `rms`, of shape (sizes, repeats): each graph's largest and root-mean-square node error. They are
      NaN for a repeat that an unevenly extended study lacks, which all other figures leave out.
    - `slope` and `slope_interval`: the log-log slope of the mean MAE, and its 95% bootstrap interval. Sizes at the
      rounding floor are left out, and with fewer than two sizes left the slope is NaN.
    - `limit_errors`: the limit's own error at each size; `limit_error` is that at the size with the smallest mean
      MAE. It is infinite where the limit cannot tell how wrong it is.
    - `resolved`: for each size, whether that error is under 5% of the mean MAE.
    - `at_floor`: for each size, whether the MAE is only rounding.
    - `limit_spread` and `limit_size`: the largest range of a channel of the limit, and its largest absolute value.
    - `theory_slope`: the paper's rate, without logarithms, or None where no theorem gives one. A sparsity enters by its
      change from the smallest size to the largest; `load_study` gives the rate for the first call's sizes.
    - With a `readout`: `pooled`, `pooled_slope`, `pooled_slope_interval` and `pooled_limit_errors`. Unless
      `nodewise`, the node-wise figures are NaN.
    - `metrics`: the values of your own metrics by name, each of shape (sizes, repeats).
    - `mean_degrees` and `isolated`: for each size, the mean degree and the share of nodes without a neighbour in its
      first graphs. NaN where every pair is joined.
    - `notes`: sentences on whatever limits the meaning of these figures.
    """

    sizes: np.ndarray
    mae: np.ndarray
    rms: np.ndarray
    pooled: np.ndarray
    limit_errors: np.ndarray
    pooled_limit_errors: np.ndarray
    limit_spread: float
    limit_size: float
    theory_slope: float | None
    dtype: str
    readout: str | None
    nodewise: bool
    metrics: dict[str, np.ndarray]
    mean_degrees: np.ndarray
    isolated: np.ndarray
    _magnitudes: np.ndarray  # For each size, that of the output at which the MAE is attained.
    _held: np.ndarray  # Which graphs the study holds, of shape (sizes, repeats).
    _size_symbol: str
    _facts: Mapping[str, Any]  # As in the manifest.

    @classmethod
    def _from_rows(
        cls,
        rows: Mapping[Key, Row],
        sizes: Sequence[int],
        facts: Mapping[str, Any],
        size_facts: Mapping[int, SizeFacts],
        metrics: Mapping[Key, MetricRow],
    ) -> "Study":
        repeats, absent = 1 + max(repeat for _, repeat in rows), (np.nan,) * len(Row._fields)
        table = np.array([[rows.get((n, repeat), absent) for repeat in range(repeats)] for n in sizes], float)
        column = dict(zip(Row._fields, np.moveaxis(table, -1, 0), strict=True))
        held = ~np.isnan(column["n"])
        values = {key: row.value for key, row in metrics.items()}
        named = {
            name: np.array([[values.get((name, n, repeat), np.nan) for repeat in range(repeats)] for n in sizes])
            for name in dict.fromkeys(name for name, _, _ in metrics)
        }
        magnitudes, degrees, isolated = np.transpose([size_facts.get(n, (np.nan,) * 3) for n in sizes])
        return cls(
            sizes=np.array(sizes),
            **{name: column[name] for name in ("mae", "rms", "pooled")},
            limit_errors=column["limit_error"].max(1, where=held, initial=0),
            pooled_limit_errors=column["pooled_limit_error"].max(1, where=held, initial=0),
            **{name: facts[name] for name in _FACTS},
            metrics=named,
            mean_degrees=degrees,
            isolated=isolated,
            _magnitudes=np.where(np.isnan(magnitudes), facts["limit_size"], magnitudes),
            _held=held,
            _size_symbol=facts["size_symbol"],
            _facts=facts,
        )

    def _mean(self, values: np.ndarray) -> np.ndarray:
        return values.mean(1, where=self._held)

    def _band(self, values: np.ndarray) -> np.ndarray:
        """The 10% and the 90% quantile at each size."""
        return np.transpose([np.quantile(row[held], [0.1, 0.9]) for row, held in zip(values, self._held, strict=True)])

    def _is_resolved(self, errors: np.ndarray, limit_errors: np.ndarray) -> np.ndarray:
        return limit_errors <= RESOLVED * self._mean(errors)

    @property
    def limit_error(self) -> float:
        return float(self.limit_errors[np.argmin(self._mean(self.mae))])

    @property
    def at_floor(self) -> np.ndarray:
        return self._at_floor(self.mae)

    @property
    def resolved(self) -> np.ndarray:
        return self._is_resolved(self.mae, self.limit_errors)

    @property
    def slope(self) -> float:
        return self._fit(self.mae)[0]

    @property
    def slope_interval(self) -> np.ndarray:
        return self._fit(self.mae)[1]

    @property
    def pooled_slope(self) -> float:
        return self._fit(self.pooled)[0]

    @property
    def pooled_slope_interval(self) -> np.ndarray:
        return self._fit(self.pooled)[1]

    def _at_floor(self, errors: np.ndarray) -> np.ndarray:
        return self._mean(errors) <= rounding_floor(self.dtype, self._magnitudes)

    def _fit(self, errors: np.ndarray, smallest: int = 0) -> tuple[float, np.ndarray]:
        """Return the slope over the sizes from `smallest` on, and its 95% bootstrap interval."""
        kept = ~self._at_floor(errors) & (self.sizes >= smallest)
        sizes, rows = self.sizes[kept], [errors[k, self._held[k]] for k in np.flatnonzero(kept)]
        if len(sizes) < 2:
            return np.nan, np.full(2, np.nan)
        slope, rng = float(fit_slope(sizes, self._mean(errors)[kept])), np.random.default_rng(0)
        slopes = fit_slope(sizes, np.array([_resampled_means(row, rng) for row in rows]))
        if min(map(len, rows)) < 2 or not np.isfinite(slopes).all():
            return slope, np.full(2, np.nan)
        return slope, np.quantile(slopes, [0.025, 0.975])

    @property
    def notes(self) -> list[str]:
        return [*self._facts["doubts"], *self._notes_on_accuracy(), *self._notes_on_convergence()]

    def _listed(self, where: np.ndarray) -> str:
        return f"{self._size_symbol} = " + ", ".join(map(str, self.sizes[where]))

    def _notes_on_convergence(self) -> list[str]:
        notes, errors = [], self.mae if self.nodewise else self.pooled
        # An error may fall at first and then stall, so the last factor of 4 in size is also fitted by itself.
        for smallest in self.sizes.min(), self.sizes[self.sizes <= self.sizes.max() / 4].max(initial=0):
            slope, interval = self._fit(errors, smallest)
            if slope > -0.05 and interval[0] > -0.15 and 0 < 4 * smallest <= self.sizes.max():
                notes.append(
                    f"The error does not fall from {self._size_symbol} = {smallest} on: its slope there is "
                    f"{slope:z.2f}. These graphs are not approaching this limit at these sizes."
                )
                break
        if self._facts["bounded_degree"]:  # The limit itself has few neighbours, and so its own isolated nodes.
            return notes
        first, last = self.sizes.argmin(), self.sizes.argmax()
        ratios, span = self.mean_degrees / np.log(self.sizes), self.sizes[last] / self.sizes[first]
        stalls = span >= 2 and ratios[last] < ratios[first] * span**0.05  # Growth below n^0.05 counts as none.
        if self._facts["bernoulli"] and (ratios[last] < 1 or stalls):
            notes.append(
                f"The mean degree, {self.mean_degrees[last]:.3g} at n = {self.sizes[last]}, does not outgrow ln n. The "
                "worst node reaches this limit only if it does."
            )
        if (self.isolated > 0).any():
            notes.append(f"Some nodes are isolated at {self._listed(self.isolated > 0)}: their neighbours give 0.")
        return notes

    def _notes_on_accuracy(self) -> list[str]:
        listed = self._listed
        notes, broken = [], ~np.isfinite(self.mae if self.nodewise else self.pooled).all(1, where=self._held)
        if broken.any():
            notes.append(f"The network or its limit is not finite at {listed(broken)}.")
        if self.at_floor.any():
            rounded = self.dtype == "float32" and self._mean(self.mae)[self.at_floor].any()
            advice = " For float64, set JAX_ENABLE_X64=1." if rounded else ""
            notes.append(
                f"The MAE is exact to rounding at {listed(self.at_floor)}: it is at the {self.dtype} rounding floor, "
                f"and is left out of the slope.{advice}"
            )
        unknown = np.isinf(self.limit_errors) | np.isinf(self.pooled_limit_errors)
        if unknown.any():
            notes.append(
                f"The limit cannot tell its own error at {listed(unknown)}. The errors there, and their slope, are "
                "distances from a value that may itself be far off."
            )
        unresolved = ~self.resolved & ~self.at_floor & ~broken & ~np.isinf(self.limit_errors) & self.nodewise
        if unresolved.any():
            notes.append(
                f"The limit is unresolved at {listed(unresolved)}: its own error is above 5% of the mean MAE, so read "
                "those MAEs as uncertain by that error."
            )
        coarse = self.pooled_limit_errors > RESOLVED * self._mean(self.pooled)
        if (unresolved := coarse & ~self._at_floor(self.pooled) & ~unknown).any():
            notes.append(f"The limit's readout is unresolved at {listed(unresolved)}.")
        return notes

    def __repr__(self) -> str:
        errors, of_limit = (self.mae, self.limit_errors) if self.nodewise else (self.pooled, self.pooled_limit_errors)
        columns = {"mean MAE" if self.nodewise else f"{self.readout} pooled": self._mean(errors)}
        columns |= dict(zip(("10%", "90%"), self._band(errors), strict=True))
        columns |= ({"mean RMS": self._mean(self.rms)} if self.nodewise else {}) | {"limit error": of_limit}
        columns |= {f"{self.readout} pooled": self._mean(self.pooled)} if self.readout else {}
        columns |= {name: self._mean(values) for name, values in self.metrics.items()}
        marks = np.where(self._is_resolved(errors, of_limit), "", "  unresolved")
        marks = np.where(self._at_floor(errors), "  rounding floor", marks)
        marks = np.where(np.isinf(of_limit), "  limit unknown", marks)
        widths = {name: max(len(name) + 2, 13) for name in columns}
        lines = [f"{self._size_symbol:>8}" + "".join(f"{name:>{widths[name]}}" for name in columns)]
        for k, n in enumerate(self.sizes):
            lines.append(f"{n:>8}" + "".join(f"{columns[name][k]:>{widths[name]}.3e}" for name in columns) + marks[k])
        theory = f"; theory {self.theory_slope:.2f}" if self.theory_slope is not None else ""
        fewest, most = self._held.sum(1).min(), self._held.sum(1).max()
        graphs = most if fewest == most else f"{fewest} to {most}"
        lines.append(f"slope {describe_slope(*self._fit(errors))} over {graphs} graphs a size{theory}")
        if self.readout and self.nodewise:
            lines.append(f"slope of the pooled error {describe_slope(*self._fit(self.pooled))}")
        constant = ", so it is nearly constant" if self.limit_spread <= 1e-3 * self.limit_size else ""
        return "\n".join([*lines, f"the limit's spread is {self.limit_spread:.3g}{constant}", *self.notes])

    def table(self) -> dict[str, np.ndarray]:
        """A dict of columns with one row for each graph, for `pandas.DataFrame(study.table())`."""
        size, repeat = np.nonzero(self._held)
        errors = (values[self._held] for values in (self.mae, self.rms, self.pooled))
        columns = self.sizes[size], repeat, *errors, self.limit_errors[size], self.resolved[size]
        metrics = {name: values[self._held] for name, values in self.metrics.items()}
        return dict(zip(TABLE_COLUMNS, columns, strict=True)) | metrics

    def plot(
        self,
        ax: "Axes | None" = None,
        *,
        label: str | None = None,
        pooled: bool = False,
        predicted: Sequence[ArrayLike] | None = None,
        bound: Sequence[ArrayLike] | None = None,
        metric: str | None = None,
    ) -> "Axes":
        """Draw the mean error, its 10–90% band and the theoretical rate. Hollow markers are unresolved sizes.

        Args:
            ax: The matplotlib axes to draw on, which are returned. By default, those of a new figure.
            label: The curve's name in the legend.
            pooled: Draw the readout's error in place of the MAE, as a study that is not `nodewise` always does.
            predicted: For each size, a value or draws from `theory.predict_mae`.
            bound: For each size, a value from `theory.mae_bound`.
            metric: Draw one of `metrics` in place of the MAE, on a linear axis.
        """
        overlays = {name: v for name, v in {"predicted": predicted, "bound": bound}.items() if v is not None}
        return draw(self._curve(pooled or not self.nodewise, metric), self._size_symbol, ax, label, overlays)

    def _curve(self, pooled: bool, metric: str | None) -> Curve:
        if metric is not None:
            if metric not in self.metrics:
                raise ValueError(f"the study has no metric {metric!r}; it has {list(self.metrics)}")
            values, never = self.metrics[metric], np.zeros(len(self.sizes), bool)
            return Curve(metric, self.sizes, self._mean(values), self._band(values), None, None, never, never)
        if pooled and self.readout is None:
            raise ValueError("the study has no pooled error; run it with readout=")
        errors, of_limit = (self.pooled, self.pooled_limit_errors) if pooled else (self.mae, self.limit_errors)
        name = f"error of the {self.readout} readout" if pooled else "MAE"
        slope, unresolved = self._fit(errors)[0], ~self._is_resolved(errors, of_limit)
        mean, band = self._mean(errors), self._band(errors)
        return Curve(name, self.sizes, mean, band, slope, self.theory_slope, unresolved, self._at_floor(errors))


def plot_studies(
    studies: Mapping[str, Study | Sequence[Study]], ax: "Axes | None" = None, *, metric: str | None = None
) -> "Axes":
    """Draw several studies on one pair of axes, each under its label, and return the axes.

    Args:
        studies: The studies, by label. A list under one label, such as one study for each seed, gives one curve: the
            mean of theirs, in a band from the lowest to the highest. Its studies must have the same sizes.
        ax: Where to draw. By default, a new figure.
        metric: One of the studies' `metrics`, in place of the MAE.
    """
    if not isinstance(studies, Mapping) or not studies:
        raise TypeError("studies must map at least one label to a Study")
    ax = new_axes() if ax is None else ax
    for label, study in studies.items():
        group = [study] if isinstance(study, Study) else list(study)
        curves = [each._curve(not each.nodewise, metric) for each in group]
        draw(curves[0] if isinstance(study, Study) else across(curves), group[0]._size_symbol, ax, str(label), {})
    return ax


def _resampled_means(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """2000 bootstrap means, drawn a few at a time, as a study may have a million repeats."""
    return np.concatenate([rng.choice(values, (20, len(values))).mean(1) for _ in range(100)])


def rounding_floor(dtype: str, size: Any) -> Any:
    """The error below which outputs of the magnitude `size` differ only by rounding."""
    return 32 * precision(dtype) * size


def describe_slope(slope: float, interval: np.ndarray) -> str:
    if np.isnan(slope):
        return "not fitted"
    return f"{slope:z.2f}" + (f" [{interval[0]:.2f}, {interval[1]:.2f}]" if np.isfinite(interval).all() else "")
