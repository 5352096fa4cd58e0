"""Record an operation at one node or edge, as operations of ATen.

ATen is the library of primitives under PyTorch. The operation runs once more, on one node's or edge's row of each
operand, while PyTorch's dispatcher reports the primitives that it calls: its parts. So no part needs to know which axis
is that of the nodes. That is right only if the operation treats each row by itself, which `_is_row_wise` tests first.
"""

import contextlib
import functools
import inspect
from collections import OrderedDict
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
RANDOM = (
    "a limit needs a fixed function; call module.eval(), and give a dropout training=self.training. For random "
    "features, give the model noise="
)
_CAST_TO = {torch.float32: "as_float", torch.float64: "as_float", torch.bool: "as_bool"}
_CAST_TO |= {torch.int32: "as_integer", torch.int64: "as_integer"}
_UNSAFE_VIEWS = {"unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_ROWS_TRIED = 0, 1, 2, 3, -1


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return torch.export.default_decompositions().materialize()


def record(tape: Tape, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Ref]:
    """Record a call of `function` part by part, and return its values."""
    leaves, structure = jax.tree.flatten((args, OrderedDict(kwargs)))
    operands = tensors_in(leaves)
    values = list(map(tape.ref, operands))
    over, shapes = max(tape[value].over for value in values), [tape[value].shape for value in values]

    def call(tensors: list[Tensor]) -> list[Tensor]:
        """Run the operation with these tensors in place of its operands."""
        given = iter(tensors)
        args, kwargs = jax.tree.unflatten(structure, [next(given) if isinstance(x, Tensor) else x for x in leaves])
        return tensors_in(function(*args, **kwargs))

    if over >= Over.NODES and not _is_row_wise(tape, over, call, operands, shapes):
        is_random = not all(map(_close, *(call(list(map(torch.clone, operands))) for _ in range(2))))
        tape.refuse(name, RANDOM if is_random else ACROSS)
    one_row = list(map(tape.know, map(row_of, operands, shapes), values))
    with _Parts(tape, name, function):
        rows = call(one_row)
    # A clone makes a result vary with `over`, even if its row is a constant.
    results = map(tape.ref, rows)
    return [row if tape[row].over == over else tape.apply_for_parts("clone", (row,), over)[0] for row in results]


def row_of(tensor: Tensor, shape: Shape, row: int = 0) -> Tensor:
    """A copy of the slice that belongs to the node or edge number `row`. `shape` is that of the slice."""
    for axis, length in enumerate(shape):
        tensor = tensor if length == tensor.shape[axis] else tensor.narrow(axis, row * length, length)
    return tensor.detach().clone()


def _close(first: Tensor, second: Tensor) -> bool:
    size = max([1, *(first[first.isfinite()] * 1.0).abs().tolist()])  # An entry near 0 has the rounding of the others.
    return torch.allclose(first, second, rtol=0, atol=1e-4 * size, equal_nan=True)


def _is_row_wise(
    tape: Tape, over: Over, call: Callable[..., list[Tensor]], operands: list[Tensor], shapes: list[Shape]
) -> bool:
    """Whether the operation gives some rows the same results alone as among all the others."""
    # The module's own rows may all be equal, and would then hide that they are mixed.
    generator, operands = torch.Generator().manual_seed(0), list(operands)
    for k, tensor in enumerate(operands):
        if tensor.shape != shapes[k] and tensor.is_floating_point():
            operands[k] = torch.rand(tensor.shape, generator=generator).to(tensor)
    together = call(list(map(torch.clone, operands)))  # The operation may change its operands in place.
    for row in _ROWS_TRIED:
        try:
            alone = call([row_of(tensor, shape, row) for tensor, shape in zip(operands, shapes, strict=True)])
        except (RuntimeError, IndexError, ValueError):
            return False
        if len(alone) != len(together) or not all(
            tape.is_one_row(part.shape, whole, over) and _close(part, row_of(whole, part.shape, row))
            for part, whole in zip(alone, together, strict=True)
        ):
            return False
    return True


class _Parts(TorchDispatchMode):
    """Writes down each ATen operation that has a counterpart in JAX, and decomposes any other further."""

    def __init__(self, tape: Tape, name: str, function: Callable[..., Any]) -> None:
        super().__init__()
        self.tape, self.name, self.function = tape, name, function

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        tape, kwargs, name = self.tape, kwargs or {}, op.overloadpacket.__name__.strip("_")
        reads_only_shape = name.startswith("new_") or name.endswith("_like")
        if torch.Tag.nondeterministic_seeded in op.tags and op not in _decompositions():
            tape.refuse(self.name, RANDOM)
        if name == "scalar_tensor" and self.function is torch.where:  # Saved weights hold no array for its numbers.
            return tape.know(op(*args, **kwargs), tape.apply("clone", args[0]))
        if reads_only_shape or not any(map(tape.meaning, tensors_in(args, kwargs))):
            return op(*args, **kwargs)  # The result is a constant, which the tape stores if it is used.
        if values := self._counterpart(op, name, args, kwargs) or self._views(op, name, args, kwargs):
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

    def _counterpart(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> list[Ref] | None:
        """Write a part on the tape and return its results, or return None if OPERATIONS has none for this call."""
        tape, kwargs = self.tape, {key: value for key, value in kwargs.items() if key != "memory_format"}
        if name == "to_copy":
            name, kwargs = _CAST_TO.get(kwargs.get("dtype", args[0].dtype), name), {}
        elif name == "embedding" and any(args[3:4]):
            tape.refuse("scale_grad_by_freq", "it counts over all nodes. Set it to False, which changes no output")
        elif name == "add" and torch.result_type(*args[:2]) == torch.bool:  # Layers pass truth values on as floats.
            name = "maximum"
        elif name.startswith("bitwise") and args[0].dtype == torch.bool:
            name = name.replace("bitwise", "logical")
        if name not in OPERATIONS and torch.Tag.pointwise in op.tags:
            function = getattr(jnp, name, getattr(jax.scipy.special, name, None))
            name, args = ("pointwise", (function, *args)) if function else (name, args)
        try:
            call = inspect.signature(OPERATIONS[name]).bind(*args, **kwargs)
            call.apply_defaults()
            arguments = tape.with_refs(call.args)
            if name == "sum" and (factors := _inner_product(tape, *arguments)):
                name, arguments = "inner", factors
            return tape.apply_for_parts(name, arguments)
        except (KeyError, TypeError, ValueError, IndexError):
            return None

    def _views(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> list[Ref] | None:
        """Any view can be read off a contiguous copy, on which its strides and offset index the flattened row."""
        if not (op.is_view or name in _UNSAFE_VIEWS) or name == "as_strided":
            return None
        tape, value = self.tape, self.tape.ref(args[0])
        return [
            tape.apply("as_shape", value, tuple(view.shape))
            if view.is_contiguous() and view.numel() == args[0].numel()
            else tape.apply("strided", value, tuple(view.shape), view.stride(), view.storage_offset())
            for view in tensors_in(op(args[0].clone(memory_format=torch.contiguous_format), *args[1:], **kwargs))
        ]


def _inner_product(tape: Tape, value: Ref, dim: object, keepdim: bool) -> tuple[Ref, ...] | None:
    """The factors of `(a * b).sum(-1)` on edges. As an einsum, it becomes a matrix product on a block of pairs."""
    product = tape[value]
    factors = tuple(Ref(index) for index in product.operands if tape.program[index].shape == product.shape)
    is_inner = product.operation == "mul" and product.over == Over.EDGES and dim == (-1,) and not keepdim
    return factors if is_inner and len(factors) == 2 else None
