"""A network on a model with a signal, and how a limit stays true to those.

The leaves are those of the network, the model and the signal, and any tracers that their functions closed over. A
snapshot holds what those functions computed when the limit was built, as traced code that takes the leaves. The solver
is derived from both, and is kept outside the pytree, so a limit that JAX rebuilds from other leaves has none yet.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax

from jgnnlimit import _checks
from jgnnlimit._core.program import Program
from jgnnlimit._core.traced import Code, digest
from jgnnlimit._layers.forward import Count, Signal, count_on
from jgnnlimit._layers.network import MPGNN, Layer, as_network
from jgnnlimit._limits.solver import Solver
from jgnnlimit._limits.suprema.support import search_dim
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._pytree import PyTreeObject, as_pytree, copied

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class _Snapshot:
    """A traced program and model, less the leaves that are the limit's own.

    Arrays that a function closed over stay in here, out of reach of an optimiser's step on the limit's leaves.
    """

    structure: Any
    is_constant: tuple[bool, ...]  # For each leaf of `structure`, whether it is an array that a function closed over.
    digests: tuple[Hashable, ...]  # Snapshots are compared by these summaries of `constants`, as arrays have no hash.
    constants: tuple[Any, ...] = dataclasses.field(compare=False)  # None in place of a tracer.


class Setup(PyTreeObject):
    """What `Limit` and `LocalLimit` share: enough to draw graphs and run the network on them, and a `solver`."""

    _left_out = ("_memory",)
    _memory: tuple[list[Any], dict[str, Any]] | None = None  # The leaves last seen, and what was derived from them.

    def __init__(self, net: MPGNN | Layer, model: Any, signal: Signal) -> None:
        self.net, self.model, self.signal = copied((as_network(net), model, as_pytree(signal, "signal")))
        self._take_snapshot()
        latents, _ = self.traced_model.node_shapes()
        self.point = jax.ShapeDtypeStruct(latents.shape[1:], latents.dtype)  # One latent point.
        self._check_program()
        self._remembered("solver", self._solver, even_traced=True).check()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self._argument(name) for name in self._argument_names())  # Code cannot be pickled.

    @property
    def solver(self) -> Solver:
        return self._remembered("solver", self._solver)

    @property
    def program(self) -> Program:
        return self._traced()[0]

    @property
    def traced_model(self) -> Any:
        return self._traced()[1]

    def program_for(self, size: int, self_loops: bool) -> Program:
        """The program for a graph. Only an `Aggregation` has to be traced again, for the number of its neighbours."""
        return self.trace_again(count=count_on(size, self_loops))[0] if self.program.uses("apply") else self.program

    def model_for(self, size: int) -> Any:
        """The traced model that draws the same graphs as `model.sample`. Only a sampler depends on their size."""
        has_sampler = isinstance(self.model, RandomGraphModel) and search_dim(self.traced_model) is None
        return self.trace_again(size=size)[1] if has_sampler else self.traced_model

    def _check_program(self) -> None:
        """Refuse layers that do not suit this kind of limit."""

    def _solver(self) -> Solver:
        raise NotImplementedError

    def _trace(self, *, count: Count | None = None, size: int | None = None) -> tuple[Program, Any]:
        """Run the user's Python, for so many neighbours and for draws of this size. By default, the limit's own."""
        raise NotImplementedError

    def trace_again(self, **shapes: Any) -> tuple[Program, Any]:
        """Run the user's Python for other `shapes`, as `_trace` takes them. Raise if it no longer matches the snapshot.

        The snapshot does not serve a user's sampler or the function of an `Aggregation`, which depend on a shape. The
        proved bound reads the layers themselves, and calls this only for the check.
        """
        if _fingerprint(self._trace()) != _fingerprint(self._traced()):
            raise ValueError(
                "a function reads a value that has changed since this limit was built, and must be traced again for an "
                "Aggregation, a sampler or a bound; call limit again, or bind the value with jax.tree_util.Partial"
            )
        return self._trace(**shapes)

    def _take_snapshot(self) -> None:
        """Trace the user's functions, twice to see that they are pure, and keep all but the limit's own leaves."""
        traced = self._trace()
        if _fingerprint(self._trace()) != _fingerprint(traced):
            raise ValueError(
                "the signal, the kernel or a layer computes something else each time it is called, as when it draws "
                "from np.random. A limit needs pure functions; for random features, give the model noise= and take "
                "signal(x, noise)"
            )
        leaves, structure = jax.tree.flatten_with_path(traced)
        # `Program` and `Traced` both keep the arrays that a function closed over in a field named "constants".
        is_constant = tuple(jax.tree_util.GetAttrKey("constants") in path for path, _ in leaves)
        constants = [leaf for (_, leaf), constant in zip(leaves, is_constant, strict=True) if constant]
        concrete = tuple(value if _checks.is_concrete(value) else None for value in constants)
        self._snapshot = _Snapshot(structure, is_constant, tuple(map(digest, constants)), concrete)
        # The snapshot is static, so a tracer would leak from it. In this list, tracers are leaves of the limit.
        self._tracers = [value for value in constants if not _checks.is_concrete(value)]

    def _traced(self) -> tuple[Program, Any]:
        """The program and the traced model: the snapshot, filled with the limit's present leaves."""

        def assemble() -> tuple[Program, Any]:
            own, tracers = iter(jax.tree.leaves((self.net, self.signal, self.model))), iter(self._tracers)
            constants = (next(tracers) if value is None else value for value in self._snapshot.constants)
            leaves = [next(constants if constant else own) for constant in self._snapshot.is_constant]
            return jax.tree.unflatten(self._snapshot.structure, leaves)

        return self._remembered("traced", assemble)

    def _remembered(self, name: str, derive: Callable[[], Result], *, even_traced: bool = False) -> Result:
        """Derive something once for the present leaves, which flax may have changed in place.

        What is derived from tracers belongs to the trace that is running. Only the constructor can be sure that this
        trace outlives all uses of the limit, so only it asks to remember such values.
        """
        leaves = jax.tree.leaves(self)
        if self._memory is None or list(map(id, leaves)) != list(map(id, self._memory[0])):
            self._memory = leaves, {}
        memory = self._memory[1]
        if name not in memory and _checks.is_concrete(leaves):
            with jax.core.eval_context():
                memory[name] = derive()
        elif name not in memory and even_traced:
            memory[name] = derive()
        return memory[name] if name in memory else derive()


def _fingerprint(traced: tuple[Program, Any]) -> Hashable:
    """What a traced program and model compute, and from which values. Tracers all count as equal."""
    parts = jax.tree.leaves((traced, traced[0].codes), is_leaf=lambda node: isinstance(node, Code))
    return tuple(part.formula if isinstance(part, Code) else digest(part) for part in parts)
