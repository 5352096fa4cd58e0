"""The few functions through which PyG's layers use the graph. While a module runs, each is recorded as one step.

They are plain Python functions without a hook. So they are watched through `sys.setprofile`, which sees a function by
its code wherever it was imported, and sees only this thread.
"""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.utils.checkpoint import CheckpointFunction
from torch_geometric import nn as pyg
from torch_geometric import utils
from torch_geometric.index import ptr2index
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils.sparse import set_sparse_value

from jgnnlimit._pyg import reductions
from jgnnlimit._pyg.indexing import grouped_by, scattered
from jgnnlimit._pyg.instructions import EdgeSet, Ref
from jgnnlimit._pyg.tape import Adjacency, EdgeIndex, Meaning, Tape, Unusable, in_library, tensors_in

IndexAndValues = tuple[Tensor, Tensor | None]  # An edge_index and its values, or an adj_t and None.


def _scatter(tape: Tape, result: Tensor, src: Tensor, index: Tensor, dim: int, reduce: str, **_: Any) -> None:
    tape.know(result, scattered(tape, result, src, index, dim, reduce))


def _softmax(tape: Tape, result: Tensor, src: Tensor, index: Tensor, dim: int, **_: Any) -> None:
    if dim % src.ndim != tape.axis_of_rows(src):
        tape.refuse(f"softmax along dim {dim}", "it must be the axis of the edges or nodes")
    tape.know(result, reductions.softmax(tape, grouped_by(tape, index), tape.ref(src)))


def _degree(tape: Tape, result: Tensor, index: Tensor, **_: Any) -> None:
    edges = grouped_by(tape, index)
    tape.know(result, reductions.reduce(tape, "sum", edges, reductions.ones(tape, tape.rows_of(len(index)))))


def _gcn_norm(
    tape: Tape, result: IndexAndValues, edge_index: Tensor, edge_weight: Tensor | None, **options: Any
) -> None:
    index, weight = _read(tape, edge_index, edge_weight)
    if options["add_self_loops"]:
        remaining = not isinstance(tape.meaning(edge_index), Adjacency)  # To a sparse matrix, PyG adds every loop.
        index, weight = _with_loops(tape, index, weight, 2.0 if options["improved"] else 1.0, remaining)
    if isinstance(weight, Unusable):
        tape.refuse(weight.what, weight.why)
    edges = index.into(1 if options["flow"] == "source_to_target" else 0)
    _write(tape, result, index, reductions.symmetric_weight(tape, edges, weight))


def _remove_loops(tape: Tape, result: IndexAndValues, edge_index: Tensor, edge_attr: Tensor | None, **_: Any) -> None:
    index, values = _read(tape, edge_index, edge_attr)
    _write(tape, result, EdgeIndex(EdgeSet("no_loops"), index.ends), values)


def _add_loops(
    tape: Tape, result: IndexAndValues, edge_index: Tensor, edge_attr: Tensor | None, **options: Any
) -> None:
    index, values = _read(tape, edge_index, edge_attr)
    _write(tape, result, *_with_loops(tape, index, values, options["fill_value"], options["remaining"]))


def _with_loops(
    tape: Tape, index: EdgeIndex, values: Ref | Unusable | None, fill: Any, remaining: bool
) -> tuple[EdgeIndex, Ref | Unusable | None]:
    """Add a loop of the value `fill` to each node, or with `remaining`, to those that have none."""
    old, fill = index.edges, 1.0 if fill is None else fill
    if remaining and old.view is None:
        edges = EdgeSet(missing_loops=True)
    else:
        edges = dataclasses.replace(old, extra_loops=1 if remaining else old.extra_loops + 1)
    looped = EdgeIndex(edges, index.ends)
    if not isinstance(values, Ref) or (remaining and old.has_added_loops and not old.has_repeated_loops):
        return looped, values
    if old.has_added_loops:
        return looped, Unusable("edge values after loops were added twice", "call remove_self_loops in between")
    if edges.missing_loops and isinstance(fill, str):
        why = "call remove_self_loops and add_self_loops in its place"
        return looped, Unusable(f'add_remaining_self_loops with fill_value="{fill}"', why)
    if isinstance(fill, str):
        fill = reductions.reduce(tape, fill, index.into(1), values)
    elif isinstance(fill, Tensor):
        fill = tape.ref(fill)
    if edges.missing_loops and fill == 1 and tape[values].operation == "edge_weight":
        return looped, values  # A graph gives its added loops the weight 1.
    return looped, reductions.on_added_loops(tape, values, fill)


def _read(tape: Tape, edge_index: Tensor, values: Tensor | None) -> tuple[EdgeIndex, Ref | Unusable | None]:
    """What the tape knows of an edge_index and its values, or of an adj_t."""
    index, meaning = tape.meaning(edge_index), tape.meaning(values)
    if isinstance(index, Adjacency):
        return EdgeIndex(index.edges), index.values
    if not isinstance(index, EdgeIndex):
        tape.refuse("other edges than the graph's", "forward must use the edge_index that it is given")
    if values is None:
        return index, None
    return index, meaning if isinstance(meaning, Unusable) else tape.ref(values)


