"""The tape on which `from_pyg` records a PyTorch module while it runs on a small graph.

An instruction computes one row: the value at one node or edge. So its shape is the tensor's, with the axis of the nodes
or edges cut down to one of them, and its `over` says which of the two it varies with. A `Ref` points to an instruction.
"""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np
import torch
import torch_geometric
from torch import Tensor

from jgnnlimit._pyg.instructions import EdgeSet, End, Instruction, Over, Ref
from jgnnlimit._pyg.operations import OPERATIONS, Slice

_LIBRARIES = [Path(path).parent for path in (torch.__file__, torch_geometric.__file__, __file__)]
Shape = tuple[int, ...]


class NotCovered(BaseException):
    """The module does what cannot be converted. An `except Exception` in its own code cannot catch this."""


@dataclasses.dataclass(frozen=True)
class EdgeIndex:
    """An `edge_index` or one of its rows, as `ends` says. With no ends, it is the row pointers of a CSR `adj_t`."""

    edges: EdgeSet
    ends: tuple[End, ...] = ("source", "target")

    def into(self, row: int) -> EdgeSet:
        """The edges, for a scatter that uses this row as its index and so collects messages at that end."""
        return dataclasses.replace(self.edges, at=self.ends[row])


@dataclasses.dataclass(frozen=True)
class Adjacency:
    """A sparse `adj_t`, whose row i holds the edges into node i."""

    edges: EdgeSet
    values: Ref


@dataclasses.dataclass(frozen=True)
class Unusable:
    """A tensor that may be made and handed on, but not computed with. The error then gives `what` and `why`."""

    what: str
    why: str = ""


Meaning = Ref | EdgeIndex | Adjacency | Unusable


