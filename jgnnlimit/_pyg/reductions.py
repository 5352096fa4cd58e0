"""Write down the reductions over edges and nodes.

A coefficient from `softmax` or `gcn_norm` is written out in sums, so a module may do anything with it. If it only
weighs the messages of a sum, as usual, the whole becomes one reduction, which is faster and has an exact limit.
"""

from jgnnlimit._pyg.instructions import EdgeSet, Over, Ref, has_loops_apart, is_of_sender
from jgnnlimit._pyg.tape import Tape

EVERYONE = EdgeSet("everyone")
_KINDS = {"sum": "sum", "add": "sum", "mean": "mean", "max": "max", "amax": "max", "min": "min", "amin": "min"}
_SOFTMAX_GUARD = 1e-16  # PyG adds this to the denominator.


def reduce(tape: Tape, name: str, edges: EdgeSet | None, message: Ref) -> Ref:
    """Record the reduction `name` of a message over each node's edges, or with `edges=None`, over all nodes."""
    if (kind := _KINDS.get(name)) is None:
        tape.refuse(f'reduce="{name}"', "use a sum, a mean, a maximum or a minimum")
    if kind == "sum" and (fused := _fused_sum(tape, edges, message)):
        return fused
    if edges is None:
        tape.features.add(message.index)
    elif kind in ("max", "min") and edges.missing_loops and has_loops_apart(tape.program, edges, [message.index]):
        why = "call remove_self_loops and add_self_loops in its place"
        tape.refuse("a maximum after add_remaining_self_loops with a fill_value other than 1", why)
    if kind == "min":
        return tape.apply("neg", emit(tape, "max", edges, tape.apply("neg", message)))
    return emit(tape, kind, edges, message)


def emit(tape: Tape, kind: str, edges: EdgeSet | None, message: Ref, detail: Ref | None = None) -> Ref:
    """Write one "reduce" instruction, whose arguments `Instruction` describes."""
    if edges is None:
        arguments = kind, EVERYONE, tape.at("source", message), detail and tape.at("source", detail)
        return tape.emit("reduce", arguments, tape[message].shape, Over.GRAPH)
    return tape.emit("reduce", (kind, edges, message, detail), tape[message].shape, Over.NODES)


def softmax(tape: Tape, edges: EdgeSet | None, logits: Ref) -> Ref:
    """The softmax of the logits over each node's edges, or with `edges=None`, over all nodes."""

    def beside_logits(value: Ref) -> Ref:
        return value if edges is None else tape.at(edges.at, value)

    powers = tape.apply("exp_below", logits, beside_logits(emit(tape, "largest", edges, logits)))
    total = tape.apply("add", emit(tape, "sum", edges, powers), _SOFTMAX_GUARD)
    coefficient = tape.apply("div", powers, beside_logits(total))
    tape.coefficients[coefficient] = "attend", edges or EVERYONE, logits
    return coefficient


def symmetric_weight(tape: Tape, edges: EdgeSet, weight: Ref | None) -> Ref:
    """w_ij / sqrt(d_i d_j)."""
    factor = weight or ones(tape, Over.EDGES)
    scale = tape.apply("inverse_root", emit(tape, "sum", edges, factor))
    coefficient = tape.apply("mul", tape.apply("mul", tape.at("source", scale), factor), tape.at("target", scale))
    if (weight is None or tape[weight].operation == "edge_weight") and not edges.has_repeated_loops:
        tape.coefficients[coefficient] = "symmetric", edges, weight
    return coefficient


def ones(tape: Tape, over: Over) -> Ref:
    return tape.emit("broadcast", (1.0, (1,)), (1,), over)


def on_added_loops(tape: Tape, value: Ref, fill: Ref | float) -> Ref:
    """An edge value that is `fill` on the loops that the module has added. `fill` may be a value of the nodes."""
    if isinstance(fill, Ref) and tape[fill].over == Over.NODES:
        fill = tape.at("target", fill)
    return tape.apply("where", tape.emit("is_loop", (), (), Over.EDGES), fill, value)


def _fused_sum(tape: Tape, edges: EdgeSet | None, message: Ref) -> Ref | None:
    """The sum as one reduction, if each message is a normalised coefficient times something else."""
    product = tape[message]
    if product.operation != "mul" or len(product.operands) != 2 or (product.frozen and not tape.is_frozen):
        return None
    for factor, rest in product.arguments, product.arguments[::-1]:
        coefficient, frozen = factor, tape[factor].frozen
        while tape[coefficient].operation == "as_shape":
            coefficient = tape[coefficient].arguments[0]
            frozen |= tape[coefficient].frozen
        kind, normalised_over, detail = tape.coefficients.get(coefficient, ("", None, None))
        fits = (tape[rest].shape, tape[rest].over) == (product.shape, product.over)
        if not fits or normalised_over != (edges or EVERYONE):
            continue
        if kind == "attend":
            logits = tape.apply("as_shape", tape.apply("detach", detail) if frozen else detail, tape[factor].shape)
            return emit(tape, kind, edges, rest, logits)
        reads_only_sender = edges and is_of_sender(tape.program, rest.index, edges)  # Here `kind` is "symmetric".
        if reads_only_sender and not has_loops_apart(tape.program, normalised_over, [rest.index]):
            return emit(tape, kind, edges, rest, detail)
    return None
