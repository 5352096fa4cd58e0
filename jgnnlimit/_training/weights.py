"""Weights on disk: one MessagePack file with a format version and a checksum, and no pickle."""

import hashlib
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, serialization

from jgnnlimit._files import write_atomically
from jgnnlimit._layers.functions import HIDDEN_WEIGHTS, hides_weights
from jgnnlimit._layers.network import Layer
from jgnnlimit._pytree import Function, PyTree
from jgnnlimit._training.leaves import Net, describe, rebuild

FORMAT = 2
LARGEST_FILE = 1 << 30
_DIGEST_BYTES = hashlib.sha256().digest_size


def check_visible(net: PyTree) -> None:
    """Refuse a network with a function that closes directly over a flax module, whose weights a pytree cannot see.

    A module that is reached through further references only draws a warning when the layer is made, as the function may
    not use it.
    """
    for _, module in nnx.iter_modules(net) if isinstance(net, nnx.Module) else ():
        for name, value in vars(module).items():
            if (isinstance(value, Function) or jax.tree_util.all_leaves([value])) and hides_weights(value, steps=1):
                raise ValueError(HIDDEN_WEIGHTS.format(name))


def _layer_kinds(net: PyTree) -> str:
    layers = [net] if isinstance(net, Layer) else getattr(net, "layers", [])
    return ", ".join(type(layer).__name__.strip("_") for layer in layers if isinstance(layer, Layer))


def _is_key(array: jax.Array) -> bool:
    return jnp.issubdtype(jnp.result_type(array), jax.dtypes.prng_key)


def to_host(tree: PyTree) -> dict[str, np.ndarray]:
    """The leaves as NumPy arrays, by name. A random key becomes its raw data."""
    return {name: np.asarray(jax.random.key_data(a) if _is_key(a) else a) for name, a, *_ in describe(tree)}


def write(path: Path, net: PyTree, **extras: object) -> None:
    check_visible(net)
    content = {"format": FORMAT, "layers": _layer_kinds(net), "weights": to_host(net), **extras}
    if jax.process_index() == 0:
        # With `in_place` the entries keep their order, so the blank checksum comes last, and the real one replaces it.
        content["checksum"] = bytes(_DIGEST_BYTES)
        body = serialization.msgpack_serialize(content, in_place=True)[:-_DIGEST_BYTES]
        write_atomically(path, body + hashlib.sha256(body).digest())


def read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(f"{path} is larger than 1 GB, the limit for a file of weights")
    data = path.read_bytes()
    try:
        content = serialization.msgpack_restore(data)
    except Exception as error:  # Damage can surface as any error, even as a SyntaxError from an array's dtype.
        raise ValueError(f"{path} is not a file of weights, or is damaged or cut short") from error
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise ValueError(f"{path} is not a file of weights, or is damaged")
    has_checksum = content["format"] == FORMAT or "checksum" in content  # Format 1 has none.
    if has_checksum and hashlib.sha256(data[:-_DIGEST_BYTES]).digest() != data[-_DIGEST_BYTES:]:
        raise ValueError(f"{path} is damaged: its checksum does not match; use another copy of it")
    if content["format"] not in (1, FORMAT):
        raise ValueError(
            f"{path} has format {content['format']}, and this release reads 1 and {FORMAT}; upgrade jgnnlimit"
        )
    if not content.keys() >= {"layers", "weights"}:
        raise ValueError(f"{path} is not a file of weights, or is damaged")
    return content


def restore(like: Net, saved: dict[str, np.ndarray], source: str) -> Net:
    """`like` with the saved arrays, which must have its names and shapes. `source` names them in an error."""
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
    leaves, values = describe(like), list[jax.Array]()
    for index, (name, value, _, first) in enumerate(leaves):
        # A variable that appears twice stays shared, unless the file has different values for its two places.
        if first < index and np.array_equal(saved[name], saved[leaves[first].name]):
            values.append(values[first])
        elif _is_key(value):
            values.append(jax.random.wrap_key_data(jnp.asarray(saved[name]), impl=jax.random.key_impl(value)))
        else:
            values.append(jnp.asarray(saved[name], expected[name].dtype))
    return rebuild(like, values)


def restore_network(like: Net, content: dict[str, Any], path: Path) -> Net:
    check_visible(like)
    if content["layers"] != _layer_kinds(like):
        raise ValueError(f"{path} holds the layers ({content['layers']}), and the network has ({_layer_kinds(like)})")
    return restore(like, content["weights"], str(path))


def save_weights(net: PyTree, path: str | os.PathLike[str]) -> None:
    """Save the arrays of a network to one file, with a checksum.

    Args:
        net: A network, or any pytree. Functions in it, such as activations, are not saved.
        path: The file, which is replaced in a single step.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jg.save_weights({"scale": jnp.array(0.5)}, f"{folder}/weights.msgpack")
        ...     print(jg.load_weights({"scale": jnp.array(1.0)}, f"{folder}/weights.msgpack")["scale"])
        0.5
    """
    write(Path(path), net)


def load_weights(net: Net, path: str | os.PathLike[str]) -> Net:
    """Read the weights in a file from `save_weights`, which has an example, or from `train`.

    Args:
        net: A network of the same shape as the saved one.
        path: The file.

    Returns:
        A copy of `net` with the file's weights, in `net`'s dtypes.

    Raises:
        ValueError: If the file is damaged, or does not fit `net`. The message says what differs.
    """
    return restore_network(net, read(Path(path)), Path(path))
