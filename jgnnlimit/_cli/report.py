"""What `jgnnlimit study` prints and writes."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jgnnlimit._files import write_atomically
from jgnnlimit._study.csv_file import as_text, to_csv
from jgnnlimit._study.result import Study, describe_slope


class Result(NamedTuple):
    names: dict[str, str | int]  # The columns that tell this study from the others.
    panel: str
    label: str
    study: Study


def print_slopes(results: list[Result]) -> None:
    headings = list(results[0].names)
    widths = [max(len(str(text)) for text in (name, *(r.names[name] for r in results))) for name in headings]

    def show(names: list[str], *figures: str) -> None:
        print("  ".join(map(str.ljust, names, widths)), " {:<22}{:>7}{:>11}{:>11}{:>13}".format(*figures))

    show(headings, "slope [95% interval]", "theory", "largest n", "its MAE", "limit error")
    for names, _, _, study in results:
        theory = "none" if study.theory_slope is None else f"{study.theory_slope:.2f}"
        table, largest = study.table(), study.sizes[-1]
        mae = table["mae"][table["n"] == largest].mean()
        figures = theory, str(largest), f"{mae:.2e}", f"{study.limit_errors[-1]:.1e}"
        show(list(map(str, names.values())), describe_slope(study.slope, study.slope_interval), *figures)
        # A study of a `local_limit` has no MAE, so its own table follows, which ends with the notes.
        for line in study.notes if study.nodewise else str(study).splitlines():
            print("   ", line)


def write_tables(out: Path, results: list[Result]) -> None:
    columns = "n", "repeat", "mae", "rms", "limit_error", "resolved"
    slope_columns = "slope", "slope_low", "slope_high", "theory_slope", "resolved"
    graphs: list[tuple[object, ...]] = [(*results[0].names, *columns)]
    slopes: list[tuple[object, ...]] = [(*results[0].names, *slope_columns)]
    for result in results:
        names = [as_text(str(value)) for value in result.names.values()]
        study, table = result.study, result.study.table()
        graphs += [(*names, *row) for row in zip(*(table[column].tolist() for column in columns), strict=True)]
        theory = np.nan if study.theory_slope is None else study.theory_slope
        slopes.append((*names, study.slope, *study.slope_interval.tolist(), theory, study.resolved.all()))
    write_atomically(out / "results.csv", to_csv(graphs).encode())
    write_atomically(out / "slopes.csv", to_csv(slopes).encode())


def write_figure(out: Path, results: list[Result]) -> None:
    """The panels share their axes, so that slopes can be compared by eye."""
    from matplotlib.figure import Figure  # Slow to import.

    titles = list(dict.fromkeys(result.panel for result in results))
    figure = Figure(figsize=(max(3.1 * len(titles), 5.5), 4.2), layout="constrained")
    panels = dict(zip(titles, figure.subplots(1, len(titles), sharey=True, squeeze=False)[0], strict=True))
    for result in results:
        result.study.plot(panels[result.panel], label=result.label).set_title(result.panel)
    for ax in panels.values():
        ax.label_outer()
        ax.grid(alpha=0.25)
    for kind in "png", "pdf":
        image = io.BytesIO()
        figure.savefig(image, format=kind, dpi=170)
        write_atomically(out / f"convergence.{kind}", image.getvalue())
