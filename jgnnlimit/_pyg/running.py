"""Run a copy of a module on example graphs, to record it and to have outputs to check the conversion against.

A module does not say which widths it takes, so likely ones are read off its weights and tried in turn. The example's
number of nodes is a prime that no weight has as a length, so the length of an axis tells if it runs over nodes or
edges. A second recording on a larger graph must give the same instructions.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax import Array
from torch import Tensor
from torch_geometric import nn as pyg

from jgnnlimit._pyg.calls import LARGE, Call, Example, Widths, example, tensors_of
from jgnnlimit._pyg.graph_functions import recording_graph_functions
from jgnnlimit._pyg.instructions import POS, EdgeSet, Over, Ref, X, reach
from jgnnlimit._pyg.modules import name_of, plain_copy, simplify
from jgnnlimit._pyg.recorder import Recorder
from jgnnlimit._pyg.tape import Adjacency, EdgeIndex, NotCovered, Tape, Unusable, tensors_in

EDGE_ATTR_ADVICE = (
    "give from_pyg edge_attr=, a function of the two ends' positions; or, if it holds the graph's weights, name it in "
    "inputs="
)
_OTHER_INPUTS = "If it needs other arguments, name them in inputs=, or wrap it in a module that computes them"
FAILURES = RuntimeError, AssertionError, IndexError, TypeError, ValueError, AttributeError, ImportError
# The larger graph has at most so many nodes, and the module computes at most about so many numbers on it.
_LARGEST, _MOST_VALUES = 1 << 17, 1 << 24


@dataclasses.dataclass(frozen=True)
class Invocation:
    """A module, and how it is called. Without a function, `edge_attr` holds the weights if the user has named it."""

    module: torch.nn.Module
    call: Call
    edge_attr: Callable[[Array, Array], Array] | None
    is_named: bool  # Whether the call comes from `inputs`.

    @property
    def takes_pos(self) -> bool:
        return "pos" in self.call.inputs or self.edge_attr is not None

    def dims(self, pos_channels: int | None) -> list[int]:
        """The dimensions of the positions to try. `edge_attr` may take only some of them."""
        dims, errors = [], []
        for dim in [pos_channels] if pos_channels else [3, 2, 1] if self.takes_pos else [1]:
            try:
                self.edge_attr_shapes(dim)
                dims.append(dim)
            except FAILURES as error:
                errors.append(error)
        if not dims:
            raise ValueError(f"edge_attr(source, target) must be a JAX function of two points: {errors[0]}")
        return dims

    def tensors(self, graph: Example) -> dict[str, Tensor]:
        default = torch.zeros(1, dtype=torch.float64 if jax.config.values["jax_enable_x64"] else None)
        return tensors_of(graph, self.call.inputs, next(self.module.parameters(), default))

    def run(self, graph: Example) -> np.ndarray:
        args, kwargs = self.call.arguments(self.tensors(graph))
        with torch.no_grad():
            return plain_copy(self.module)(*args, **kwargs).cpu().numpy()

    def gradients(
        self, graph: Example, weights: dict[str, np.ndarray], cotangent: np.ndarray
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The gradients of `(output * cotangent).sum()` in the parameters, at these values of them, and in x."""
        module, tensors = plain_copy(self.module), self.tensors(graph)
        parameters = {name: weight for name, weight in module.named_parameters() if name in weights}
        for name, parameter in parameters.items():
            parameter.detach().copy_(torch.tensor(weights[name]))
        x = tensors.get("x", torch.tensor(graph.x))
        for leaf in x, *parameters.values():
            leaf.requires_grad_().grad = torch.zeros_like(leaf)
        with torch.enable_grad():
            args, kwargs = self.call.arguments(tensors | {"x": x.clone()})  # A leaf may not be changed in place.
            output = module(*args, **kwargs)
            if output.requires_grad:
                output.backward(torch.tensor(cotangent).to(output))
        return jax.tree.map(lambda leaf: leaf.grad.cpu().numpy(), (parameters, x))

    def edge_attr_shapes(self, dim: int) -> list[tuple[int, ...]]:
        """The shapes to try for one edge's attributes. Some layers take a number, and others a vector of one."""
        if self.edge_attr is None:
            return [(), (1,)] if self.is_named and "edge_attr" in self.call.inputs else [()]
        point = jax.ShapeDtypeStruct((dim,), np.float32)
        shape = jax.eval_shape(self.edge_attr, point, point).shape
        return [shape] if shape else [(), (1,)]


