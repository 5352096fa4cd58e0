"""Files, written so that an interruption, or a second writer, loses nothing."""

import contextlib
import errno
import glob
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax

LEASE_SECONDS = 20.0


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file in one step: a reader, or a killed run, finds the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Refuse other writers of this file, and clear what a killed writer left of it."""
    if jax.process_index() > 0:
        yield  # This process will only read.
        return
    try:
        held = _lock(path.with_name(f".{path.name}"))
    except filelock.Timeout:
        raise BlockingIOError(f"another run is writing to {path}; wait for it to end, or choose another path") from None
    with held:
        for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
            leftover.unlink()
        yield


def _lock(stem: Path) -> Any:
    """Take a lock that ends with its process, however and on whichever host that ends."""
    try:
        return filelock.FileLock(f"{stem}.lock", fallback_to_soft=False).acquire(blocking=False)
    except OSError as error:
        if error.errno != errno.ENOSYS:
            raise
    # Some clusters' file systems have no locks. filelock's own substitute outlives a job on another host, but a lease
    # ends once its holder stops renewing it.
    return filelock.SoftFileLease(f"{stem}.lease", lease_duration=LEASE_SECONDS).acquire(timeout=2 * LEASE_SECONDS)
