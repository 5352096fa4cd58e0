"""The `jgnnlimit` command, whose subcommands `study` and `train` write their results to files."""

import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import tyro
from rich.console import Console

import jgnnlimit
from jgnnlimit._cli.study import WORKER, study
from jgnnlimit._cli.train import train

_DESCRIPTION = (
    "What message-passing networks converge to on large random graphs, and how fast. --version prints the release."
)
_EXPECTED = ValueError, OSError, FloatingPointError, MemoryError, jax.errors.JaxRuntimeError


def _speed_up_compilation() -> None:
    """Choose XLA's flags and keep compiled code on disk, unless the user has set either."""
    # Compiling takes half of a study's time. LLVM's expensive passes take a fifth of that, and gain nothing here.
    os.environ.setdefault("XLA_FLAGS", "--xla_llvm_disable_expensive_passes --xla_cpu_parallel_codegen_split_count=1")
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jgnnlimit"
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # A cache that cannot be used only costs time.
    warnings.filterwarnings("ignore", message="Error (reading|writing) persistent compilation cache")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. Without `arguments`, it reads those of the process."""
    own_process = arguments is None
    arguments = sys.argv[1:] if arguments is None else arguments
    if list(arguments) == ["--version"]:
        print("jgnnlimit", jgnnlimit.__version__)
        return 0
    _speed_up_compilation()
    try:
        commands: dict[str, Callable[..., None]] = {"study": study, "train": train}
        tyro.extras.subcommand_cli_from_dict(
            commands, prog="jgnnlimit", description=_DESCRIPTION, args=arguments or ["--help"]
        )
    except Exception as error:
        if isinstance(error, _EXPECTED):
            print(f"jgnnlimit: {(str(error) or repr(error)).splitlines()[0]}", file=sys.stderr, flush=True)
        else:
            traceback.print_exc()
        if own_process and any(thread.name.startswith(WORKER) for thread in threading.enumerate()):
            sys.stdout.flush()
            os._exit(1)  # Studies run two at a time, and Python would wait for the other, which may take hours.
        return 1
    except KeyboardInterrupt:
        Console(stderr=True).show_cursor()  # A progress bar hides the cursor, and redirects sys.stderr.
        print("jgnnlimit: interrupted; the same command resumes", file=sys.__stderr__, flush=True)
        os._exit(130)  # Threads would keep computing. Files are written so that a kill loses nothing.
    return 0
