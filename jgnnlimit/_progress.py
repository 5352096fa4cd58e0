"""The progress bar of studies and training."""

import contextlib
from collections.abc import Callable, Iterator

import jax
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


@contextlib.contextmanager
def progress_bar(total: float, *, shown: bool) -> Iterator[Callable[[float, str], None]]:
    """Yield `advance(amount, text)`. The bar appears on terminals only, and on one process of many."""
    console = Console(stderr=True)
    hidden = not (shown and (console.is_terminal or console.is_jupyter) and jax.process_index() == 0)
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task("compiling", total=total)
        yield lambda amount, text: bar.update(task, advance=amount, description=text)