class Recording(NamedTuple):
    invocation: Invocation
    widths: Widths
    tape: Tape
    output: int  # Its place on the tape.


class _Failure(NamedTuple):
    progress: int  # The length of the tape when the module failed.
    widths: Widths
    error: Exception


def record(invocations: Sequence[Invocation], in_channels: int | None, pos_channels: int | None) -> list[Recording]:
    """Record the first call that the module runs with. If it takes positions, do so for each dimension that fits."""
    failures: list[_Failure] = []
    try:
        for invocation in invocations:
            candidates = (_likely_widths(invocation, in_channels, dim) for dim in invocation.dims(pos_channels))
            found = [_first_that_runs(invocation, widths, failures) for widths in candidates]
            if recordings := list(filter(None, found)):
                _check_size_is_unused(recordings[0])
                return recordings
    except NotCovered as error:
        raise ValueError(str(error)) from None
    if not failures:
        raise ValueError("the module has no weights that tell the width of its features; pass in_channels=")
    _, widths, cause = max(failures, key=lambda failure: failure.progress)
    advice = _advice(invocations[0], failures, in_channels)
    raise ValueError(
        f"the module fails on a small graph, given {', '.join(invocations[0].call.inputs)} and features of width "
        f"{widths.x}, with {cause!r}. {advice}"
    ) from cause


def _first_that_runs(
    invocation: Invocation, candidates: Iterator[Widths], failures: list[_Failure]
) -> Recording | None:
    for widths in candidates:
        module = plain_copy(invocation.module)
        tape = Tape(module, _distinct_size(module, widths))
        try:
            return Recording(invocation, widths, tape, _record(invocation, module, tape, widths))
        except FAILURES as error:
            failures.append(_Failure(len(tape.program), widths, error))
    return None


def _advice(invocation: Invocation, failures: list[_Failure], in_channels: int | None) -> str:
    """What to tell the user of a module that ran with no width.

    The width is to blame if the error changes with it, and no width lets the module run any further than another.
    """
    furthest = max(failures, key=lambda failure: failure.progress)
    if "edge_attr" in invocation.call.optional and "edge_attr" not in invocation.call.inputs:
        with_edge_attr = dataclasses.replace(invocation, call=invocation.call.passing("edge_attr", "edge_attr"))
        for shape in edge_attr_shapes_of(invocation.module):
            try:
                with_edge_attr.run(example(12, furthest.widths._replace(edge_attr=shape)))
            except FAILURES:
                continue
            return f"It needs edge_attr: {EDGE_ATTR_ADVICE}"
    if in_channels or "x" not in invocation.call.inputs:
        return _OTHER_INPUTS
    others: list[_Failure] = []
    _first_that_runs(invocation, iter([furthest.widths._replace(x=furthest.widths.x + 1)]), others)
    is_width = not others or (others[0].progress >= furthest.progress and str(others[0].error) != str(furthest.error))
    return "Pass the right width as in_channels=" if is_width else _OTHER_INPUTS


