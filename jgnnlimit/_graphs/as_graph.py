"""A user's own graph: put its nodes in order, and settle whatever departs from the paper's graphs."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from jgnnlimit import _checks
from jgnnlimit._graphs import readers
from jgnnlimit._graphs.graphs import per_node
from jgnnlimit._graphs.readers import RawEdges, advice
from jgnnlimit._graphs.sparse_graph import SparseGraph
from jgnnlimit._reductions.tiles import take

# For each option: what it is needed for, and its choices.
_OPTIONS = {
    "duplicates": ("duplicate edges", ("sum", "max")),
    "self_loops": ("self loops", ("keep", "drop", "add")),
    "directed": ("edges whose reverse is missing or differs", ("keep", "symmetrize")),
    "large_weights": ("weights above 1", ("keep", "rescale")),
}
_FLOW = advice(
    "flow",
    '"column_to_row"',
    '"row_to_column" if entry [i, j] is a message from i to j, as in the matrices of NetworkX and of to_dense_adj',
)


def as_graph(
    graph: object = None,
    *,
    edge_index: object = None,
    edge_weight: object = None,
    size: int | None = None,
    duplicates: Literal["error", "sum", "max"] = "error",
    self_loops: Literal["error", "keep", "drop", "add"] = "error",
    directed: Literal["error", "keep", "symmetrize"] = "error",
    large_weights: Literal["error", "keep", "rescale"] = "error",
    weight: str | None = "auto",
    nodes: Iterable[Hashable] | Literal["sorted"] | None = None,
    flow: Literal["column_to_row", "row_to_column"] | None = None,
    latents: Float[ArrayLike, "n dim"] | None = None,
) -> SparseGraph:
    """Convert another library's graph. Whatever departs from the paper's graphs is an error until you choose.

    Args:
        graph: A NetworkX graph, PyTorch Geometric's data with `edge_index` or `adj_t`, or an adjacency matrix from
            NumPy, scipy.sparse, pandas or PyTorch, in which a zero or a masked entry is no edge.
        edge_index: In place of `graph`, an array of shape (2, edges). Messages flow from row 0 to row 1.
        edge_weight: A weight for each edge of `edge_index`. Default: 1.
        size: The number of nodes for `edge_index`. Default: its largest entry, plus one.
        duplicates: An edge listed twice gets the "sum" or the "max" of its weights. It is then one neighbour, also
            to a layer that ignores weights, where PyTorch Geometric would count it twice.
        self_loops: "keep" them, "drop" them, or "add" one of weight 1 wherever there is none.
        directed: "keep" edges whose reverse is missing or differs, or "symmetrize" with the larger weight.
        large_weights: "keep" weights above 1, or "rescale" all by the largest.
        weight: The attribute of the edges that holds their weights, or None for weights of 1. By default it is
            `weight` in NetworkX and `edge_weight` in PyTorch Geometric.
        nodes: The labels of the nodes in the order of your features' rows, or "sorted". With it, `edge_index` holds
            labels, such as IDs or names. Default: the order of NetworkX's `graph.nodes`, or of a matrix's rows.
        flow: Which way messages go in a matrix. It is needed if the matrix stays directed.
        latents: Each node's latent point, in the order of your features' rows, as `mae` needs it. Default: the `pos`
            of PyTorch Geometric's data, and otherwise the node's number.

    Returns:
        A sparse graph, whose `nodes` holds the label of each row.

    Raises:
        ValueError: Naming every choice that the graph still needs.

    Examples:
        >>> graph = jg.as_graph(edge_index=[[35, 1033], [1033, 40]], nodes="sorted", directed="symmetrize")
        >>> graph.size, graph.nodes.tolist()
        (3, [35, 40, 1033])
    """
    choices = dict(zip(_OPTIONS, (duplicates, self_loops, directed, large_weights), strict=True))
    for option, choice in choices.items():
        if choice not in ("error", *_OPTIONS[option][1]):
            raise ValueError(f"{option}={choice!r} is unknown; {_choices_text(option)}")
    if (graph is None) == (edge_index is None):
        raise ValueError("pass either graph or edge_index")
    if graph is not None:
        if edge_weight is not None or size is not None:
            raise ValueError("edge_weight and size go with edge_index; a graph carries its own")
        edges = readers.read(graph, weight)
    elif weight != "auto":
        raise ValueError("weight names an attribute of a graph; with edge_index, pass edge_weight")
    elif nodes is None:
        edges = readers.from_index(edge_index, edge_weight, size)
    else:
        edges = readers.from_labelled_index(edge_index, edge_weight)
    if weight is None:  # A blank cell of a matrix stays NaN, to be refused, as it may or may not be an edge.
        edges.weights = np.where(np.isnan(edges.weights), np.nan, 1)
    if nodes is None:
        _check_order(edges.labels or ())
    else:
        edges = _reorder(edges, nodes, may_add=graph is None)
    if size not in (None, edges.size):
        raise ValueError(f"size is {size}, but there are {edges.size} nodes; list isolated ones in nodes")
    if flow not in (None, "column_to_row", "row_to_column"):
        raise ValueError(f"flow={flow!r} is unknown; {_FLOW}")
    if flow is not None and not edges.from_matrix:
        raise ValueError("flow is for matrices; along a listed edge, messages go from its source to its target")
    if flow == "row_to_column":
        edges.senders, edges.receivers = edges.receivers, edges.senders
    count = _checks.integer(edges.size, "the number of nodes", minimum=2)
    slots, weights, found = _apply_choices(edges, choices)
    if problems := _problems(edges, choices, found, lacks_flow=edges.from_matrix and flow is None):
        raise ValueError("the graph has " + ". It also has ".join(problems))
    if not len(slots):
        raise ValueError("the graph has no edges")
    points = _positions(graph, edges) if latents is None else per_node(latents, "latents", count)
    numbers = jnp.arange(count, dtype="int32")[:, None]
    return SparseGraph(
        jnp.asarray(slots % count, "int32"),
        jnp.asarray(slots // count, "int32"),
        _checks.floating(weights),
        latents=numbers if points is None else points,
        numbers=None if points is None else numbers,
        self_loops=self_loops in ("keep", "add"),
        nodes=None if edges.labels is None else np.fromiter(edges.labels, object, count),
    )


def _choices_text(option: str) -> str:
    return advice(option, *(f'"{choice}"' for choice in _OPTIONS[option][1]))


def _as_numbers(labels: Sequence[Hashable]) -> list[int] | None:
    """The labels as integers if all are whole numbers, perhaps still the text that a file held."""
    numbers = [int(x) for x in labels if isinstance(x, Integral) or (isinstance(x, str) and x.isdecimal())]
    return numbers if len(numbers) == len(labels) else None


def _positions(graph: object, edges: RawEdges) -> Array | None:
    """The `pos` of PyTorch Geometric's data."""
    if (pos := getattr(graph, "pos", None)) is None or not hasattr(graph, "edge_index"):
        return None
    try:
        points = per_node(pos[:, None] if np.ndim(pos) == 1 else pos, "pos", edges.size)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{error}; delete the data's pos, or {advice('latents', '...')}") from None
    # Such data has labels only after `nodes=` has reordered it, and they are then the original numbers of the nodes.
    return points if edges.labels is None else take(points, jnp.asarray(edges.labels, "int32"))


