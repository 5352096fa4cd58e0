"""The `jgnnlimit` command: flags in, files out."""

import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import jax
import tyro

from jgnnlimit._cli.study import study
from jgnnlimit._cli.train import train


def main(arguments: Sequence[str] | None = None) -> int:
    if jax.config.jax_compilation_cache_dir is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jgnnlimit"
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    warnings.filterwarnings("ignore", message="Error (reading|writing) persistent compilation cache")
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        tyro.extras.subcommand_cli_from_dict(
            {"study": study, "train": train},
            prog="jgnnlimit",
            description="What message-passing networks converge to on large random graphs, and how fast.",
            args=arguments,
        )
    except (ValueError, OSError, FloatingPointError, MemoryError, jax.errors.JaxRuntimeError) as error:
        print(f"jgnnlimit: {str(error).splitlines()[0]}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jgnnlimit: interrupted; the same command resumes", file=sys.stderr)
        return 130
    return 0
