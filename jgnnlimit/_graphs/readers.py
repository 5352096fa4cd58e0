"""Read other libraries' graphs as plain lists of edges. Of those libraries, only SciPy is imported.

A reader only lists what its container holds. It merges nothing, so that every container meets the same
checks: those of `RawEdges` here, and then those of `as_graph`.
"""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse

from jgnnlimit import _checks

LARGEST_GRAPH = 1 << 28


def advice(option: str, *values: str) -> str:
    """How to set an option. It names `as_graph`, as the user may have called a function that takes only a graph."""
    others = f", or {' or '.join(values[1:])}" if values[1:] else ""
    return f"use as_graph(..., {option}={values[0]}){others}"


# Advice for errors that arise when a user's IDs, such as database keys, are taken for node numbers.
_IF_IDS = 'if those are IDs, use as_graph(edge_index=..., nodes="sorted"), or the IDs in the order of your features'


@dataclasses.dataclass
class RawEdges:
    """Edges as the user's container holds them. Weights of None become ones."""

    senders: np.ndarray
    receivers: np.ndarray
    weights: Any
    size: int
    labels: Sequence[Hashable] | None = None  # What the user calls each node, if not by its number.
    from_matrix: bool = False  # If so, `flow` chooses the direction.

    def __post_init__(self) -> None:
        if self.size > LARGEST_GRAPH:
            raise ValueError(f"{self.size} nodes are too many, as the limit is 2^28; {_IF_IDS}")
        ends, count = np.append(self.senders, self.receivers), len(self.senders)
        if count and not 0 <= ends.min() <= ends.max() < self.size:
            raise ValueError(
                f"edges must join node numbers from 0 to {self.size - 1}, got {ends.min()} to {ends.max()}; {_IF_IDS}"
            )
        _refuse_blanks(self.labels or ())
        weights = np.ones(count) if self.weights is None else _real(self.weights)
        if weights.shape not in ((count,), (count, 1)):
            raise ValueError(f"the weights must have shape {(count,)}, one for each edge, got {weights.shape}")
        # A zero in a matrix is no edge, even if it is stored, so a sparse matrix means what its dense form does.
        kept = weights.reshape(count) != 0 if self.from_matrix else slice(None)
        self.senders, self.receivers = self.senders[kept].astype(np.int64), self.receivers[kept].astype(np.int64)
        self.weights = weights.reshape(count)[kept]


def _array(values: Any) -> np.ndarray:
    return np.asarray(_checks.plain(values))


