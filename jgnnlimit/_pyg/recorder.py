"""Write down each tensor operation of a running module, or refuse it.

The module runs on real tensors, so its `isinstance` tests, shapes, hooks and in-place operations are PyTorch's own.
"""

import functools
import inspect
import math
import operator
import traceback
from collections.abc import Callable
from numbers import Real
from typing import Any

import jax
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from jgnnlimit._pyg import decomposition, indexing, reductions
from jgnnlimit._pyg.instructions import Over, Ref
from jgnnlimit._pyg.operations import OPERATIONS
from jgnnlimit._pyg.rewrites import REWRITES
from jgnnlimit._pyg.tape import Tape, Unusable, in_library, tensors_in

_IN_PLACE = {f"i{name}": name for name in ("add", "sub", "mul", "div", "pow", "and", "or")} | {"itruediv": "div"}
_ALIASES = {"clip": "clamp", "concat": "cat", "concatenate": "cat", "divide": "div", "multiply": "mul"} | _IN_PLACE
_ALIASES |= {"radd": "add", "rmul": "mul", "rtruediv": "rdiv", "truediv": "div", "T": "t", "data": "detach"}
# These describe a tensor without reading its values.
_METADATA = {
    "dim",
    "ndimension",
    "stride",
    "is_complex",
    "element_size",
    "is_contiguous",
    "is_floating_point",
    "len",
    "numel",
    "size",
    "repr",
    "format",
}
# These make a new tensor, whose values do not depend on those of their argument.
_FRESH = {"full_like", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros", "ones_like", "zeros_like"}
_RESHAPES = {"flatten", "reshape", "reshape_as", "squeeze", "unflatten", "unsqueeze", "view", "view_as"}
_BROADCASTS = {"broadcast_to", "expand", "expand_as", "repeat", "repeat_interleave"}
_CASTS = {"cpu", "double", "float", "long", "to", "type", "type_as"}
_CAST_TO = {torch.float32: "as_float", torch.float64: "as_float", torch.bool: "as_bool"}
_CAST_TO |= {torch.int32: "as_integer", torch.int64: "as_integer"}
_POOLS = {"amax", "amin", "max", "mean", "min", "sum"}


class Recorder(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(
        self, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Run one of PyTorch's functions and record it. `spelled` is the user's name for it, for errors."""
        tape, kwargs = self.tape, kwargs or {}
        if not tape.recording:
            return function(*args, **kwargs)
        is_property = function.__name__ == "__get__"
        spelled = (function.__self__ if is_property else function).__name__.strip("_")
        # The method `where` orders its arguments unlike the function in OPERATIONS, so it is left to `decomposition`.
        name = "Tensor.where" if function is Tensor.where else _ALIASES.get(spelled, spelled)
        if name in REWRITES:
            with self:  # PyTorch leaves this mode during the call, so enter it again to record the simpler functions.
                return REWRITES[name](tape, *args, **kwargs)
        if name.startswith(("rand", "bernoulli", "normal_", "uniform")) or name == "normal":
            tape.refuse(spelled, decomposition.RANDOM)
        if name in _FRESH or not any(tape.meaning(tensor) for tensor in tensors_in(args, kwargs)):
            return function(*args, **kwargs)
        if name in _METADATA or (is_property and not isinstance(function(*args), Tensor)):
            return self._with_row_counts(name, function(*args, **kwargs))
        for tensor in tensors_in(args, kwargs):
            if isinstance(tape.meaning(tensor), Unusable):
                tape.ref(tensor)  # This raises the error that says why the tensor cannot be used.
        if kwargs.get("out") is not None:
            tape.refuse(f"{spelled} with out=", "use its result")
        if not _is_in_place(function, spelled, kwargs):
            result = function(*args, **kwargs)
            self._record_call(spelled, name, function, args, kwargs, result)
            return result
        with tape.changing(args[0], function.__name__):
            result = function(*args, **kwargs)
            self._record_call(spelled, name, function, args, kwargs, args[0])
        return result

    def _with_row_counts(self, name: str, metadata: Any) -> Any:
        """Mark the lengths in a shape that count nodes or edges, so that their use can be refused."""
        if name not in ("size", "shape"):
            return metadata

        def marked(length: int) -> int:
            return RowCount(length, self.tape) if self.tape.rows_of(length) else length

        return marked(metadata) if isinstance(metadata, int) else torch.Size(map(marked, metadata))

    def _record_call(
        self, spelled: str, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        tape = self.tape
        if name in _CASTS | {"contiguous", "requires_grad"} and result is args[0]:
            return
        if not tensors_in(result) or name in ("nonzero", "unique", "masked_select"):
            tape.refuse(spelled, "shapes and branches must not depend on the values of tensors; use torch.where")
        if indexing.record(tape, name, _in_order(args, kwargs), result):
            return
        if name in _RESHAPES:
            self._record_reshape(name, args[0], result)
            return
        if name in _BROADCASTS and self._record_broadcast(args[0], result):
            return
        if name in ("getitem", "setitem"):
            args, spelled = (args[0], _index(args[1], len(args[0])), *args[2:]), "indexing"
        if any(isinstance(leaf, RowCount) for leaf in jax.tree.leaves((args, kwargs))):
            tape.with_refs(args)  # This refuses a computation on edge_index first, which is the more useful error.
            tape.refuse(f"{spelled} with the number of nodes or edges", "to divide a sum by it, take a mean")
        if name in _CASTS and result.is_floating_point():
            name = "to_copy"
        elif name in ("max", "min") and isinstance(result, tuple):
            result, indices = result
            tape.know(indices, Unusable(f"the indices from {name}", f"use arg{name}"))
        elif name in ("max", "min"):
            name = f"{name}imum" if len(tensors_in(args, kwargs)) == 2 else f"a{name}"
        apply = functools.partial(self._apply, spelled)
        values = apply(name, args, kwargs, result, Over.NOTHING)
        values = values or decomposition.record(tape, apply, spelled, function, (args, kwargs))
        for part, value in zip(tensors_in(result), values, strict=True):
            if not tape.is_one_row(tape[value].shape, part, tape[value].over):
                tape.refuse(spelled, decomposition.ACROSS)
            tape.know(part, value)

    def _record_reshape(self, name: str, tensor: Tensor, result: Tensor) -> None:
        """Each node's entries must keep their order, so the axes before that of the nodes must keep their size."""
        tape, value, shape = self.tape, self.tape.ref(tensor), list(result.shape)
        if (old_axis := tape.axis_of_rows(tensor)) is not None:
            rows, leading = tensor.shape[old_axis] // tape[value].shape[old_axis], math.prod(tensor.shape[:old_axis])
            candidates = (axis for axis, length in enumerate(shape) if length > 1)
            new_axis = next((axis for axis in candidates if math.prod(shape[:axis]) == leading), None)
            if new_axis is None or shape[new_axis] % rows:
                tape.refuse(name, "it mixes the rows of different nodes or edges; keep their axis as it is")
            shape[new_axis] //= rows
        tape.know(result, tape.emit("as_shape", (value, tuple(shape)), shape, tape[value].over))

    def _record_broadcast(self, tensor: Tensor, result: Tensor) -> bool:
        """Record a broadcast, which may add the axis of the nodes or edges, and return whether it is one.

        A repetition of an axis longer than 1 is not.
        """
        tape, value, axis = self.tape, self.tape.ref(tensor), self.tape.first_axis_of_rows(result)
        fits = all(old in (1, new) for old, new in zip(tensor.shape[::-1], result.shape[::-1], strict=False))
        if not fits or tensor.ndim > result.ndim or (axis is None and tape[value].over >= Over.NODES):
            return False
        shape = tuple(1 if k == axis else length for k, length in enumerate(result.shape))
        over = Over.NOTHING if axis is None else tape.rows_of(result.shape[axis])
        tape.know(result, *tape.apply_for_parts("broadcast", (value, shape), over))
        return True

    def _apply(
        self, spelled: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, least: Over
    ) -> list[Ref] | None:
        """Write the counterpart in OPERATIONS on the tape and return its values, or None if it has none for this call.

        The module's own calls come here, and so do the parts of those that are decomposed. The values vary with all
        that the arguments do, and at least with `least`.
        """
        tape = self.tape
        if name == "to_copy" and result.dtype in _CAST_TO:
            name, args, kwargs = _CAST_TO[result.dtype], args[:1], {}
        elif name == "embedding" and kwargs.get("max_norm") is None:
            if kwargs.get("scale_grad_by_freq"):
                tape.refuse("scale_grad_by_freq", "it counts over all nodes. Set it to False, which changes no output")
            args, kwargs = args[:2], {"padding_idx": kwargs.get("padding_idx")}
        elif name == "add" and result.dtype == torch.bool:  # This sum is an `or`, but layers pass booleans as floats.
            name = "maximum"
        try:
            call = inspect.signature(OPERATIONS[name]).bind(*args, **_options(kwargs))
        except (KeyError, TypeError):
            return None
        call.apply_defaults()
        if name in ("softmax", "log_softmax") and call.arguments["dim"] is None and args[0].ndim == 2:
            call.arguments["dim"] = 1
        arguments, first = tape.with_refs(call.args), tensors_in(args, kwargs)[0]
        if (axis := tape.axis_of_rows(first)) is not None and _crosses_rows(name, call.arguments, first.ndim, axis):
            if name == "softmax" and first.shape[axis] == tape.nodes:
                return [reductions.softmax(tape, None, arguments[0])]
            arguments = self._pooled(spelled, name, arguments[0], first, axis), *arguments[1:]
        if name == "sum" and (factors := _inner_product(tape, *arguments)):
            name, arguments = "inner", factors
        try:
            return tape.apply_for_parts(name, arguments, least)
        except (TypeError, ValueError, IndexError):
            return None

    def _pooled(self, spelled: str, name: str, value: Any, tensor: Tensor, axis: int) -> Ref:
        """Reduce over all nodes or edges. Their axis stays, with one row, so the call's own `dim` still applies."""
        tape = self.tape
        if name in ("getitem", "setitem"):
            tape.refuse(spelled, "it picks out some of the nodes or edges; keep them all, and use torch.where")
        if name not in _POOLS:
            tape.refuse(spelled, decomposition.ACROSS)
        rows = tensor.shape[axis] // tape[value].shape[axis]
        if (edges := tape.edge_sets.get(rows)) is not None:
            # Edges are first reduced at their nodes. A node without any then holds 0, which only a sum ignores.
            if name == "mean" or not (name == "sum" or edges.has_added_loops):
                tape.refuse(f"{spelled} over all edges", "scatter them to the nodes first")
            value = reductions.reduce(tape, name, edges, value)
        return reductions.reduce(tape, name, None, value)


class RowCount(int):
    """The number of nodes or edges. A comparison with a threshold would take another branch on a larger graph."""

    tape: Tape

    def __new__(cls, value: int, tape: Tape) -> "RowCount":
        count = super().__new__(cls, value)
        count.tape = tape
        return count

    def _compare(self, relation: Callable[[int, Any], bool], other: Any) -> bool:
        is_equality = relation in (operator.eq, operator.ne)
        if is_equality and isinstance(other, RowCount):  # This tells the axis of the nodes from that of the edges.
            return relation(int(self), int(other))
        # Every large graph compares with these thresholds as the example does.
        if self.tape.recording and isinstance(other, Real) and other not in (-1, 0, 1, 2, int(self)):
            # Libraries test the lengths of any two axes for equality, so there only the user's own code counts.
            caller = traceback.extract_stack(limit=2)[0].filename
            if not (is_equality and in_library(caller)):
                self.tape.refuse(f"a comparison of the number of nodes or edges with {other}")
        return relation(int(self), other)

    __lt__: Any = functools.partialmethod(_compare, operator.lt)
    __le__: Any = functools.partialmethod(_compare, operator.le)
    __gt__: Any = functools.partialmethod(_compare, operator.gt)
    __ge__: Any = functools.partialmethod(_compare, operator.ge)
    __eq__: Any = functools.partialmethod(_compare, operator.eq)
    __ne__: Any = functools.partialmethod(_compare, operator.ne)
    __hash__ = int.__hash__


def _is_in_place(function: Any, spelled: str, kwargs: dict[str, Any]) -> bool:
    has_suffix = function.__name__.endswith("_") and not function.__name__.endswith("__")
    return has_suffix or spelled in _IN_PLACE or spelled == "setitem" or kwargs.get("inplace", False)


def _in_order(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """All arguments of a gather or a scatter, in the order of PyTorch's signatures."""
    order = ["input", "tensors", "dim", "index", *kwargs]
    return [*args, *(kwargs[name] for name in sorted(kwargs, key=order.index))]


def _options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords under PyTorch's names in place of NumPy's, and without those that only say where a result goes."""
    names = {"axis": "dim", "keepdims": "keepdim"}
    return {names.get(name, name): value for name, value in kwargs.items() if name not in ("inplace", "memory_format")}


def _index(index: object, rows: int) -> tuple[Any, ...]:
    """The index as a tuple. `x[: x.size(0)]` becomes `x[:]`, so that it does not use the number of nodes."""
    parts = index if isinstance(index, tuple) else (index,)
    if isinstance(parts[0], slice) and isinstance(parts[0].stop, RowCount) and parts[0].stop == rows:
        parts = slice(parts[0].start, None, parts[0].step), *parts[1:]
    return parts


def _crosses_rows(name: str, arguments: dict[str, Any], ndim: int, axis: int) -> bool:
    """Whether an operation works along `axis`. Those that only move that axis do not."""
    if name in ("getitem", "setitem"):
        parts = [part for part in arguments["index"] if part is not None]
        dots = next((k for k, part in enumerate(parts) if part is Ellipsis), len(parts))
        before, after = parts[:dots], parts[dots + 1 :]
        part = [*before, *[slice(None)] * (ndim - len(before) - len(after)), *after][axis]
        return not (isinstance(part, slice) and part == slice(None))
    if name == "layer_norm":
        return axis >= ndim - len(arguments["shape"])
    if name == "group_norm":
        return axis > 0
    if name == "stack" or "dim" not in arguments:
        return False
    return arguments["dim"] is None or any(dim % ndim == axis for dim in jax.tree.leaves(arguments["dim"]))


def _inner_product(tape: Tape, value: Ref, dim: object, keepdim: bool) -> tuple[Ref, ...] | None:
    """The factors of `(a * b).sum(-1)` on edges. As an einsum, it becomes a matrix product on a block of pairs."""
    product = tape[value]
    factors = [
        factor for factor in product.arguments if isinstance(factor, Ref) and tape[factor].shape == product.shape
    ]
    is_inner = product.operation == "mul" and product.over == Over.EDGES and dim == -1 and not keepdim
    return tuple(factors) if is_inner and len(factors) == 2 else None