def _record(invocation: Invocation, module: torch.nn.Module, tape: Tape, widths: Widths) -> int:
    """Run `module`, a copy that may be changed, and return the place of its output on the tape."""
    tensors = invocation.tensors(example(tape.nodes, widths))
    for path, part in module.named_modules():
        simplify(tape, part)
        if "aggr_module" not in path:  # An error there names the layer around it, which is what a user knows.
            part.register_forward_pre_hook(functools.partial(_enter, tape, name_of(path, part)), with_kwargs=True)
            part.register_forward_hook(functools.partial(_leave, tape))
        if getattr(part, "edge_dim", None) and isinstance(part, pyg.MessagePassing) and not invocation.is_named:
            part.register_forward_pre_hook(functools.partial(_check_has_edge_attr, tape), with_kwargs=True)
    args, kwargs = invocation.call.arguments(tensors)
    module.requires_grad_(False)  # Gradients are on only so that the module's own `no_grad` shows.
    with torch.enable_grad():
        _know_inputs(invocation, tape, tensors, widths)
        with recording_graph_functions(tape), Recorder(tape):
            result = module(*args, **kwargs)
    if not isinstance(result, Tensor):
        tape.refuse(f"an output of type {type(result).__name__}", "wrap the module in one that returns one tensor")
    output = tape.ref(result)
    if tape[output].over == Over.EDGES:
        tape.refuse("an output with a row for each edge", "convert the part that gives each node its features")
    if {X, POS}.isdisjoint(reach(tape.program, [output.index])):
        tape.refuse("this output", "it must depend on the features or the positions")
    if tape[output].over == Over.NODES and len(result) != tape.nodes:
        tape.refuse("this output", "its first axis must be that of the nodes")
    return output.index


def _know_inputs(invocation: Invocation, tape: Tape, tensors: dict[str, Tensor], widths: Widths) -> None:
    """Tell the tape what each input tensor means. The first two instructions are X and POS."""
    x, pos = (tape.emit("input", (), (1, width), Over.NODES) for width in (widths.x, widths.pos))
    weight = tape.emit("edge_weight", (), (1,), Over.EDGES)
    meanings: dict[str, Any] = {"x": x, "pos": pos, "edge_weight": weight}
    meanings |= {"edge_index": EdgeIndex(EdgeSet()), "adj_t": Adjacency(EdgeSet(), weight)}
    shape = (1, *widths.edge_attr)
    if invocation.edge_attr is not None:
        ends = tape.at("source", pos), tape.at("target", pos)
        meanings["edge_attr"] = tape.emit("edge_attr", (invocation.edge_attr, *ends, shape), shape, Over.EDGES)
    elif invocation.is_named:
        meanings["edge_attr"] = weight if shape == (1,) else tape.apply("as_shape", weight, shape)
    else:
        meanings["edge_attr"] = Unusable("edge_attr", EDGE_ATTR_ADVICE)
    for name in tensors.keys() & meanings.keys():
        tape.know(tensors[name], meanings[name])


