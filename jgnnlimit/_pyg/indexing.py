"""PyTorch's own operations that use the graph: gathers along the edges, scatters back, and the loops among them."""

from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from jgnnlimit._pyg import reductions
from jgnnlimit._pyg.instructions import EdgeSet, End, Over, Ref
from jgnnlimit._pyg.tape import Adjacency, EdgeIndex, Meaning, Tape, tensors_in

# These operations make an EdgeIndex from another, if each row of the result still holds one end of the edges.
_REARRANGEMENTS = {"getitem", "select", "unbind", "flip", "stack", "clone", "data", "detach", "long", "to"}
_REARRANGEMENTS |= {"broadcast_to", "expand", "expand_as", "repeat", "reshape", "unsqueeze", "view"}
_LOOPS_REPLACED = EdgeSet("no_loops", extra_loops=1)  # The edges after remove_self_loops and then add_self_loops.


def record(tape: Tape, name: str, arguments: Sequence[Any], result: Any) -> bool:
    """Record an operation if it uses the graph, and say whether it does. `arguments` end with the keywords' values."""
    first = tape.meaning(tensors_in(arguments)[0])
    meanings: list[Meaning | None]
    if isinstance(first, EdgeIndex) and name in _REARRANGEMENTS:
        meanings = [_rearranged(tape, first, arguments, part) for part in tensors_in(result)]
    elif isinstance(first, Adjacency):
        meanings = [_of_matrix(tape, name, first, *arguments[1:])]
    else:
        meanings = [_RECORDS[name](tape, result, *arguments) if name in _RECORDS else None]
    if None in meanings:
        return False
    for part, meaning in zip(tensors_in(result), meanings, strict=True):
        tape.know(part, meaning)  # type: ignore[arg-type]
    return True


def within_rows(tape: Tape, tensor: Tensor, index: tuple[Any, ...], *value: Any) -> Ref:
    """Record `tensor[index]`, or the assignment of a `value` to it, for an index that keeps all nodes or edges."""
    arguments = tape.with_refs((tensor, index, *value))
    parts = [part for part in index if part is not None]
    if dots := [k for k, part in enumerate(parts) if part is Ellipsis]:
        parts[dots[0] : dots[0] + 1] = [slice(None)] * (tensor.ndim + 1 - len(parts))
    axis = tape.axis_of_rows(tensor)
    keeps_rows = axis is None or axis >= len(parts) or (isinstance(parts[axis], slice) and parts[axis] == slice(None))
    is_fixed = all(part.dtype != torch.bool and tape.axis_of_rows(part) is None for part in tensors_in(index))
    if not (keeps_rows and is_fixed):
        tape.refuse("indexing", "it picks out some of the nodes or edges, or by a mask; use torch.where or gather")
    return tape.apply("setitem" if value else "getitem", *arguments)


def grouped_by(tape: Tape, index: Tensor) -> EdgeSet | None:
    """The edges that `index` gives to each node, or None if it is `batch`."""
    if isinstance(meaning := tape.meaning(index), EdgeIndex) and len(meaning.ends) == 1:
        return meaning.into(0)
    if not tape.is_batch(index):
        tape.refuse("a reduction by other groups than the graph's", "its index must be a row of edge_index, or batch")
    return None


def scattered(tape: Tape, result: Tensor, src: Tensor, index: Tensor, dim: int, kind: str) -> Ref:
    """Record the reduction of `src` by the groups in `index`."""
    edges = grouped_by(tape, index)
    if dim % src.ndim != tape.axis_of_rows(src) or result.shape[dim] != (1 if edges is None else tape.nodes):
        tape.refuse(f"a reduction along dim {dim}", "it must take the edges to the nodes, or the nodes to the graph")
    return reductions.reduce(tape, kind, edges, tape.ref(src))


def _rearranged(tape: Tape, first: EdgeIndex, arguments: Sequence[Any], result: Tensor) -> EdgeIndex | None:
    """What `result` means, if each of its rows equals one end of the edges in an argument. Otherwise None."""
    if (axis := tape.first_axis_of_rows(result)) is None:
        return None

    def rows(tensor: Tensor, axis: int) -> Tensor:
        return tensor.movedim(axis, -1).reshape(-1, tensor.shape[axis])

    known: dict[End, Tensor] = {}
    for tensor in tensors_in(arguments):
        if isinstance(index := tape.meaning(tensor), EdgeIndex) and index.edges == first.edges and index.ends:
            known |= dict(zip(index.ends, rows(tensor, tape.first_axis_of_rows(tensor) or 0), strict=False))
    ends = [next((end for end in known if torch.equal(known[end], row)), None) for row in rows(result, axis)]
    if None in ends or result.is_floating_point():
        return None
    if len(set(ends)) == 1:
        return EdgeIndex(first.edges, (ends[0],))  # type: ignore[arg-type]
    has_two_rows = axis == 1 and result.shape[:-1] == (2,)
    return EdgeIndex(first.edges, tuple(ends)) if has_two_rows else None  # type: ignore[arg-type]


