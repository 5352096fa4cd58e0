"""Run the file that `jgnnlimit study --setup` names."""

import contextlib
import hashlib
import re
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path

from jgnnlimit._limits.setup import Setup


def _call_setup(path: Path) -> object:
    """Let the file import its neighbours, hide the flags from it, and undo its `chdir`, which would move `--out`."""
    sys.path.insert(0, str(path.resolve().parent))
    flags, sys.argv = sys.argv, [str(path)]
    try:
        with contextlib.chdir(Path.cwd()):
            setup = runpy.run_path(str(path)).get("setup")
            return setup() if callable(setup) else None
    except Exception as error:  # The command prints a ValueError as one line, and the user needs the traceback.
        raise RuntimeError(f"{path} failed with the error above") from error
    finally:
        sys.argv = flags


def limits_in(path: Path) -> dict[str, Setup]:
    if not path.is_file():
        raise ValueError(f"--setup must be a Python file, and {path} is not a file")
    limits = _call_setup(path)
    if not isinstance(limits, Mapping) or not limits or not all(isinstance(lim, Setup) for lim in limits.values()):
        got = {k: type(v).__name__ for k, v in limits.items()} if isinstance(limits, Mapping) else type(limits).__name__
        raise ValueError(
            f"{path} must define setup(), which returns {{label: jg.limit(net, model, signal)}}, got {got}"
        )
    labelled = {str(label): lim for label, lim in limits.items()}
    if len(labelled) < len(limits):
        raise ValueError(f"setup() in {path} returns two labels that read the same")
    return labelled


def folder_name(label: str) -> str:
    """A name that every file system takes, and that no other label gets, whatever its case."""
    plain = re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")[:40]
    return f"{plain}-{hashlib.sha256(label.encode()).hexdigest()[:6]}".lstrip("-")
