"""Cut a program into layers, each of which makes one round of reductions.

A forward pass gives each value its depth, which is the number of rounds that must come before it. A backward pass from
the output then finds what each layer must store in its features, so that the later layers can go on from there.
"""

import dataclasses
from collections.abc import Set

from jgnnlimit._pyg.instructions import POS, Instruction, Instructions, X, is_of_sender, on_edges, reach


@dataclasses.dataclass(frozen=True)
class Round:
    """What one layer does. Numbers are places in the program."""

    reductions: tuple[int, ...]
    reads: tuple[int, ...]  # The earlier depths from whose features it reads a node's own values.
    arrays: tuple[str, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    program: tuple[Instruction, ...]
    columns: tuple[tuple[int, ...], ...]  # For each depth, the values that stand side by side in the features.
    rounds: tuple[Round, ...]

    def __repr__(self) -> str:
        return f"<{len(self.rounds)} layers from PyTorch>"

    def width_of(self, place: int) -> int | None:
        """The width of the input X or POS, or None if it is not read."""
        return self.program[place].shape[1] if place in self.columns[0] else None


def plan(program: Instructions, output: int, features: Set[int]) -> Plan:
    """Reduce as early as possible. `features` are the inputs of the module's own layers, and the best places to cut."""
    used = reach(program, [output])
    storable = {X, POS, *features, *(index for index in used if program[index].operation == "reduce")}

    def read_at_ends(reduction: int) -> list[int]:
        """The values of nodes that a reduction's message reads at the two ends of an edge."""
        edge_values = (program[index] for index in on_edges(program, program[reduction].operands))
        return [value.operands[0] for value in edge_values if value.operation in ("source", "target")]

    depth: dict[int, int] = {}
    for index in used:
        depth[index] = max((depth[operand] for operand in program[index].operands), default=0)
        if program[index].operation == "reduce":
            # What a function of pairs needs from each end gets a layer before it, or it would be redone for each pair.
            needs_layer_before = _visits_pairs(program, index) and not storable.issuperset(read_at_ends(index))
            depth[index] += 2 if needs_layer_before else 1
        elif index in features and index not in (X, POS):  # The features at depth 0 hold only the inputs.
            depth[index] = max(depth[index], 1)

    last = max(depth[output], 1)
    columns: list[set[int]] = [{X, POS}.intersection(used), *(set() for _ in range(last - 1)), {output}]
    rounds = []
    for layer in range(last, 0, -1):
        # The layer computes its columns from the features of earlier layers, and from the results of its reductions.
        given = {i for i in storable & depth.keys() if depth[i] < layer or program[i].operation == "reduce"}
        reached = reach(program, columns[layer], given.__contains__)
        earlier = [index for index in reached if index in given and depth[index] < layer]
        reductions = [index for index in reached if index in given and depth[index] == layer]
        for index in earlier:
            columns[depth[index]].add(index)
        for index in reductions:
            needed = read_at_ends(index)
            if not _visits_pairs(program, index):  # Each sender computes its message once, so only its inputs are kept.
                needed = [i for i in reach(program, needed, storable.__contains__) if i in storable]
            columns[layer - 1].update(needed)
        sent = reach(program, [i for r in reductions for i in program[r].operands], columns[layer - 1].__contains__)
        arrays = {program[index].arguments[0] for index in reached + sent if program[index].operation == "array"}
        rounds.append(Round(tuple(reductions), tuple(sorted({depth[i] for i in earlier})), tuple(sorted(arrays))))
    return Plan(tuple(program), tuple(tuple(sorted(values)) for values in columns), tuple(rounds[::-1]))


def _visits_pairs(program: Instructions, reduction: int) -> bool:
    """Whether a reduction needs a function of each pair, and not just one message from each node."""
    kind = program[reduction].arguments[0]
    return kind in ("attend", "largest") or (kind != "loop" and message_of_sender(program, reduction) is None)


def message_of_sender(program: Instructions, reduction: int) -> int | None:
    """The function ψ of the sending node alone, if the message is ψ or w ψ."""
    _, edges, message, _ = program[reduction].arguments

    def is_weight(index: int) -> bool:
        value = program[index]
        return value.operation == "edge_weight" or (value.operation == "as_shape" and is_weight(value.operands[0]))

    if is_of_sender(program, message.index, edges):
        return message.index
    product = program[message.index]
    cuts_gradient = product.frozen and not program[reduction].frozen  # Taking the product apart would lose that cut.
    factors = product.operands if product.operation == "mul" and not cuts_gradient else []
    rest = [factor for factor in factors if not is_weight(factor)]
    return rest[0] if len(factors) == 2 and len(rest) == 1 and is_of_sender(program, rest[0], edges) else None