def _check_order(labels: Sequence[Hashable]) -> None:
    """Refuse labels that look like row numbers, and so are likely to be used as such, but are out of order."""
    numbers = _as_numbers(labels)
    if numbers and max(numbers) < 2 * len(numbers) and numbers != sorted(numbers):
        first, second = next(pair for pair in itertools.pairwise(numbers) if pair[0] > pair[1])
        raise ValueError(
            f"the nodes are numbered but out of order ({first} comes before {second}), so the rows of features may "
            "follow either; " + advice("nodes", '"sorted"', "the labels in the order of your features")
        )


def _reorder(edges: RawEdges, nodes: Iterable[Hashable], *, may_add: bool) -> RawEdges:
    """Number the nodes in the order of `nodes`. If `may_add`, labels that no edge has are isolated nodes."""
    labels = range(edges.size) if edges.labels is None else edges.labels
    order = _sorted(labels, nodes) if isinstance(nodes, str) else readers.as_labels(nodes)
    numbers = {label: number for number, label in enumerate(order)}
    for listed, name in (order, "nodes"), (labels, "the graph"):
        if repeated := [label for label, count in Counter(listed).items() if count > 1]:
            raise ValueError(f"{name} has the label {repeated[0]!r} more than once")
    if missing := [label for label in labels if label not in numbers]:
        raise ValueError(f"nodes must list every node, but lacks {len(missing)}, such as {missing[0]!r}")
    if len(order) > len(labels) and not may_add:
        raise ValueError(f"nodes lists labels that the graph lacks, such as {next(iter(numbers.keys() - labels))!r}")
    new = np.array([numbers[label] for label in labels], np.int64)
    return dataclasses.replace(
        edges, senders=new[edges.senders], receivers=new[edges.receivers], size=len(order), labels=order
    )