class Tape:
    """The instructions recorded so far, and the meaning of each tensor that the module has made.

    `nodes` is the size of the graph that the module runs on. No axis of a weight has that length, so an axis's length
    tells whether it runs over the nodes.
    """

    def __init__(self, module: torch.nn.Module, nodes: int) -> None:
        self.nodes = nodes
        self.edge_sets: dict[int, EdgeSet] = {}  # For each number of edges, the latest set of that size.
        self.program: list[Instruction] = []
        self.arrays: dict[str, np.ndarray] = {}  # Parameters, buffers and constants, by name.
        self.parameters: set[str] = set()  # Which of the arrays are parameters.
        self.features: set[int] = set()  # The instructions that feed a layer or a pooling, where `plan` may cut.
        # Softmax and GCN coefficients. A sum of messages times one of them becomes a single "reduce" instruction, and
        # this holds its kind, edges and detail, as `Instruction` defines them.
        self.coefficients: dict[Ref, tuple[str, EdgeSet, Ref | None]] = {}
        self.modules = [type(module).__name__]  # The names of the modules being run, outermost first.
        self.recording = True
        self.callers_of_len: dict[int, dict[str, Any]] = {}  # The globals of the user's code that calls len(tensor).
        self.functions = 0  # How many autograd Functions are running. PyTorch turns gradients off inside them.
        self._changed: set[int] = set()  # The addresses of the storages that have been changed in place.
        self._names = {id(tensor): name for name, tensor in [*module.named_parameters(), *module.named_buffers()]}
        self._meanings: dict[int, tuple[Tensor, Meaning]] = {}  # By id. Holding the tensor keeps its id from reuse.

    def __getitem__(self, ref: Ref) -> Instruction:
        return self.program[ref.index]

    @property
    def is_frozen(self) -> bool:
        """Whether the module is under its own `no_grad`."""
        return not (torch.is_grad_enabled() or self.functions)

    @property
    def has_float32(self) -> bool:
        """Whether any tensor is float32. Some of PyG's layers use it even in a module of float64."""
        return any(tensor.dtype == torch.float32 for tensor, _ in self._meanings.values())

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self.recording = self.recording, False
        try:
            yield
        finally:
            self.recording = before

    def refuse(self, what: str, why: str = "") -> NoReturn:
        """Stop the conversion, and name the last line of the user's code that ran under `running._record`."""
        frames = traceback.extract_stack()
        start = max(k for k, frame in enumerate(frames) if frame.name == "_record" and in_library(frame.filename))
        own = [frame for frame in frames[start:] if not in_library(frame.filename)]
        line = f", at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
        raise NotCovered(f"cannot convert {what} in {self.modules[-1]}{line}" + (f": {why}" if why else ""))

    # What tensors mean.

    def know(self, tensor: Tensor, meaning: Meaning) -> Tensor:
        """Note what a tensor means, and return it."""
        self._meanings[id(tensor)] = tensor, meaning
        if isinstance(meaning, EdgeIndex) and len(meaning.ends) == 2:
            self.edge_sets[tensor.shape[1]] = meaning.edges
        elif isinstance(meaning, Adjacency):
            self.edge_sets[len(tensor.values())] = meaning.edges
        return tensor

    def meaning(self, value: object) -> Meaning | None:
        """What a tensor means, or None if it depends on neither the input nor a weight."""
        # A parameter or a buffer goes on the tape when it is first used.
        if id(value) not in self._meanings and (id(value) in self._names or isinstance(value, torch.nn.Parameter)):
            name = self._names.get(id(value), f"parameter{len(self.arrays)}")
            if isinstance(value, torch.nn.Parameter):
                self.parameters.add(name)
            self.know(value, self._array(name, value))
        if id(value) in self._meanings:
            return self._meanings[id(value)][1]
        with self.paused():  # Asking for the storage is itself a PyTorch call, which would be recorded.
            changed = self._changed and isinstance(value, Tensor) and _memory(value) in self._changed
        return Unusable("a tensor that has been changed in place through a view") if changed else None

    def ref(self, tensor: Tensor) -> Ref:
        """The instruction that makes a tensor. One that the tape does not know becomes a constant."""
        meaning = self.meaning(tensor)
        if isinstance(meaning, Unusable):
            self.refuse(meaning.what, meaning.why)
        if isinstance(meaning, EdgeIndex | Adjacency):
            self.refuse(
                "a computation on edge_index or adj_t",
                "they may gather and scatter rows, be reversed, and gain or lose loops through torch_geometric.utils",
            )
        if meaning is not None:
            return meaning
        name, axis = f"constant{len(self.arrays)}", self.first_axis_of_rows(tensor)
        if axis is None:
            return self._array(name, tensor)
        if not (tensor == tensor.narrow(axis, 0, 1)).all():
            self.refuse(
                "a tensor that differs between nodes or edges, and does not come from the inputs",
                "node numbers, and edges built from them, mean nothing on another graph. Put values of the nodes among "
                "the features, and pool with PyG's global pooling",
            )
        row = self._array(name, tensor.narrow(axis, 0, 1))
        return self.emit("broadcast", (row, self[row].shape), self[row].shape, self.rows_of(tensor.shape[axis]))

    def with_refs(self, value: Any) -> Any:
        """Arguments as hashable values, with references in place of tensors."""
        if isinstance(value, Tensor):
            return self.ref(value)
        if isinstance(value, torch.dtype):
            return str(value)
        if isinstance(value, slice):
            return Slice(value.start, value.stop, value.step)
        if isinstance(value, list | tuple):
            return tuple(map(self.with_refs, value))
        return value

    @contextlib.contextmanager
    def changing(self, tensor: Tensor, name: str) -> Iterator[None]:
        """Wrap the in-place operation `name` and its recording. Other tensors in the same memory become unusable."""
        self.know(tensor, old := self.ref(tensor))  # A constant must go on the tape before its values change.
        self._changed.add(memory := _memory(tensor))
        shared = [other for other, _ in self._meanings.values() if other is not tensor and _memory(other) == memory]
        yield
        for other in shared:
            self.know(other, Unusable(f"a view of a tensor that {name} has changed in place"))
        if self.is_frozen and not self[old].frozen:
            self.know(tensor, self.apply("overwritten", old, self.ref(tensor)))

    def is_batch(self, value: object) -> bool:
        """Whether this is PyG's `batch` vector, which here puts every node in graph 0."""
        plain = isinstance(value, Tensor) and self.meaning(value) is None
        return plain and value.shape == (self.nodes,) and value.dtype == torch.long and not value.any()  # type: ignore[attr-defined]

    # Which axis is that of the nodes or edges.

    def rows_of(self, length: float) -> Over:
        """Whether an axis of this length runs over the nodes, the edges, or neither."""
        return Over.NODES if length == self.nodes else Over.EDGES if length in self.edge_sets else Over.NOTHING

    def first_axis_of_rows(self, tensor: Tensor) -> int | None:
        return next((axis for axis, length in enumerate(tensor.shape) if self.rows_of(length)), None)

    def axis_of_rows(self, tensor: Tensor) -> int | None:
        """The axis of the nodes or edges. The instruction tells it, as `view(-1, width)` may multiply its length."""
        meaning = self.meaning(tensor)
        if not isinstance(meaning, Ref):
            return self.first_axis_of_rows(tensor)
        return next((axis for axis, length in enumerate(self[meaning].shape) if length != tensor.shape[axis]), None)

    def is_one_row(self, shape: Shape, tensor: Tensor, over: Over) -> bool:
        """Whether `shape` is the tensor's, with one node or edge in place of all that it varies with."""
        row_counts = [full / one if one else 0 for one, full in zip(shape, tensor.shape, strict=False) if one != full]
        expected = [over] if over >= Over.NODES else []  # Only the axis of the nodes or edges may be shorter.
        return len(shape) == tensor.ndim and list(map(self.rows_of, row_counts)) == expected

    # Writing instructions.

    def emit(self, operation: str, arguments: tuple[Any, ...], shape: Sequence[int], over: Over) -> Ref:
        # Two kinds keep their gradient under `no_grad`: a weight, whose instruction also serves its later uses, and
        # "overwritten", which passes on the derivative that a tensor had before it was changed in place.
        frozen = self.is_frozen and operation not in ("array", "overwritten")
        self.program.append(Instruction(operation, arguments, tuple(shape), over, frozen))
        return Ref(len(self.program) - 1)

    def at(self, end: End, value: Ref) -> Ref:
        """The value of a node, read at this end of each edge."""
        return self.emit(end, (value,), self[value].shape, Over.EDGES)

    def apply(self, operation: str, *arguments: Any) -> Ref:
        return self.apply_for_parts(operation, arguments)[0]

    def apply_for_parts(self, operation: str, arguments: tuple[Any, ...], least: Over = Over.NOTHING) -> list[Ref]:
        """Emit one of OPERATIONS, and return a reference to each of its results.

        They vary with all that the arguments do, and at least with `least`. JAX raises an error for invalid arguments.
        """
        over = max([least, *(self[leaf].over for leaf in jax.tree.leaves(arguments) if isinstance(leaf, Ref))])

        def on_edge(leaf: Any) -> Any:
            """A pooled value reaches an edge through its source."""
            is_pooled = isinstance(leaf, Ref) and self[leaf].over == Over.GRAPH
            return self.at("source", leaf) if is_pooled and over == Over.EDGES else leaf

        def abstract(leaf: Any) -> Any:
            return jax.ShapeDtypeStruct(self[leaf].shape, np.float32) if isinstance(leaf, Ref) else leaf

        arguments = jax.tree.map(on_edge, arguments)
        results = _result_shapes(operation, jax.tree.map(abstract, arguments))
        if not isinstance(results, list | tuple):
            return [self.emit(operation, arguments, results.shape, over)]
        parts = self.emit(operation, arguments, results[0].shape, over)
        return [self.emit("part", (parts, k), result.shape, over) for k, result in enumerate(results)]

    def _array(self, name: str, tensor: Tensor) -> Ref:
        self.arrays[name] = tensor.detach().cpu().numpy().copy()
        return self.emit("array", (name,), tensor.shape, Over.NOTHING)


@functools.lru_cache(4096)
def _result_shapes(operation: str, arguments: tuple[Any, ...]) -> Any:
    def zeros(leaf: Any) -> Any:
        return jax.numpy.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf

    return jax.eval_shape(lambda: OPERATIONS[operation](*jax.tree.map(zeros, arguments)))


def _memory(tensor: Tensor) -> int:
    return (tensor if tensor.layout == torch.strided else tensor.values()).untyped_storage().data_ptr()


def in_library(filename: str) -> bool:
    # PyG compiles some of its methods from templates, into files named after its modules.
    path = Path(filename)
    return (
        any(map(path.is_relative_to, _LIBRARIES))
        or path.name.startswith("torch_geometric.")
        or "_propagate" in path.name
    )


def tensors_in(*values: object) -> list[Tensor]:
    """All tensors in nested containers. JAX would take PyTorch's own kinds of tuples for leaves."""
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple | dict):
            found += tensors_in(*(value.values() if isinstance(value, dict) else value))
    return found
