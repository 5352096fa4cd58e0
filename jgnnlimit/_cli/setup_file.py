"""Run the file that `jgnnlimit study --setup` names."""

import contextlib
import hashlib
import inspect
import re
import runpy
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jgnnlimit as jg


@contextlib.contextmanager
def locating_errors(path: Path) -> Iterator[None]:
    """Turn an error that passed through the user's file into one line that says where."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if (line := _line_in(path, error)) is None:
            raise
        cause = error.msg if isinstance(error, SyntaxError) else str(error)
        cause = "the file must not exit" if isinstance(error, SystemExit) and not isinstance(error.code, str) else cause
        message = textwrap.shorten(f"{type(error).__name__}: {cause}", 1000).removesuffix(":")
        raise ValueError(f"{path}, line {line}: {message}") from error


def _line_in(path: Path, error: BaseException | None) -> int | None:
    """The innermost line of the file in an error, or in what caused it."""
    if error is None:
        return None
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    places += [(error.filename or "", error.lineno)] if isinstance(error, SyntaxError) else []
    lines = [line for name, line in places if Path(name).resolve() == path.resolve()]
    return _line_in(path, error.__cause__) or (lines[-1] if lines else None)


@contextlib.contextmanager
def _as_script(path: Path) -> Iterator[None]:
    """Let the file import its neighbours, hide the flags from it, and undo its `chdir`, which would move `--out`."""
    sys.path.insert(0, str(path.resolve().parent))
    flags, sys.argv = sys.argv, [str(path)]
    try:
        with contextlib.chdir(Path.cwd()):
            yield
    finally:
        sys.argv = flags


def _needs_arguments(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


def limits_in(path: Path) -> dict[str, jg.Limit]:
    if not path.is_file():
        raise ValueError(f"--setup must be a Python file, and {path} is not a file")
    if b"\0" in path.read_bytes():  # Python names no file or line for this.
        raise ValueError(f"{path} is not UTF-8 text; --setup takes a Python file, saved as UTF-8")
    with _as_script(path):
        with locating_errors(path):
            setup = runpy.run_path(str(path)).get("setup")
        if not callable(setup) or _needs_arguments(setup):
            raise ValueError(
                f"{path} must define setup(), which takes no argument and returns "
                "{label: jg.limit(net, model, signal)}"
            )
        with locating_errors(path):
            limits = setup()
    if not isinstance(limits, Mapping) or not limits or not all(isinstance(lim, jg.Limit) for lim in limits.values()):
        got = {k: type(v).__name__ for k, v in limits.items()} if isinstance(limits, Mapping) else type(limits).__name__
        raise ValueError(f"setup() in {path} must return {{label: jg.limit(net, model, signal)}}, got {got}")
    labelled = {str(label): lim for label, lim in limits.items()}
    if len(labelled) < len(limits):
        raise ValueError(f"setup() in {path} returns two labels that read the same")
    return labelled


def folder_name(label: str) -> str:
    """A name that every file system takes, and that no other label gets, whatever its case."""
    plain = re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")[:40]
    return f"{plain}-{hashlib.sha256(label.encode()).hexdigest()[:6]}".lstrip("-")
