"""Watch each tensor operation of a running module, and tell those that use the graph from those at one node.

The module runs on real tensors, so its `isinstance` tests, shapes, hooks and in-place operations are PyTorch's own.
"""

import contextlib
import functools
import math
import operator
import traceback
from collections.abc import Callable
from numbers import Real
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from jgnnlimit._pyg import decomposition, indexing, reductions
from jgnnlimit._pyg.instructions import Over, Ref
from jgnnlimit._pyg.modules import REWRITES
from jgnnlimit._pyg.tape import Tape, Unusable, in_library, tensors_in

_IN_PLACE = {"iadd", "iand", "idiv", "imul", "ior", "ipow", "isub", "itruediv", "setitem"}
# These describe a tensor without reading its values. So does any property that is no tensor.
_METADATA = {"dim", "element_size", "format", "is_complex", "is_contiguous", "is_floating_point", "ndimension"}
_METADATA |= {"len", "numel", "repr", "size", "stride"}
# These make a new tensor, whose values do not depend on those of their argument.
_FRESH = {"full_like", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros", "ones_like", "zeros_like"}
_RESHAPES = {"flatten", "reshape", "reshape_as", "squeeze", "unflatten", "unsqueeze", "view", "view_as"}
_BROADCASTS = {"broadcast_to", "expand", "expand_as", "repeat", "repeat_interleave"}
_CASTS = {"cpu", "double", "float", "long", "to", "type", "type_as"}
_POOLS = {"amax", "amin", "max", "mean", "min", "sum"}


class Recorder(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(
        self, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Run one of PyTorch's functions and record it."""
        tape, kwargs = self.tape, kwargs or {}
        if not tape.recording:
            return function(*args, **kwargs)
        is_property = function.__name__ == "__get__"
        name = (function.__self__ if is_property else function).__name__.strip("_")
        if name in REWRITES:
            with self:  # PyTorch leaves this mode during the call, so enter it again to record the simpler functions.
                return REWRITES[name](tape, *args, **kwargs)
        if name.startswith(("rand", "bernoulli", "normal_", "uniform")) or name == "normal":
            tape.refuse(name, decomposition.RANDOM)
        if name in _FRESH or not any(tape.meaning(tensor) for tensor in tensors_in(args, kwargs)):
            return function(*args, **kwargs)
        if name in _METADATA or (is_property and not isinstance(function(*args), Tensor)):
            found = function(*args, **kwargs)
            return self._with_row_counts(found) if name in ("shape", "size") else found
        for tensor in tensors_in(args, kwargs):
            if isinstance(tape.meaning(tensor), Unusable):
                tape.ref(tensor)  # This raises the error that says why the tensor cannot be used.
        if kwargs.get("out") is not None:
            tape.refuse(f"{name} with out=", "use its result")
        has_suffix = function.__name__.endswith("_") and not function.__name__.endswith("__")
        in_place = has_suffix or name in _IN_PLACE or kwargs.get("inplace", False)
        with tape.changing(args[0], function.__name__) if in_place else contextlib.nullcontext():
            result = function(*args, **kwargs)
            if not (name in _CASTS | {"contiguous", "requires_grad"} and result is args[0]):
                self._record_call(name, function, args, kwargs, args[0] if in_place else result)
        return result

    def _with_row_counts(self, size: Any) -> Any:
        """Mark the lengths in a shape that count nodes or edges, so that their use can be refused."""
        if isinstance(size, int):
            return RowCount(size, self.tape) if self.tape.rows_of(size) else size
        return torch.Size(map(self._with_row_counts, size))

    def _record_call(self, name: str, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        tape = self.tape
        if not tensors_in(result) or name in ("nonzero", "unique", "masked_select"):
            tape.refuse(name, "shapes and branches must not depend on the values of tensors; use torch.where")
        if indexing.record(tape, name, _in_order(args, kwargs), result):
            return
        if name in _RESHAPES:
            self._record_reshape(name, args[0], result)
            return
        if name in _BROADCASTS and self._record_broadcast(args[0], result):
            return
        if name in ("getitem", "setitem"):
            args, name = (args[0], _index(args[1], len(args[0])), *args[2:]), "indexing"
        if any(isinstance(leaf, RowCount) for leaf in jax.tree.leaves((args, kwargs))):
            tape.with_refs(args)  # This refuses a computation on edge_index first, which is the more useful error.
            tape.refuse(f"{name} with the number of nodes or edges", "to divide a sum by it, take a mean")
        if name in _CASTS:  # In `x.to(other)`, the other tensor is no operand.
            function, args, kwargs = Tensor.to, (args[0], result.dtype), {}
        if name == "indexing":
            values = [indexing.within_rows(tape, *args)]
        elif name in _POOLS | {"softmax", "split"}:
            values = self._along_dim(name, function, *args, **kwargs)
        else:
            values = decomposition.record(tape, name, function, args, kwargs)
        for part, value in zip(tensors_in(result), values, strict=True):
            if isinstance(value, Ref) and not tape.is_one_row(tape[value].shape, part, tape[value].over):
                tape.refuse(name, decomposition.ACROSS)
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

    def _along_dim(self, name: str, function: Any, /, input: Tensor, *rest: Any, **kwargs: Any) -> list[Any]:
        """Record an operation whose `dim` may be the axis of the nodes or edges."""
        tape, axis = self.tape, self.tape.axis_of_rows(input)
        dim = kwargs.get("dim", kwargs.get("axis", rest[0] if rest else None))
        if name == "softmax" and dim is None:
            dim = int(input.ndim not in (1, 3))  # PyTorch's own choice.
        is_binary = bool(tensors_in(rest, kwargs))  # As in `torch.max(x, y)`.
        if axis is None or is_binary or not (dim is None or axis in np.mod([dim], input.ndim)):
            return decomposition.record(tape, name, function, (input, *rest), kwargs)
        value = tape.ref(input)
        if name == "softmax" and input.shape[axis] == tape.nodes:
            return [reductions.softmax(tape, None, value)]
        if name not in _POOLS:
            tape.refuse(name, decomposition.ACROSS)
        if (edges := tape.edge_sets.get(input.shape[axis] // tape[value].shape[axis])) is not None:
            # Edges are first reduced at their nodes. A node without any then holds 0, which only a sum ignores.
            if name == "mean" or not (name == "sum" or edges.has_added_loops):
                tape.refuse(f"{name} over all edges", "scatter them to the nodes first")
            value = reductions.reduce(tape, name, edges, value)
        # The pooled value keeps that axis, with one row, so the call's own `dim` still applies to it.
        row = tape.know(decomposition.row_of(input, tape[value].shape), reductions.reduce(tape, name, None, value))
        pooled, *indices = decomposition.record(tape, name, function, (row, *rest), kwargs)
        return [pooled, *(Unusable(f"the indices from {name}", "they are numbers of nodes") for _ in indices)]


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


def _in_order(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """All arguments of a gather or a scatter, in the order of PyTorch's signatures."""
    order = ["input", "tensors", "dim", "index", *kwargs]
    return [*args, *(kwargs[name] for name in sorted(kwargs, key=order.index))]


def _index(index: object, rows: int) -> tuple[Any, ...]:
    """The index as a tuple. `x[: x.size(0)]` becomes `x[:]`, so that it does not use the number of nodes."""
    parts = index if isinstance(index, tuple) else (index,)
    if isinstance(parts[0], slice) and isinstance(parts[0].stop, int) and parts[0].stop == rows:
        parts = slice(parts[0].start, None, parts[0].step), *parts[1:]
    return parts
