"""Weights on disk: one MessagePack file with a format version, and no pickle."""

import functools
import os
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, serialization

from jgnnlimit._files import write_atomically
from jgnnlimit._layers.network import HIDDEN_WEIGHTS, Layer, hides_weights
from jgnnlimit._pytree import Function, PyTree

FORMAT = 1
LARGEST_FILE = 1 << 30
Net = TypeVar("Net")


def named_arrays(tree: PyTree) -> dict[str, Any]:
    """The leaves by name. A flax variable counts as one leaf, as its insides differ between flax releases."""
    entries = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, nnx.Variable))
    name = functools.partial(jax.tree_util.keystr, simple=True, separator=".")
    return {name(path): leaf for path, node in entries for leaf in jax.tree.leaves(node)}


def check_visible(net: PyTree) -> None:
    """Refuse a network that keeps weights where a pytree cannot see them."""
    for _, module in nnx.iter_modules(net) if isinstance(net, nnx.Module) else ():
        for name, value in vars(module).items():
            if (isinstance(value, Function) or jax.tree_util.all_leaves([value])) and hides_weights(value):
                raise ValueError(HIDDEN_WEIGHTS.format(name))


def _layer_kinds(net: PyTree) -> str:
    layers = [net] if isinstance(net, Layer) else getattr(net, "layers", [])
    return ", ".join(type(layer).__name__.strip("_") for layer in layers if isinstance(layer, Layer))


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(array), jax.dtypes.prng_key)


def to_host(tree: PyTree) -> dict[str, np.ndarray]:
    return {name: np.asarray(jax.random.key_data(a) if _is_key(a) else a) for name, a in named_arrays(tree).items()}


def write(path: Path, net: PyTree, **extras: Any) -> None:
    check_visible(net)
    content = {"format": FORMAT, "layers": _layer_kinds(net), "weights": to_host(net), **extras}
    if jax.process_index() == 0:
        write_atomically(path, serialization.msgpack_serialize(content))


def read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(f"{path} is larger than 1 GB, the limit for a file of weights")
    try:
        content = serialization.msgpack_restore(path.read_bytes())
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a file of weights, or is cut short") from error
    if not isinstance(content, dict) or "format" not in content:
        raise ValueError(f"{path} is not a file of weights")
    if content["format"] != FORMAT:
        raise ValueError(f"{path} has format {content['format']}, and this release reads {FORMAT}; upgrade jgnnlimit")
    return content


def restore(like: Net, saved: dict[str, np.ndarray], source: str) -> Net:
    expected = to_host(like)
    differences = [f"{name} is not in the file" for name in expected if name not in saved]
    differences += [f"{name} is only in the file" for name in saved if name not in expected]
    differences += [
        f"{name} has shape {saved[name].shape} in the file and {array.shape} here"
        for name, array in expected.items()
        if name in saved and saved[name].shape != array.shape
    ]
    if differences:
        raise ValueError(f"{source} does not fit: " + "; ".join(differences[:4]) + "; ..." * (len(differences) > 4))
    leaves = [
        jax.random.wrap_key_data(jnp.asarray(saved[name]))
        if _is_key(leaf)
        else jnp.asarray(saved[name], expected[name].dtype)
        for name, leaf in named_arrays(like).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def restore_network(like: Net, content: dict[str, Any], path: Path) -> Net:
    check_visible(like)
    if content["layers"] != _layer_kinds(like):
        raise ValueError(f"{path} holds the layers ({content['layers']}), and the network has ({_layer_kinds(like)})")
    return restore(like, content["weights"], str(path))


def save_weights(net: PyTree, path: str | os.PathLike[str]) -> None:
    """Save the arrays of a network, or of any pytree, to one file. The file is replaced in a single step."""
    write(Path(path), net)


def load_weights(net: Net, path: str | os.PathLike[str]) -> Net:
    """Return a copy of `net` with the weights in a file from `save_weights` or `train`, in `net`'s dtypes."""
    return restore_network(net, read(Path(path)), Path(path))
