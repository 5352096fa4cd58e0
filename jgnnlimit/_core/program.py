"""A network as a list of steps, which graphs, limits and the prediction all run.

A step is either a function of a node's own values or an `AggregationOp`, and only the latter depends on where it
runs. Steps are compiled one by one, so equal layers, and equal aggregations of unequal networks, share their code.

Values are numbered. One that all nodes share, such as a weight or a pooled feature, is stored once. Any other has a row
for each node. In a limit with noise, a value has a row for each point, or for each draw of the noise at each point.
"""

import contextlib
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jgnnlimit._core.aggregation import AggregationOp, Kind
from jgnnlimit._core.blocks import in_blocks
from jgnnlimit._core.traced import Code, Traced

LATENTS, NOISE, FEATURES = range(3)  # The numbers of the inputs. The constants and the parameters follow them.
Values = dict[int, Any]


class Step(NamedTuple):
    """Computes the value numbered `output` from the `inputs`. An aggregation's first input is what the nodes send."""

    output: int
    operation: Any  # A Code or an AggregationOp.
    inputs: tuple[int, ...]
    layer: int  # The signal is layer -1.


class Program(struct.PyTreeNode):
    constants: tuple[Any, ...]  # The arrays that the user's functions closed over.
    parameters: tuple[Any, ...]  # The leaves of the network and of the signal.
    steps: tuple[Step, ...] = struct.field(pytree_node=False)
    outputs: tuple[int, ...] = struct.field(pytree_node=False)  # The features after 0, 1, ..., L layers.
    widths: tuple[int, ...] = struct.field(pytree_node=False)  # The width of each of the `outputs`.
    # The values that differ between nodes. It is empty if the layers were traced on all rows of a graph at once.
    per_node: frozenset[int] = struct.field(pytree_node=False)

    @property
    def depth(self) -> int:
        return len(self.outputs) - 1

    @property
    def aggregations(self) -> list[Step]:
        return [step for step in self.steps if isinstance(step.operation, AggregationOp)]

    @property
    def hops(self) -> list[int]:
        """The layers that pass messages along edges. The others work at each node, or pool over all."""
        steps = (step for step in self.aggregations if step.operation.view != "everyone")
        return sorted({step.layer for step in steps if not step.operation.is_pooling})

    @property
    def codes(self) -> list[Code]:
        """All the traced functions: those applied at a node, and the messages."""
        codes = (getattr(step.operation, "message", step.operation) for step in self.steps)
        return [code for code in codes if code is not None]

    def uses(self, kind: Kind, layers: slice = slice(None), *, on_pairs: bool = False) -> bool:
        """Whether these layers hold an aggregation of this kind; with `on_pairs`, one that has no fast path."""
        return any(
            step.operation.kind == kind and (step.operation.message is not None or not on_pairs)
            for step in self.aggregations
            if step.layer in range(self.depth)[layers]
        )

    @property
    def has_sums(self) -> bool:
        """Whether some value grows with the degree."""
        return any(step.operation.reduce == "sum" for step in self.aggregations)

    @property
    def has_eigenvectors(self) -> bool:
        return any(step.operation.reduce == "eigenvectors" for step in self.aggregations)

    @property
    def with_true_slope(self) -> "Program":
        """The same program without `stop_gradient`, which would halt a gradient ascent towards a supremum."""
        return self.replace(steps=tuple(step._replace(operation=step.operation.with_true_slope) for step in self.steps))

    def with_mean_readout(self, function: Traced | None = None) -> "Program":
        """The same program with one more layer: the mean over all nodes of the output z, or of `function(x, z)`."""
        arrays = () if function is None else (*function.constants, *function.parameters)
        first = FEATURES + 1 + len(self.constants) + len(self.parameters)

        def moved(*values: int) -> tuple[int, ...]:
            """The function's arrays become parameters, and so come before the values of all steps."""
            return tuple(value + len(arrays) * (value >= first) for value in values)

        steps = [step._replace(output=step.output + len(arrays), inputs=moved(*step.inputs)) for step in self.steps]
        outputs, per_node, width = moved(*self.outputs), moved(*self.per_node), self.widths[-1]
        sent, free = outputs[-1], first + len(arrays) + len(steps)
        if function is not None:
            steps.append(Step(free, function.code, (*range(first, first + len(arrays)), LATENTS, sent), self.depth))
            sent, free, per_node = free, free + 1, (*per_node, free)
            width = function.code.jaxpr.outvars[0].aval.size  # type: ignore[attr-defined]
        pooling = AggregationOp("mean", width, jnp.result_type(float), view="everyone")
        return self.replace(
            parameters=(*self.parameters, *arrays),
            steps=(*steps, Step(free, pooling, (sent,), self.depth)),
            outputs=(*outputs, free),
            widths=(*self.widths, width),
            per_node=frozenset(per_node),
        )

    def precedes_neighbors(self, value: int) -> bool:
        """Whether a value follows from a node's own inputs and from pooled values, without any neighbours."""
        needed = {value}
        for step in reversed(self.steps):
            if step.output in needed and step.output in self.per_node:
                if isinstance(step.operation, AggregationOp):
                    return False
                needed.update(step.inputs)
        return True

    def run(
        self,
        wanted: Sequence[int],
        values: Values,
        aggregate: Callable[[Step, Values], Array],
        reads: Callable[[Step], Sequence[int]] = lambda step: step.inputs,
        keep: Container[int] = (),
    ) -> list[Array]:
        """Compute the `wanted` values from those in `values`, and leave there the ones to `keep`.

        `aggregate(step, values)` does what a graph and a limit do differently. `reads(step)` says which of an
        aggregation's inputs it needs at these nodes; it is asked from the last step to the first.
        """
        known = dict(enumerate([*self.constants, *self.parameters], FEATURES + 1)) | values
        # A backward pass finds the needed steps, and the last that reads each value. -1 keeps a value to the end.
        last_reader, steps = dict.fromkeys(wanted, -1), []
        for step in reversed(self.steps):
            if step.output in last_reader and step.output not in known:
                steps.append(step)
                for index in reads(step) if isinstance(step.operation, AggregationOp) else step.inputs:
                    last_reader.setdefault(index, step.output)
        for step in reversed(steps):
            if isinstance(step.operation, AggregationOp):
                with naming(step.layer):
                    known[step.output] = aggregate(step, known)
            else:
                rows = [known[index] if index in self.per_node else None for index in step.inputs]
                shared = [None if index in self.per_node else known[index] for index in step.inputs]
                known[step.output] = in_blocks(_at_each_node, rows, shared, step.operation)
            if step.output in keep:
                values[step.output] = known[step.output]
            for index in step.inputs:  # Outside jit, this frees the memory.
                if last_reader.get(index) == step.output:
                    known.pop(index, None)
        return [known[index] for index in wanted]


@jax.jit
def _at_each_node(rows: list[Array | None], shared: list[Array | None], code: Code) -> Array:
    """Apply a function of one node to all nodes.

    An input that varies between nodes is in `rows`, and any other in `shared`. Its place in the other list holds None.
    """
    counts = [len(values) for values in rows if values is not None]
    if not counts:
        return code(*shared)
    inputs = [
        value if values is None else with_rows(values, max(counts)) for values, value in zip(rows, shared, strict=True)
    ]
    result = jax.vmap(code, [None if values is None else 0 for values in rows])(*inputs)
    # The layers were traced on arrays of one row, so a node's result may still have that axis of length 1.
    return result[:, 0] if result.shape[1:2] == (1,) else result


def with_rows(values: Array, rows: int) -> Array:
    """Repeat a pooled value for each node, or a point's value for each draw of its noise."""
    return values if len(values) == rows else jnp.repeat(values, rows // len(values), 0)


@contextlib.contextmanager
def naming(layer: int) -> Iterator[None]:
    """Say in which layer an error arose."""
    try:
        yield
    except ValueError as error:
        if str(error).startswith("layers["):
            raise
        raise type(error)(f"layers[{layer}]: {error}") from error