def _check_size_is_unused(recording: Recording) -> None:
    """Arithmetic on the number of nodes gives a plain number, whose use shows only on a graph of another size."""
    invocation, widths, tape, output = recording
    rows = _MOST_VALUES // sum(math.prod(value.shape) for value in tape.program if value.over >= Over.NODES)
    # A large example has three edges for each node, with added loops. Attention among all nodes has n² edges.
    all_pairs = any(edges.view == "everyone" for edges in tape.edge_sets.values())
    least = min(max(math.isqrt(rows) if all_pairs else rows // 3, LARGE, tape.nodes + 1), _LARGEST)
    module = plain_copy(invocation.module)
    large = Tape(module, _distinct_size(module, widths, least))

    def computed(tape: Tape, output: int) -> list[tuple[str, bytes]]:
        """Each instruction that the output needs, with the contents of its array if it has one."""
        used = [tape.program[index] for index in reach(tape.program, [output])]
        return [(repr(v), tape.arrays[v.arguments[0]].tobytes() if v.operation == "array" else b"") for v in used]

    # Python's `len` strips the mark off a `RowCount`, so the code that has called it gets one that does not.
    namespaces = [namespace for namespace in tape.callers_of_len.values() if "len" not in namespace]
    try:
        for namespace in namespaces:
            namespace["len"] = lambda value: value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)
        is_same = computed(tape, output) == computed(large, _record(invocation, module, large, widths))
    except FAILURES:
        is_same = False
    finally:
        for namespace in namespaces:
            namespace.pop("len", None)
    if not is_same:
        raise NotCovered(
            f"cannot convert the module: it computes another function on {large.nodes} nodes than on {tape.nodes}. It "
            "may use the number of nodes or edges, draw random numbers, or turn its features into constants"
        )


def _enter(tape: Tape, name: str, part: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    tape.modules.append(name)
    if isinstance(part, pyg.MessagePassing | pyg.GPSConv):
        for tensor in tensors_in(args[:1] or kwargs.get("x")):
            if isinstance(value := tape.meaning(tensor), Ref) and tape[value].over == Over.NODES:
                tape.features.add(value.index)


def _check_has_edge_attr(tape: Tape, part: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A layer that was built for edge features would silently run without them."""
    if not any(tensor.is_floating_point() for tensor in tensors_in(args[2:], kwargs.get("edge_attr"))):
        tape.refuse(f"edge_dim={part.edge_dim} without edge_attr", EDGE_ATTR_ADVICE)


def _leave(tape: Tape, *_: object) -> None:
    tape.modules.pop()


def _likely_widths(invocation: Invocation, in_channels: int | None, dim: int) -> Iterator[Widths]:
    """The widths to try, the most likely first, for positions of dimension `dim`."""
    module = invocation.module
    shapes = [weight.shape for weight in module.parameters() if weight.ndim]
    matrices = [shape[-1] for shape in shapes if len(shape) == 2]
    # A weight may be stored the other way round, or act on both ends of an edge.
    widths = [getattr(module, "in_channels", None), *matrices, *(w for s in shapes for w in (s[0], s[-1] // 2))]
    widths += [shape[-2] for shape in shapes if len(shape) > 2]
    edge_shapes = invocation.edge_attr_shapes(dim)
    # A weight may also act on positions or edge features, joined to the features of one or both ends.
    if invocation.takes_pos:
        joined = {dim, *map(math.prod, edge_shapes)}
        widths += [(width - extra) // ends for width in matrices for extra in joined for ends in (1, 2)]
    if in_channels or "x" not in invocation.call.inputs:
        widths = [in_channels or 1]
    for width in dict.fromkeys(width for width in widths if isinstance(width, int) and width > 0):
        yield from (Widths(width, dim, shape) for shape in edge_shapes)


def edge_attr_shapes_of(module: torch.nn.Module) -> list[tuple[int, ...]]:
    """The shapes that the module may take for one edge, as far as its weights tell."""
    return list(dict.fromkeys([(), (1,), *(weight.shape[-1:] for weight in module.parameters())]))


def _distinct_size(module: torch.nn.Module, widths: Widths, least: int = 23) -> int:
    """A prime number of nodes, for which no other axis can be mistaken for that of the nodes or the edges."""
    lengths = {length for tensor in module.state_dict().values() for length in getattr(tensor, "shape", ())}
    lengths |= {widths.x, widths.pos, *widths.edge_attr}
    multiples = {length * factor for length in lengths for factor in (1, 2, 3, 4)}  # A module may concatenate features.

    def is_distinct(nodes: int) -> bool:
        edges = len(example(nodes, Widths(1)).edge_weight)
        # The module may remove the example's two loops, and may add one at each node.
        counts = nodes, edges, edges - 2, edges - 2 + nodes, edges + nodes
        return all(length % nodes for length in lengths if length) and multiples.isdisjoint(counts)

    primes = (n for n in itertools.count(least) if all(n % k for k in range(2, math.isqrt(n) + 1)))
    return next(filter(is_distinct, primes))
