"""The `jgnnlimit` command, whose subcommands `study` and `train` write their results to files."""

import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import tyro
from rich.console import Console

import jgnnlimit
from jgnnlimit._cli.study import study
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
    own_process, status = arguments is None, 1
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
        return 0
    except _EXPECTED as error:
        print(f"jgnnlimit: {(str(error) or repr(error)).splitlines()[0]}", file=sys.stderr, flush=True)
    except Exception:
        traceback.print_exc()
    except KeyboardInterrupt:
        print("jgnnlimit: interrupted; the same command resumes", file=sys.stderr, flush=True)
        status = 130
    if own_process:  # Python would wait for a study in another thread, which may take hours. No saved result is lost.
        Console(stderr=True).show_cursor()  # A progress bar hides it.
        sys.stdout.flush()
        os._exit(status)
    return status