def _write(tape: Tape, result: IndexAndValues, index: EdgeIndex, values: Meaning | None) -> None:
    """Tell the tape that `result` holds these edges and values, in whichever of the two forms it has."""
    if utils.is_torch_sparse_tensor(result[0]):
        tape.know(result[0], Adjacency(index.edges, values) if isinstance(values, Ref) else values or index)
        return
    tape.know(result[0], index)
    if values is not None:
        tape.know(result[1], values)


def _to_edge_index(tape: Tape, result: IndexAndValues, adj: Tensor, **_: Any) -> None:
    index, values = _read(tape, adj, None)
    _write(tape, result, EdgeIndex(index.edges, ("target", "source")), values)


def _set_sparse_value(tape: Tape, result: Tensor, adj: Tensor, value: Tensor, **_: Any) -> None:
    tape.know(result, Adjacency(_read(tape, adj, None)[0].edges, tape.ref(value)))


def _ptr2index(tape: Tape, result: Tensor, ptr: Tensor, **_: Any) -> None:
    if isinstance(index := tape.meaning(ptr), EdgeIndex):
        tape.know(result, EdgeIndex(index.edges, ("target",)))


def _to_dense_batch(tape: Tape, result: tuple[Tensor, Tensor], x: Tensor, **_: Any) -> None:
    if result[0].shape != (1, *x.shape):
        tape.refuse("to_dense_batch with max_num_nodes or batch_size", "leave them out")
    value = tape.ref(x)
    tape.know(result[0], tape.apply("as_shape", value, (1, *tape[value].shape)))


_RECORDS: dict[Callable[..., Any], Callable[..., None]] = {
    utils.scatter: _scatter,
    utils.softmax: _softmax,
    utils.degree: _degree,
    gcn_norm: _gcn_norm,
    utils.remove_self_loops: _remove_loops,
    utils.add_self_loops: functools.partial(_add_loops, remaining=False),
    utils.add_remaining_self_loops: functools.partial(_add_loops, remaining=True),
    utils.to_edge_index: _to_edge_index,
    set_sparse_value: _set_sparse_value,
    ptr2index: _ptr2index,
    utils.to_dense_batch: _to_dense_batch,
}
_APPLY = Function.apply.__code__  # Every autograd Function runs through this.
_NEIGHBOR_SEARCHES = {
    id(inspect.unwrap(function).__code__)
    for function in (pyg.knn, pyg.knn_graph, pyg.radius, pyg.radius_graph, pyg.approx_knn, pyg.nearest, pyg.fps)
}


def _enter_function(tape: Tape, function: type, arguments: object) -> None:
    """Only the forward of an autograd Function is recorded, so no derivative may pass through its arguments."""
    if tape.recording and not tape.is_frozen and function is not CheckpointFunction:  # A checkpoint only recomputes.
        with tape.paused():
            for tensor in tensors_in(arguments):
                if isinstance(value := tape.meaning(tensor), Ref):
                    tape.know(tensor, tape.apply("without_backward", function.__name__, value))
    tape.functions += 1


@contextlib.contextmanager
def recording_graph_functions(tape: Tape) -> Iterator[None]:
    """The tape pauses when one of these functions is called, and takes its arguments and result when it returns."""
    records = {id(inspect.unwrap(function).__code__): record for function, record in _RECORDS.items()}
    called: FrameType | None = None
    arguments: dict[str, Any] = {}

    def watch(frame: FrameType, event: str, result: Any) -> None:
        nonlocal called, arguments
        if event == "call" and id(frame.f_code) in records and tape.recording:
            called, arguments, tape.recording = frame, dict(frame.f_locals), False
        elif frame is called and event == "return":
            if result is not None:  # Otherwise it has raised an error.
                records[id(frame.f_code)](tape, result, **arguments)
            called, tape.recording = None, True
        elif frame.f_code is _APPLY and event == "call":
            _enter_function(tape, frame.f_locals["cls"], frame.f_locals["args"])
        elif frame.f_code is _APPLY and event == "return":
            tape.functions -= 1
        elif (
            frame.f_code is Tensor.__len__.__code__ and frame.f_back and not in_library(frame.f_back.f_code.co_filename)
        ):
            tape.callers_of_len[id(frame.f_back.f_globals)] = frame.f_back.f_globals
        elif event == "call" and id(frame.f_code) in _NEIGHBOR_SEARCHES:
            tape.refuse(
                frame.f_code.co_name,
                "forward builds its own graph. Let it take edge_index, and draw the graphs from a point_cloud",
            )

    profiler: Any = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield
    finally:
        if hasattr(profiler, "enable"):  # cProfile's profiler is not callable, so `setprofile` cannot restore it.
            profiler.enable()
        else:
            sys.setprofile(profiler)
