import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Test processes share a GPU.
os.environ["MPLBACKEND"] = "Agg"

import jax
import pytest

from jgnnlimit._reductions import tiles

jax.config.update("jax_enable_x64", True)


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield


@pytest.fixture
def set_tiles(monkeypatch):
    """Shrink the tiles, so that small graphs span several."""

    def shrink(targets, sources):
        jax.clear_caches()
        monkeypatch.setattr(tiles, "tile_sizes", lambda: tiles.TileSizes(targets, sources, targets, 2 * sources))

    yield shrink
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    yield
    jax.clear_caches()