def _of_matrix(tape: Tape, name: str, matrix: Adjacency, *rest: Any) -> Meaning | None:
    """The meaning of an operation on an adj_t: a product with features, or one of the matrix's arrays."""
    if name in ("matmul", "mm", "sparse_mm", "spmm") and tape.axis_of_rows(rest[0]) == 0 and rest[0].ndim == 2:
        weights, sent = tape.apply("as_shape", matrix.values, (1, 1)), tape.at("source", tape.ref(rest[0]))
        kind = rest[1] if len(rest) > 1 else "sum"  # torch.sparse.mm takes a reduction after the features.
        return reductions.reduce(tape, kind, matrix.edges, tape.apply("mul", weights, sent))
    parts: dict[str, Meaning] = {
        "values": matrix.values,
        "col_indices": EdgeIndex(matrix.edges, ("source",)),
        "crow_indices": EdgeIndex(matrix.edges, ()),
    }
    return parts.get(name)


def _index_select(tape: Tape, result: Tensor, tensor: Tensor, dim: object, index: object) -> Ref | None:
    """Record a gather of the nodes' values at one end of each edge, or of a pooled value at each node."""
    if not isinstance(index, Tensor) or not isinstance(dim, int) or index.ndim != 1:
        return None
    meaning = tape.meaning(index)
    if isinstance(meaning, EdgeIndex) and meaning.ends and tape.axis_of_rows(tensor) == dim % tensor.ndim:
        return tape.at(meaning.ends[0], tape.ref(tensor)) if tensor.shape[dim] == tape.nodes else None
    if tape.is_batch(index) and tensor.shape[dim] == 1 and tape.axis_of_rows(tensor) is None:
        value = tape.ref(tensor)
        return tape.emit("broadcast", (value, tape[value].shape), tape[value].shape, Over.NODES)
    return None


def _getitem(tape: Tape, result: Tensor, tensor: Tensor, index: object) -> Ref | None:
    if _is_loop_mask(tape, index):  # Each node has one loop, so `values[row == col]` has a row for each node.
        return reductions.emit(tape, "loop", _LOOPS_REPLACED, tape.ref(tensor))
    if isinstance(index, Tensor) and index.dtype == torch.bool and tape.meaning(index) is None and index.all():
        value = tape.ref(tensor)
        if index.ndim == 1:
            return value
        is_one_graph = index.shape == (1, tape.nodes)  # The mask from to_dense_batch.
        return tape.apply("as_shape", value, tape[value].shape[1:]) if is_one_graph else None
    if isinstance(index, tuple) and not tensors_in(index[1:]):  # As in x[row, :2].
        rows = _index_select(tape, result, tensor, 0, index[0])
        return rows and tape.apply("getitem", rows, tape.with_refs((slice(None), *index[1:])))
    return _index_select(tape, result, tensor, 0, index)


def _setitem(tape: Tape, result: Tensor, tensor: Tensor, index: object, value: Any) -> Ref | None:
    if _is_loop_mask(tape, index):
        return reductions.on_added_loops(tape, tape.ref(tensor), tape.with_refs(value))
    if not isinstance(index, Tensor) or index.dtype != torch.bool or getattr(value, "ndim", 0):
        return None
    mask = tape.ref(index)
    mask = tape.apply("as_shape", mask, tape[mask].shape + (1,) * (tensor.ndim - index.ndim))
    return tape.apply("where", mask, tape.with_refs(value), tape.ref(tensor))


def _eq(tape: Tape, result: Tensor, first: object, second: object) -> Ref | None:
    """`row == col`, where all the loops are ones that the module has added."""
    if {tape.meaning(first), tape.meaning(second)} != {EdgeIndex(_LOOPS_REPLACED, (end,)) for end in get_args(End)}:
        return None
    return tape.emit("is_loop", (), (1,), Over.EDGES) if result.ndim == 1 else None


def _is_loop_mask(tape: Tape, index: object) -> bool:
    return isinstance(meaning := tape.meaning(index), Ref) and tape[meaning].operation == "is_loop"


def _cat(tape: Tape, result: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Ref | None:
    """The values of the edges, followed by those of the loops that `add_self_loops` has appended."""
    edges = tape.edge_sets.get(len(result))
    if dim % result.ndim or not edges or edges.missing_loops or edges.extra_loops != 1:
        return None
    is_edges_then_nodes = [tape.rows_of(len(part)) for part in parts] == [Over.EDGES, Over.NODES]
    return reductions.on_added_loops(tape, *map(tape.ref, parts)) if is_edges_then_nodes else None


def _scatter_add(tape: Tape, result: Tensor, start: Tensor, dim: int, index: Tensor, src: Tensor, *rest: Any) -> Any:
    if rest or not (isinstance(tape.meaning(index), EdgeIndex) or tape.is_batch(index)):
        return None
    if index.ndim > 1 and index.shape != src.shape:  # Only some columns are added.
        return None
    return tape.apply("add", tape.ref(start), scattered(tape, result, src, index, dim, "sum"))


def _bincount(tape: Tape, result: Tensor, index: Tensor, *rest: Any) -> Ref | None:
    src = tensors_in(rest) or [torch.ones(len(index))]
    return scattered(tape, result, src[0], index, 0, "sum")


# Each takes the tape, the result and PyTorch's arguments, and returns None if this call does not use the graph.
_RECORDS: dict[str, Any] = {
    "bincount": _bincount,
    **dict.fromkeys(["cat", "concat", "concatenate"], _cat),
    "eq": _eq,
    "getitem": _getitem,
    "index_add": _scatter_add,
    "index_select": _index_select,
    "scatter_add": _scatter_add,
    "setitem": _setitem,
}
