"""Read other libraries' graphs as plain lists of edges. Of those libraries, only SciPy is imported.

A reader only lists what its container holds. It merges and drops nothing, so that every container meets the same
checks: those of `RawEdges` here, and then those of `as_graph`.
"""

import dataclasses
import sys
from collections.abc import Hashable, Iterable, Sequence
from numbers import Real
from typing import Any

import jax
import numpy as np
import scipy.sparse

LARGEST_GRAPH = 1 << 28
# Advice for errors that arise when a user's IDs, such as database keys, are taken for node numbers.
_IF_IDS = 'if those are IDs, pass nodes="sorted", or nodes= with the IDs in the order of your features'


@dataclasses.dataclass
class RawEdges:
    """Edges as the user's container holds them. Weights of None become ones."""

    senders: np.ndarray
    receivers: np.ndarray
    weights: Any
    size: int
    labels: Sequence[Hashable] | None = None  # What the user calls each node, if not by its number.
    from_matrix: bool = False  # If so, `as_graph` drops the zeros, and lets `flow` choose the direction.
    cautions: list[str] = dataclasses.field(default_factory=list)  # What the user should be warned of.

    def __post_init__(self) -> None:
        if self.size > LARGEST_GRAPH:
            raise ValueError(f"{self.size} nodes are too many, as the limit is 2^28; {_IF_IDS}")
        ends, count = np.append(self.senders, self.receivers), len(self.senders)
        if count and not 0 <= ends.min() <= ends.max() < self.size:
            raise ValueError(
                f"edges must join node numbers from 0 to {self.size - 1}, got {ends.min()} to {ends.max()}; {_IF_IDS}"
            )
        self.senders, self.receivers = self.senders.astype(np.int64), self.receivers.astype(np.int64)
        _refuse_blanks(self.labels or ())
        weights = np.ones(count) if self.weights is None else _real(self.weights)
        if weights.shape not in ((count,), (count, 1)):
            raise ValueError(f"the weights must have shape {(count,)}, one for each edge, got {weights.shape}")
        self.weights = weights.reshape(count)


def _is_a(value: object, module: str, name: str) -> bool:
    """`isinstance`, for a library that is loaded whenever one of its objects exists."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _array(values: Any) -> np.ndarray:
    """A NumPy array, with NaN for what a masked array hides."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return np.ma.filled(values.astype(object), np.nan)
    return np.asarray(values.detach().cpu() if _is_a(values, "torch", "Tensor") else values)


def _real(values: Any) -> np.ndarray:
    array = _array(values)
    if array.dtype.kind == "c":
        raise ValueError("the weights must hold real numbers, got complex ones")
    try:
        return array if array.dtype.kind in "biuf" else array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the weights must hold numbers, and no blanks: {error}") from None


def _refuse_blanks(labels: Iterable[Hashable]) -> None:
    for label in labels:  # NaN and NaT differ from themselves. pandas' NA has no truth value, so it goes by its type.
        if label is None or type(label).__name__ == "NAType" or label != label or label == "":
            raise ValueError(f"a node's label is blank ({label!r}); drop the edges and nodes whose label is missing")


def as_labels(nodes: Iterable[Hashable]) -> list[Hashable]:
    """Labels as Python's own values: the entries of a JAX or PyTorch array cannot be looked up."""
    is_array = isinstance(nodes, np.ndarray | jax.Array) or _is_a(nodes, "torch", "Tensor")
    return _array(nodes).tolist() if is_array else list(nodes)