def _sorted(labels: Sequence[Hashable], request: str) -> list[Hashable]:
    if request != "sorted":
        raise ValueError(f'nodes must be a list of labels, or "sorted", got {request!r}')
    keys: Sequence[Any] = _as_numbers(labels) or labels
    try:
        return [labels[index] for index in sorted(range(len(labels)), key=keys.__getitem__)]
    except TypeError as error:
        raise ValueError(f"the labels cannot be sorted ({error}); pass nodes= with their order") from None


def _apply_choices(edges: RawEdges, choices: Mapping[str, str]) -> tuple[np.ndarray, np.ndarray, dict[str, int]]:
    """Merge duplicates, and treat loops, directions and large weights as chosen.

    Return the slots in increasing order, their weights, and how many edges each option concerns. An edge's slot is its
    position in the flattened adjacency matrix.
    """
    size, found = int(edges.size), {}
    listed = edges.receivers * size + edges.senders
    weights = np.nan_to_num(edges.weights, posinf=0, neginf=0)  # _problems reports these.
    slots, weights = _merge(listed, weights, np.add if choices["duplicates"] == "sum" else np.maximum)
    found["duplicates"] = len(listed) - len(slots)

    loops = slots % (size + 1) == 0  # The diagonal's slots are the multiples of size + 1.
    found["self_loops"] = int(loops.sum())
    if choices["self_loops"] == "drop":
        slots, weights = slots[~loops], weights[~loops]

    reverse = slots % size * size + slots // size
    order = np.argsort(reverse)  # A search is many times faster for slots that come in order.
    partner = np.minimum(np.searchsorted(slots, reverse[order]), len(slots) - 1)
    is_mutual = (slots[partner] == reverse[order]) & np.isclose(weights[partner], weights[order], atol=0)
    found["directed"] = int((~is_mutual).sum())
    if choices["directed"] == "symmetrize":
        slots, weights = _merge(np.append(slots, reverse), np.tile(weights, 2), np.maximum)

    found["large_weights"] = int((weights > 1).sum())
    if choices["large_weights"] == "rescale":
        weights = weights / weights.max(initial=1)
    if choices["self_loops"] == "add":
        missing = np.setdiff1d(np.arange(size) * (size + 1), slots)
        slots, weights = _merge(np.append(slots, missing), np.append(weights, np.ones(len(missing))), np.add)
    return slots, weights, found


def _merge(slots: np.ndarray, weights: np.ndarray, combine: np.ufunc) -> tuple[np.ndarray, np.ndarray]:
    unique, position = np.unique(slots, return_inverse=True)
    merged = np.zeros(len(unique), weights.dtype if weights.dtype.kind == "f" else float)
    combine.at(merged, position, weights)
    return unique, merged


def _problems(edges: RawEdges, choices: Mapping[str, str], found: dict[str, int], lacks_flow: bool) -> list[str]:
    """Every reason to refuse the graph, even one that summing duplicates would add, so that the next call succeeds."""
    problems = []
    if bad := np.count_nonzero(~(np.isfinite(edges.weights) & (edges.weights >= 0))):
        problems.append(
            f"negative, blank (NaN) or infinite weights ({bad}); edge weights must be finite and non-negative, and in "
            "a matrix a missing edge is 0"
        )
    may_sum = choices["duplicates"] == "error" and found["duplicates"]
    if_summed = _apply_choices(edges, {**choices, "duplicates": "sum"})[2] if may_sum else found
    for option, (what, _) in _OPTIONS.items():
        if choices[option] == "error" and (found[option] or if_summed[option]):
            count = found[option] or f"{if_summed[option]}, if duplicates are summed"
            problems.append(f"{what} ({count}); {_choices_text(option)}")
    if lacks_flow and found["directed"] and choices["directed"] != "symmetrize":
        problems.append(f"a direction, which libraries write in opposite ways; to keep it, {_FLOW}")
    return problems
