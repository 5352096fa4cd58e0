"""A recorded `forward`: a list of instructions, each of which makes one value from earlier ones.

A value with a row for each node or edge is computed one row at a time, as an array in which that axis has length 1. So
PyTorch's `dim` arguments keep their meaning.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import jax
from jax import Array

from jgnnlimit._pyg.operations import OPERATIONS

End = Literal["source", "target"]
X, POS = 0, 1  # The places of the two inputs in every program.


class Over(enum.IntEnum):
    """What a value varies with. A function of several values takes the largest of theirs."""

    NOTHING = 0  # Weights and constants.
    GRAPH = 1  # The result of pooling.
    NODES = 2
    EDGES = 3


@dataclasses.dataclass(frozen=True)
class Ref:
    """The value that the instruction at `index` makes."""

    index: int


@dataclasses.dataclass(frozen=True)
class EdgeSet:
    """The graph's edges under a view, with the loops that the module has added to them."""

    view: Literal["no_loops", "everyone"] | None = None  # The edges without loops, all pairs of nodes, or no change.
    missing_loops: bool = False  # Whether each node that had no loop has gained one.
    extra_loops: int = 0  # How many loops every node has gained, whether it had one or not.
    at: End = "target"  # The end at which a reduction collects the messages.

    @property
    def has_added_loops(self) -> bool:
        return self.missing_loops or self.extra_loops > 0

    @property
    def has_repeated_loops(self) -> bool:
        """Whether a node may have more than one loop."""
        return self.extra_loops > (1 if self.view == "no_loops" else 0)


@dataclasses.dataclass(frozen=True)
class Instruction:
    """`operation` is a key of OPERATIONS, or one of these:

    | operation | arguments | value |
    |---|---|---|
    | "input" | | the features or the latent points |
    | "array" | name | a weight or a constant |
    | "source", "target" | value | at one end of each edge |
    | "edge_weight" | | w_ij |
    | "is_loop" | | whether the edge is a loop that the module has added |
    | "reduce" | kind, EdgeSet, message, detail | at each node, see below |

    | kind | detail | value |
    |---|---|---|
    | "sum", "mean", "max" | None | the sum, mean or maximum of the messages |
    | "largest" | None | roughly their maximum, as a shift for exponentials |
    | "loop" | None | the message on the node's added loop |
    | "attend" | the logits | the mean of the messages under their softmax |
    | "symmetric" | the edge weight or None | Σ_j w_ij message_j / sqrt(d_i d_j) |
    """

    operation: str
    arguments: tuple[Any, ...]
    shape: tuple[int, ...]
    over: Over
    frozen: bool = False  # Whether it ran under `torch.no_grad`.

    @property
    def operands(self) -> list[int]:
        return [leaf.index for leaf in jax.tree.leaves(self.arguments) if isinstance(leaf, Ref)]


Instructions = Sequence[Instruction]


def reach(program: Instructions, roots: Iterable[int], stop: Callable[[int], bool] = lambda _: False) -> list[int]:
    """The instructions that `roots` depend on, in order. Those where `stop` holds are listed, but not looked into."""
    found, waiting = set(), list(roots)
    while waiting:
        if (index := waiting.pop()) not in found:
            found.add(index)
            waiting += [] if stop(index) else program[index].operands
    return sorted(found)


def on_edges(program: Instructions, roots: Iterable[int]) -> list[int]:
    """The part of a message that is computed for each edge."""
    reached = reach(program, roots, lambda index: program[index].over != Over.EDGES)
    return [index for index in reached if program[index].over == Over.EDGES]


def edge_operations(program: Instructions, roots: Iterable[int]) -> set[str]:
    return {program[index].operation for index in on_edges(program, roots)}


def is_of_sender(program: Instructions, message: int, edges: EdgeSet) -> bool:
    """Whether a message reads neither the end that receives it nor the weight."""
    return edge_operations(program, [message]).isdisjoint({edges.at, "edge_weight"})


def has_loops_apart(program: Instructions, edges: EdgeSet, roots: Iterable[int]) -> bool:
    """Whether the added loops must be computed apart from the other edges.

    A view of a graph gives each node one ordinary loop. That will not do if loops repeat, or the message treats them
    specially.
    """
    return edges.has_repeated_loops or (edges.has_added_loops and "is_loop" in edge_operations(program, roots))


def evaluate(
    program: Instructions, roots: Sequence[int], known: Mapping[int, Array], arrays: Mapping[str, Array]
) -> list[Array]:
    """The values of `roots` at one node or edge, given the `known` ones there."""
    values: dict[int, Any] = dict(known)
    for index in reach(program, roots, known.__contains__):
        if index not in known:
            instruction = program[index]
            arguments = jax.tree.map(lambda x: values[x.index] if isinstance(x, Ref) else x, instruction.arguments)
            function = arrays.__getitem__ if instruction.operation == "array" else OPERATIONS[instruction.operation]
            values[index] = as_recorded(instruction, function(*arguments))
    return [values[root] for root in roots]


def as_recorded(instruction: Instruction, value: Array) -> Array:
    """Cut the gradient of a value that the module computed under `no_grad`."""
    return jax.lax.stop_gradient(value) if instruction.frozen else value