def read(graph: Any, weight: str | None) -> RawEdges:
    """`weight` names the edges' attribute of weights. "auto" is the library's usual one, and None means ones."""
    if _is_a(graph, "torch_geometric.data", "HeteroData"):
        raise ValueError("a HeteroData has several kinds of nodes and edges; pass its to_homogeneous(), or one kind")
    # Attributes decide, not types, so that objects with the interface of PyTorch Geometric or NetworkX are read too.
    if hasattr(graph, "edge_index"):
        return _from_pyg(graph, weight)
    if hasattr(graph, "is_multigraph"):
        return _from_networkx(graph, weight)
    if weight not in ("auto", None):
        raise ValueError(f"weight={weight!r} names an attribute of edges, and a matrix has none; leave it out")
    if hasattr(graph, "to_edge_index"):
        raise ValueError(f"a {type(graph).__name__} is a graph already; for a sparse copy, pass its to_edge_index()")
    if _is_a(graph, "pandas", "DataFrame"):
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
        edges.cautions.append(
            f"edge_index names only {used:,} nodes, but its numbers make a graph of {edges.size:,}; {_IF_IDS}; if the "
            "other nodes are isolated, pass size="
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
    return index


def _entries(matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, tuple[int, ...]]:
    """The rows, columns and values of all that a sparse matrix stores, or of a dense one's non-zeros, and its shape."""
    if _is_a(matrix, "torch_sparse", "SparseTensor"):
        matrix = matrix.to_torch_sparse_coo_tensor()
    shape, is_torch = tuple(np.shape(matrix)), _is_a(matrix, "torch", "Tensor")
    if is_torch and (stored := matrix.detach().to_sparse_coo()).sparse_dim() == 2:
        rows, columns = _array(stored._indices())  # `indices()` needs `coalesce`, which would hide duplicates.
        return rows, columns, _array(stored._values()), shape[:2]  # A third axis holds a vector for each edge.
    if len(shape) != 2:
        raise _not_square(shape)
    if scipy.sparse.issparse(matrix):
        stored = matrix.tocoo()  # type: ignore[attr-defined]
        return stored.row, stored.col, stored.data, shape
    dense = _real(matrix.filled(0) if isinstance(matrix, np.ma.MaskedArray) else matrix)
    rows, columns = np.nonzero(dense)
    return rows, columns, dense[rows, columns], shape


def _not_square(shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"a graph must be a square matrix, a NetworkX graph or PyG data, got shape {shape}; pass a list of edges as "
        "as_graph(edge_index=...), of shape (2, edges)"
    )


def _square_size(shape: tuple[int, ...]) -> int:
    if shape[0] != shape[1]:
        raise _not_square(shape)
    return shape[0]


def _caution_on_missing_weights(weight: str | None, others: Sequence[str]) -> list[str]:
    """No edge has the attribute `weight`. Raise if the user named it; by default, warn if `others` hold numbers."""
    if weight not in ("auto", None):
        raise ValueError(f"no edge has the attribute {weight!r}; those with numbers are {others}")
    choices = " or ".join(f"weight={name!r}" for name in others)
    caution = f"every edge gets weight 1, though the edges carry numbers; pass {choices}, or weight=None to confirm"
    return [caution] if others and weight else []


def _from_pyg(data: Any, weight: str | None) -> RawEdges:
    is_pyg, name = _is_a(data, "torch_geometric.data", "Data"), "edge_weight" if weight == "auto" else weight
    values = getattr(data, name, None) if name else None
    if data.edge_index is not None:
        # Without attributes of nodes, PyTorch Geometric only guesses their number, so `from_index` may warn of IDs.
        highest = _array(data.edge_index).max(initial=0)
        guessed = is_pyg and data.x is None and "num_nodes" not in data and data.num_nodes == highest + 1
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
        if weight == "auto" and getattr(data, "edge_attr", None) is not None:
            raise ValueError('the data has edge_attr but no edge_weight; pass weight="edge_attr" or weight=None')
        count = len(edges.senders)
        arrays = [(key, value) for key, value in data.items() if _is_a(value, "torch", "Tensor")] if is_pyg else []
        per_edge = [key for key, value in arrays if value.shape in ((count,), (count, 1)) and "mask" not in key]
        # With as many edges as nodes, these may belong to the nodes, so only a name with "weight" counts.
        candidates = [key for key in per_edge if count != edges.size or "weight" in key]
        edges.cautions += _caution_on_missing_weights(weight, candidates)
    return edges


def _from_networkx(graph: Any, weight: str | None) -> RawEdges:
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    edges = [(numbers[u], numbers[v], attributes) for u, v, attributes in graph.edges(data=True)]
    name, cautions = "weight" if weight == "auto" else weight, list[str]()
    lacking = sum(name not in attributes for _, _, attributes in edges)
    if 0 < lacking < len(edges):
        cautions = [f"{lacking:,} of the {len(edges):,} edges have no {name!r}, and get weight 1"]
    elif lacking:
        found = {key: None for *_, attributes in edges for key, value in attributes.items() if isinstance(value, Real)}
        cautions = _caution_on_missing_weights(weight, list(found))
    edges += [] if graph.is_directed() else [(v, u, attributes) for u, v, attributes in edges if u != v]
    senders, receivers = np.array([edge[:2] for edge in edges], np.int64).reshape(-1, 2).T
    values = [attributes.get(name, 1.0) for _, _, attributes in edges]
    return RawEdges(senders, receivers, values, len(numbers), list(numbers), cautions=cautions)


def _from_frame(frame: Any) -> RawEdges:
    """Columns are matched to rows by label. A table such as a crosstab may have a node on one axis only."""
    rows, columns, values, shape = _entries(frame)
    _refuse_blanks([*frame.index, *frame.columns])
    # From a CSV file, pandas reads the same labels as numbers in the index and as text in the header.
    index, header = ([str(label).removesuffix(".0") for label in axis] for axis in frame.axes)
    labels = dict(zip(index, frame.index, strict=True))
    labels |= {text: label for text, label in zip(header, frame.columns, strict=True) if text not in labels}
    numbers = {text: number for number, text in enumerate(labels)}
    distinct = len(set(index)) == len(index) and len(set(header)) == len(header)
    unlabelled = any(_is_a(axis, "pandas", "RangeIndex") and axis.name is None for axis in frame.axes)
    # Axes with different labels may be two spellings of the same nodes, and the table is then read by position. They
    # are matched if a label that they share is at different positions, or if the header has a name, as in a crosstab.
    is_crosstab = frame.columns.name is not None and not set(index).isdisjoint(header)
    reordered = any(numbers[text] < len(index) and numbers[text] != place for place, text in enumerate(header))
    if distinct and (set(index) == set(header) or ((reordered or is_crosstab) and not unlabelled)):
        senders = np.array([numbers[text] for text in header], np.int64)[columns]
        return RawEdges(senders, rows, values, len(labels), list(labels.values()), from_matrix=True)
    # An index of 0, 1, 2, ... is pandas' default, and the labels are then in the header.
    named = frame.columns if list(frame.index) == list(range(len(index))) else frame.index
    caution = (
        "the table's row and column labels do not match one to one, so columns are taken in the order of the rows; "
        "give both the same labels, or pass its to_numpy()"
    )
    cautions = [] if unlabelled else [caution]
    return RawEdges(columns, rows, values, _square_size(shape), list(named), from_matrix=True, cautions=cautions)
