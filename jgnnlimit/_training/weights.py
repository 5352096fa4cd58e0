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
from jgnnlimit._layers.functions import HIDDEN_WEIGHTS, hides_weights, modules_in, outermost
from jgnnlimit._layers.network import MPGNN, Layer
from jgnnlimit._pytree import Function, PyTree
from jgnnlimit._training.leaves import Net, describe, is_numeric, rebuild

FORMAT = 3
_DIGEST_BYTES = hashlib.sha256().digest_size


def check_visible(net: PyTree) -> None:
    """Refuse weights that a pytree cannot see: those in another library's object, or in a function's closure."""
    for leaf in jax.tree.leaves(net):
        holds_arrays = any(isinstance(part, jax.Array | np.ndarray) for part in getattr(leaf, "__dict__", {}).values())
        if not is_numeric(leaf) and (holds_arrays or hasattr(leaf, "state_dict") or hasattr(type(leaf), "__array__")):
            raise TypeError(
                f"the arrays of a {type(leaf).__name__} would be left out, as it is no pytree; convert a PyTorch "
                "module with from_pyg, and an array with jnp.asarray"
            )
    for name, value in [*(item for module in modules_in(net) for item in vars(module).items()), ("a leaf", net)]:
        parts = jax.tree.leaves(value, is_leaf=lambda node: isinstance(node, Function | nnx.Module))
        if any(hides_weights(part) for part in parts if callable(part) and not isinstance(part, nnx.Module)):
            raise ValueError(HIDDEN_WEIGHTS.format(name))


def _layer_kinds(tree: PyTree) -> str:
    """The kinds of the layers in a tree, as in "Conv, Update(MaxConv)"."""
    kinds = []
    for node in tree.layers if isinstance(tree, MPGNN) else outermost(tree, Layer | MPGNN):
        name, inner = type(node).__name__.strip("_"), _layer_kinds(node)
        kinds.append(inner if isinstance(node, MPGNN) else f"{name}({inner})" if inner else name)
    return ", ".join(kinds)


def _outer_layer_kinds(net: PyTree) -> str:
    """What formats 1 and 2 know of the layers."""
    layers = [net] if isinstance(net, Layer) else getattr(net, "layers", [])
    return ", ".join(type(layer).__name__.strip("_") for layer in layers if isinstance(layer, Layer))


def _is_key(array: jax.Array) -> bool:
    return jnp.issubdtype(jnp.result_type(array), jax.dtypes.prng_key)


def to_host(tree: PyTree) -> dict[str, np.ndarray]:
    """The numeric leaves as NumPy arrays, by name. A random key becomes its raw data."""
    arrays = {leaf.name: leaf.value for leaf in describe(tree) if is_numeric(leaf.value)}
    return {name: np.asarray(jax.random.key_data(a) if _is_key(a) else a) for name, a in arrays.items()}


def write(path: Path, net: PyTree, **extras: object) -> None:
    content = {"format": FORMAT, "layers": _layer_kinds([net]), "weights": to_host(net), **extras}
    if jax.process_index() == 0:
        # With `in_place` the entries keep their order, so the blank checksum comes last, and the real one replaces it.
        content["checksum"] = bytes(_DIGEST_BYTES)
        body = serialization.msgpack_serialize(content, in_place=True)[:-_DIGEST_BYTES]
        write_atomically(path, body + hashlib.sha256(body).digest())


def read(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    try:
        content = serialization.msgpack_restore(data)
    except Exception as error:  # Damage can surface as any error, even as a SyntaxError from an array's dtype.
        raise ValueError(f"{path} is not a file of weights, or is damaged or cut short") from error
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise ValueError(f"{path} is not a file of weights, or is damaged")
    has_checksum = content["format"] in (2, FORMAT) or "checksum" in content  # Format 1 has none.
    if has_checksum and hashlib.sha256(data[:-_DIGEST_BYTES]).digest() != data[-_DIGEST_BYTES:]:
        raise ValueError(f"{path} is damaged: its checksum does not match; use another copy of it")
    if content["format"] not in (1, 2, FORMAT):
        raise ValueError(
            f"{path} has format {content['format']}, and this release reads up to {FORMAT}; upgrade jgnnlimit"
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
    leaves, values = describe(like), list[Any]()
    for index, (name, value, _, first) in enumerate(leaves):
        if name not in saved:
            values.append(value)
        # A variable that appears twice stays shared, unless the file has different values for its two places.
        elif first < index and np.array_equal(saved[name], saved[leaves[first].name]):
            values.append(values[first])
        elif _is_key(value):
            values.append(jax.random.wrap_key_data(jnp.asarray(saved[name]), impl=jax.random.key_impl(value)))
        else:  # Only NumPy holds 64 bits whatever JAX's setting is.
            array = saved[name].astype(expected[name].dtype)
            values.append(array if isinstance(value, np.ndarray) else jnp.asarray(array))
    return rebuild(like, values)


def restore_network(like: Net, content: dict[str, Any], path: Path) -> Net:
    check_visible(like)
    kinds = _layer_kinds([like]) if content["format"] == FORMAT else _outer_layer_kinds(like)
    if content["layers"] != kinds:
        raise ValueError(f"{path} holds the layers ({content['layers']}), and the network has ({kinds})")
    return restore(like, content["weights"], str(path))


def save_weights(net: PyTree, path: str | os.PathLike[str]) -> None:
    """Save the arrays of a network to one file with a checksum, which is replaced in a single step.

    `net` may be any pytree. Functions in it, such as activations, are not saved.

    Raises:
        ValueError: If a function closes over a flax module, whose weights would be missing from the file.
        TypeError: For a PyTorch module or tensor, or another object that holds arrays and is no pytree.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jg.save_weights({"scale": jnp.array(0.5)}, f"{folder}/weights.msgpack")
        ...     print(jg.load_weights({"scale": jnp.array(1.0)}, f"{folder}/weights.msgpack")["scale"])
        0.5
    """
    check_visible(net)
    write(Path(path), net)


def load_weights(net: Net, path: str | os.PathLike[str]) -> Net:
    """A copy of `net` with the weights in a file from `save_weights` or `train`, in `net`'s dtypes.

    Raises:
        ValueError: If the file is damaged, or does not fit `net`. The message says what differs.
    """
    return restore_network(net, read(Path(path)), Path(path))
