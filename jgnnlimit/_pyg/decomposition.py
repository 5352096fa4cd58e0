"""Split an operation that has no JAX counterpart into operations of core ATen, which the recorder then writes down.

ATen is the library of primitives under PyTorch. The operation runs once more, on one node's or edge's row of each
operand, while PyTorch's dispatcher reports the primitives that it calls: its parts. So no part needs to know which axis
is that of the nodes. That is right only if the operation treats each row by itself, which `_is_row_wise` tests first.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from jgnnlimit._pyg.instructions import Over, Ref
from jgnnlimit._pyg.operations import OPERATIONS
from jgnnlimit._pyg.tape import Shape, Tape, tensors_in

# Two reasons for refusing an operation, as the error gives them.
ACROSS = "it works across nodes or edges; write it with their sum, mean, maximum, minimum or softmax"
RANDOM = "a limit needs a fixed function; call module.eval(), and for random features give the model noise="
# Besides pointwise operations, these take the same arguments in ATen as in OPERATIONS, the table of JAX counterparts.
_SAME_ARGUMENTS = {"addmm", "amax", "amin", "bmm", "cat", "linalg_vector_norm", "log_softmax", "mean", "mm", "softmax"}
_SAME_ARGUMENTS |= {"detach", "sum", "t", "to_copy", "transpose", "var"}
_UNSAFE_VIEWS = {"unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_ROWS_TRIED = 0, 1, 2, 3, -1
Apply = Callable[[str, Any, dict[str, Any], Any, Over], list[Ref] | None]  # `Recorder._apply`, for one call's parts.


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return torch.export.default_decompositions().materialize()


def record(tape: Tape, apply: Apply, name: str, function: Callable[..., Any], arguments: Any) -> list[Ref]:
    """Record a call of `function` part by part, and return its values. `arguments` is the pair (args, kwargs)."""
    operands = {id(tensor): tensor for tensor in tensors_in(arguments)}
    values = {key: tape.ref(tensor) for key, tensor in operands.items()}
    over = max(tape[value].over for value in values.values())  # Whether the result varies with nodes or edges.

    def call(tensors: dict[int, Tensor]) -> list[Tensor]:
        """Run the operation with these tensors in place of the operands that have their ids."""
        args, kwargs = jax.tree.map(lambda leaf: tensors.get(id(leaf), leaf), arguments)
        return tensors_in(function(*args, **kwargs))

    shapes = {key: tape[value].shape for key, value in values.items()}  # The tape keeps the shape of one row.
    if over >= Over.NODES and not _is_row_wise(tape, over, call, operands, shapes):
        is_random = not all(map(_close, *(call(_copies(operands)) for _ in range(2))))
        tape.refuse(name, RANDOM if is_random else ACROSS)
    one_row = {key: tape.know(_row(tensor, shapes[key], 0), values[key]) for key, tensor in operands.items()}
    with _Parts(tape, apply, name, over):
        rows = call(one_row)
    # The clone makes the result vary with `over`, even if its row is a constant.
    return [tape.apply_for_parts("clone", (tape.ref(row),), over)[0] for row in rows]


def _row(tensor: Tensor, shape: Shape, row: int) -> Tensor:
    """A copy of the slice that belongs to the node or edge number `row`. `shape` is that of the slice."""
    for axis, length in enumerate(shape):
        tensor = tensor if length == tensor.shape[axis] else tensor.narrow(axis, row * length, length)
    return tensor.detach().clone()


def _copies(tensors: dict[int, Tensor]) -> dict[int, Tensor]:
    """Clones to call the operation with, as it may change its operands in place."""
    return {key: tensor.clone() for key, tensor in tensors.items()}


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-3, atol=1e-4, equal_nan=True)


def _is_row_wise(
    tape: Tape, over: Over, call: Callable[..., list[Tensor]], operands: dict[int, Tensor], shapes: dict[int, Shape]
) -> bool:
    """Whether the operation gives some rows the same results alone as among all the others."""
    # The module's own rows may all be equal, and would then hide that they are mixed.
    generator, operands = torch.Generator().manual_seed(0), dict(operands)
    for key, tensor in operands.items():
        if tensor.shape != shapes[key] and tensor.is_floating_point():
            operands[key] = torch.rand(tensor.shape, generator=generator).to(tensor)
    together = call(_copies(operands))
    for row in _ROWS_TRIED:
        try:
            alone = call({key: _row(tensor, shapes[key], row) for key, tensor in operands.items()})
        except (RuntimeError, IndexError, ValueError):
            return False
        pairs = list(zip(alone, together, strict=False))
        if len(alone) != len(together) or not all(tape.is_one_row(part.shape, whole, over) for part, whole in pairs):
            return False
        if not all(_close(part, _row(whole, part.shape, row)) for part, whole in pairs):
            return False
    return True


class _Parts(TorchDispatchMode):
    """Hands the recorder each ATen operation that has a counterpart in JAX, and decomposes any other further."""

    def __init__(self, tape: Tape, apply: Apply, name: str, over: Over) -> None:
        super().__init__()
        self.tape, self.apply, self.name, self.over = tape, apply, name, over

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        tape, kwargs, name = self.tape, kwargs or {}, op.overloadpacket.__name__.strip("_")
        reads_only_shape = name.startswith("new_") or name.endswith("_like")
        if torch.Tag.nondeterministic_seeded in op.tags and op not in _decompositions():
            tape.refuse(self.name, RANDOM)
        if reads_only_shape or not any(map(tape.meaning, tensors_in(args, kwargs))):
            return op(*args, **kwargs)  # The result is a constant, which the tape stores if it is used.
        if values := self._record_part(op, name, args, kwargs):
            in_place = op.overloadpacket.__name__.endswith("_")
            with tape.changing(args[0], self.name) if in_place else contextlib.nullcontext():
                result = op(*args, **kwargs)
                # These views count as separate tensors in PyTorch. As copies, changing one leaves the others usable.
                if name in _UNSAFE_VIEWS:
                    result = jax.tree.map(torch.clone, result)
                for part, value in zip(tensors_in(result), values, strict=True):
                    tape.know(part, value)
            return result
        with self:  # PyTorch leaves this mode during the call, so enter it again to see the smaller parts.
            result = _decompositions().get(op, op.decompose)(*args, **kwargs)
        if result is NotImplemented:
            tape.refuse(self.name, f"it needs aten.{name}, which has no counterpart here; write it in other operations")
        return result

    def _record_part(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> list[Ref] | None:
        """Write a part on the tape and return its results, or return None if it has no counterpart."""
        is_pointwise = torch.Tag.pointwise in op.tags

        def apply(name: str, *arguments: Any) -> list[Ref] | None:
            result = op(*jax.tree.map(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, args), **kwargs)
            return self.apply(name, arguments, kwargs, result, self.over)

        if name.startswith("bitwise") and args[0].dtype == torch.bool:  # Layers pass booleans on as floats.
            name = name.replace("bitwise", "logical")
        if f"aten.{name}" in OPERATIONS:
            return apply(f"aten.{name}", *args)
        if name in _SAME_ARGUMENTS or (is_pointwise and name in OPERATIONS):
            return apply(name, *args)
        if is_pointwise and (function := getattr(jnp, name, getattr(jax.scipy.special, name, None))):
            return apply("pointwise", function, *args)
        if (op.is_view or name in _UNSAFE_VIEWS) and name != "as_strided":
            # On a contiguous copy, a view's strides and offset index the flattened row.
            views = tensors_in(op(args[0].clone(memory_format=torch.contiguous_format), *args[1:], **kwargs))
            return [self._view(args[0], view) for view in views]
        return None

    def _view(self, tensor: Tensor, view: Tensor) -> Ref:
        value = self.tape.ref(tensor)
        if view.is_contiguous() and view.numel() == tensor.numel():
            return self.tape.apply("as_shape", value, tuple(view.shape))
        return self.tape.apply("strided", value, tuple(view.shape), view.stride(), view.storage_offset())