def _real(values: Any) -> np.ndarray:
    array = _array(values)
    if array.dtype.kind == "c":
        raise ValueError("the weights must hold real numbers, got complex ones")
    try:
        return array if array.dtype in ("float32", "bool") else array.astype(float, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the weights must hold numbers, and no blanks: {error}") from None


def _refuse_blanks(labels: Iterable[Hashable]) -> None:
    for label in labels:  # NaN and NaT differ from themselves. pandas' NA has no truth value, so it goes by its type.
        if label is None or type(label).__name__ == "NAType" or label != label or label == "":
            raise ValueError(f"a node's label is blank ({label!r}); drop the edges and nodes whose label is missing")


def as_labels(nodes: Iterable[Hashable]) -> list[Hashable]:
    """Labels as Python's own values: the entries of a JAX or PyTorch array cannot be looked up."""
    return _array(nodes).tolist() if hasattr(nodes, "device") else list(nodes)


def read(graph: Any, weight: str | None) -> RawEdges:
    """`weight` names the edges' attribute of weights. "auto" is the library's usual one, and None means ones."""
    # Attributes decide, not types, so that no other library has to be imported.
    if hasattr(graph, "to_homogeneous"):
        raise ValueError("a HeteroData has several kinds of nodes and edges; pass its to_homogeneous(), or one kind")
    if hasattr(graph, "edge_index"):
        return _from_pyg(graph, weight)
    if hasattr(graph, "is_multigraph"):
        return _from_networkx(graph, weight)
    if weight not in ("auto", None):
        raise ValueError(f"weight={weight!r} names an attribute of edges, and a matrix has none; leave it out")
    if hasattr(graph, "to_edge_index"):
        raise ValueError(f"a {type(graph).__name__} is a graph already; for a sparse copy, pass its to_edge_index()")
    if hasattr(graph, "columns"):
        return _from_frame(graph)
    rows, columns, values, shape = _entries(graph)
    return RawEdges(columns, rows, values, _square_size(shape), from_matrix=True)


def from_index(edge_index: Any, edge_weight: Any, size: int | None) -> RawEdges:
    index = _pairs(edge_index)
    if index.dtype.kind not in "iu":
        raise ValueError(f"edge_index must be integers of shape (2, edges), got {index.dtype}; {_IF_IDS}")
    edges = RawEdges(index[0], index[1], edge_weight, int(index.max(initial=0)) + 1 if size is None else size)
    # If most nodes would be isolated, the entries are probably IDs.
    if size is None and 0 < (used := np.count_nonzero(np.bincount(index.astype(np.int64).ravel()))) < edges.size / 2:
        raise ValueError(
            f"edge_index names only {used:,} nodes, but its numbers make a graph of {edges.size:,}; {_IF_IDS}; if the "
            "other nodes are isolated, pass size= with edge_index, or set the data's num_nodes"
        )
    return edges


def from_labelled_index(edge_index: Any, edge_weight: Any) -> RawEdges:
    pairs = _pairs(edge_index)
    try:
        labels, index = np.unique(pairs, return_inverse=True)
    except TypeError:
        raise ValueError("edge_index must hold labels of one type, and none may be missing") from None
    senders, receivers = index.reshape(pairs.shape)
    return RawEdges(senders, receivers, edge_weight, len(labels), labels.tolist())


def _pairs(edge_index: Any) -> np.ndarray:
    index = _array(edge_index)
    if index.ndim != 2 or len(index) != 2:
        advice = "; transpose it" if index.shape[1:] == (2,) else ""
        raise ValueError(f"edge_index must be integers of shape (2, edges), got shape {index.shape}{advice}")
    if index.dtype.kind not in "iu":  # Among strings NumPy turns a NaN into "nan", so check the user's own list.
        _refuse_blanks(set(np.array(edge_index if index.dtype.kind == "U" else index, object).flat))
    if index.dtype.kind == "f" and (np.spacing(np.abs(index)) > 1).any():
        raise ValueError(f"edge_index holds IDs too large for {index.dtype}, which merges some; read them as integers")
    return index


def _entries(matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, tuple[int, ...]]:
    """The rows, columns and values of all that a sparse matrix stores, or of a dense one's non-zeros, and its shape."""
    if hasattr(matrix, "to_torch_sparse_coo_tensor"):  # A SparseTensor of torch_sparse.
        matrix = matrix.to_torch_sparse_coo_tensor()
    shape = tuple(np.shape(matrix))
    if hasattr(matrix, "to_sparse_coo") and (stored := matrix.detach().to_sparse_coo()).sparse_dim() == 2:
        rows, columns = _array(stored._indices())  # `indices()` needs `coalesce`, which would hide duplicates.
        return rows, columns, _array(stored._values()), shape[:2]  # A third axis holds a vector for each edge.
    if len(shape) != 2:
        _square_size(shape)  # This raises the error.
    if scipy.sparse.issparse(matrix):
        stored = matrix.tocoo()  # type: ignore[attr-defined]
        return stored.row, stored.col, stored.data, shape
    dense = _real(matrix.filled(0) if isinstance(matrix, np.ma.MaskedArray) else matrix)
    rows, columns = np.nonzero(dense)
    return rows, columns, dense[rows, columns], shape


def _square_size(shape: tuple[int, ...]) -> int:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(
            f"a graph must be a square matrix, a NetworkX graph or PyG data, got shape {shape}; pass a list of edges "
            "as as_graph(edge_index=...), of shape (2, edges)"
        )
    return shape[0]


def _check_unweighted(weight: str | None, others: Sequence[str]) -> None:
    """No edge has the attribute `weight`. That is an error if the user named it, or if `others` may be the weights."""
    if weight not in ("auto", None):
        raise ValueError(f"no edge has the attribute {weight!r}; those with numbers are {others}")
    if weight and others:
        choices = advice("weight", *map(repr, others), "None for weights of 1")
        raise ValueError(f"the edges carry numbers, which may be their weights; {choices}")


def _from_pyg(data: Any, weight: str | None) -> RawEdges:
    # A `Data` lists what it stores. The result of `to_edge_index` has only the attributes.
    fields = data.to_dict() if hasattr(data, "to_dict") else {"num_nodes": None}
    name = "edge_weight" if weight == "auto" else weight
    values = getattr(data, name, None) if name else None
    if data.edge_index is not None:
        # Without attributes of nodes, PyTorch Geometric only guesses their number, and the entries may be IDs.
        highest = _array(data.edge_index).max(initial=0)
        guessed = fields.keys().isdisjoint({"x", "pos", "num_nodes"}) and data.num_nodes == highest + 1
        edges = from_index(data.edge_index, values, None if guessed else getattr(data, "num_nodes", None))
    elif getattr(data, "adj_t", None) is not None:
        receivers, senders, stored, shape = _entries(data.adj_t)
        if data.num_nodes not in (None, _square_size(shape)):
            raise ValueError(f"adj_t has shape {shape}, but the data has {data.num_nodes} nodes")
        if name == "edge_weight" and (stored != 1).any():  # ToSparseTensor stores ones for edges without weights.
            values = stored
        edges = RawEdges(senders, receivers, values, shape[0])
    else:
        raise ValueError("the data has neither edge_index nor adj_t")
    if values is None:
        count = len(edges.senders)
        per_edge = [key for key, value in fields.items() if getattr(value, "shape", ()) in ((count,), (count, 1))]
        # With as many edges as nodes, these may belong to the nodes, so only a name with "weight" counts.
        others = {key for key in per_edge if "mask" not in key and (count != edges.size or "weight" in key)}
        _check_unweighted(weight, sorted(others | ({"edge_attr"} & fields.keys())))
    return edges


def _from_networkx(graph: Any, weight: str | None) -> RawEdges:
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    edges = [(numbers[u], numbers[v], attributes) for u, v, attributes in graph.edges(data=True)]
    name = "weight" if weight == "auto" else weight
    lacking = sum(name not in attributes for _, _, attributes in edges)
    if 0 < lacking < len(edges):
        raise ValueError(
            f"{lacking:,} of the {len(edges):,} edges have no {name!r}; give them one, or {advice('weight', 'None')}"
        )
    if lacking:
        found = {key: None for *_, attributes in edges for key, value in attributes.items() if isinstance(value, Real)}
        _check_unweighted(weight, list(found))
    edges += [] if graph.is_directed() else [(v, u, attributes) for u, v, attributes in edges if u != v]
    senders, receivers = np.array([edge[:2] for edge in edges], np.int64).reshape(-1, 2).T
    values = [attributes.get(name, 1.0) for _, _, attributes in edges]
    return RawEdges(senders, receivers, values, len(numbers), list(numbers))


def _from_frame(frame: Any) -> RawEdges:
    """Each label is a node, also if it is on one axis only. A table with an unlabelled axis is read by position."""
    rows, columns, values, shape = _entries(frame)
    _refuse_blanks([*frame.index, *frame.columns])
    # From a CSV file, pandas reads the same labels as numbers in the index and as text in the header.
    index, header = ([str(label).removesuffix(".0") for label in axis] for axis in frame.axes)
    # Where the user gave no labels, pandas puts a range without a name.
    labelled = [axis for axis in frame.axes if getattr(axis, "start", None) != 0 or axis.name is not None]
    if len(labelled) < 2 and set(index) != set(header):
        return RawEdges(columns, rows, values, _square_size(shape), list(*labelled), from_matrix=True)
    if set(index).isdisjoint(header) or len(set(index)) < len(index) or len(set(header)) < len(header):
        raise ValueError(
            "the table's row and column labels do not match, or repeat; give both axes the same labels, or pass the "
            "table's to_numpy() to read it by position"
        )
    labels = dict(zip(index, frame.index, strict=True))
    labels |= {text: label for text, label in zip(header, frame.columns, strict=True) if text not in labels}
    numbers = {text: number for number, text in enumerate(labels)}
    senders = np.array([numbers[text] for text in header], np.int64)[columns]
    return RawEdges(senders, rows, values, len(labels), list(labels.values()), from_matrix=True)
