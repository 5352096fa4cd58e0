"""What every limit offers, and how it stays true to the network that it carries.

A limit's leaves are those of its network, model and signal, and any tracers that their functions closed over. It also
holds a snapshot: what those functions computed when it was built, as traced code that takes the leaves. Tables are
derived from both, and are remembered outside the pytree, so a limit that JAX rebuilds from other leaves has none yet.
"""

import dataclasses
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from jgnnlimit import _checks
from jgnnlimit._core.program import Program
from jgnnlimit._core.traced import Code, digest
from jgnnlimit._layers.forward import Count, Signal, count_on
from jgnnlimit._layers.network import MPGNN
from jgnnlimit._limits.points import Points
from jgnnlimit._limits.rules import Rule
from jgnnlimit._limits.unresolved import explain
from jgnnlimit._pytree import PyTreeObject, is_array
from jgnnlimit._reductions.tiles import nan_max

Readout = Literal["mean", "max"]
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


class Limit(PyTreeObject):
    """The function f_L that a network converges to. Build one with `limit`.

    `lim(x)` maps latent points of shape (..., dim) to features of shape (..., d_L). If the model has noise and a
    node's output depends on its own, the call is `lim(x, noise)`. A limit is a pytree that carries its `net`, `model`
    and `signal`. Its gradient in them is the true one, and `lim.replace(net=other)` builds the other network's limit.
    """

    net: MPGNN
    model: Any
    signal: Signal
    rule: Rule | None
    resolution: int
    point: jax.ShapeDtypeStruct  # One latent point.

    _left_out = ("_memory",)
    _memory: tuple[list[Any], dict[str, Any]] | None = None  # The leaves last seen, and what was derived from them.

    def __call__(
        self, x: Float[ArrayLike, "*batch dim"], noise: Float[ArrayLike, "*batch noise"] | None = None
    ) -> Float[Array, "*batch width"]:
        return _shaped_like(x, self.at(self._points(x, noise, self.depends_on_noise)))

    def outputs(
        self, x: Float[ArrayLike, "*batch dim"], noise: Float[ArrayLike, "*batch noise"] | None = None
    ) -> tuple[Float[Array, "*batch _"], ...]:
        """The limits f_0, f_1, ..., f_L of every depth, from this one limit."""
        outputs = self._outputs(self._points(x, noise, True), self.program.outputs)
        return tuple(_shaped_like(x, values) for values in outputs)

    def error(
        self, x: Float[ArrayLike, "*batch dim"], noise: Float[ArrayLike, "*batch noise"] | None = None
    ) -> Float[Array, ""]:
        """An estimate of the largest absolute error of `lim(x)`, from its distance to independent, coarser limits.

        It is infinite if too few points carry the answer at some x. Outside `jit`, a warning then says why.
        """
        points = self._where_to_compare(self._points(x, noise, self.depends_on_noise))
        values, cause = self.at(points), self.causes(points).max()
        error = self.estimate(values, [replicate.at(points) for replicate in self.replicates()])
        if not _checks.is_concrete(cause):
            return jnp.where(cause > 0, jnp.inf, error)
        _warn_of(cause)
        return jnp.full_like(error, jnp.inf) if cause else error

    def readout(self, kind: Readout) -> Float[Array, " width"]:
        """The limit of the "mean" or the "max" of a graph's outputs over its nodes.

        A maximum that still grows at the edge of the support is NaN. Outside `jit`, a warning says if it is unresolved.
        """
        value = self.pooled(check_readout(kind))
        if _checks.is_concrete(value):
            _warn_of(self.pooled_cause(kind))
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self._argument(name) for name in self._argument_names())  # Code cannot be pickled.

    # The rest serves the study and the theory.

    @property
    def program(self) -> Program:
        return self._traced()[0]

    @property
    def traced_model(self) -> Any:
        return self._traced()[1]

    def program_for(self, size: int, self_loops: bool) -> Program:
        """The program for a graph. Only an `Aggregation` has to be traced again, for the number of its neighbours."""
        if not self.program.uses("apply"):
            return self.program
        return self.trace_again(count=count_on(size, self_loops))[0]

    def model_for(self, size: int) -> Any:
        """The traced model that draws the same graphs as `model.sample`. Only a sampler depends on their size."""
        return self.traced_model

    @property
    def depends_on_noise(self) -> bool:
        return False

    @property
    def notes(self) -> tuple[str, ...]:
        """Sentences on whatever makes this limit unreliable."""
        return ()

    @property
    def is_slow(self) -> bool:
        """Whether each point takes milliseconds, so that it pays to screen points with `quickly=True`."""
        return False

    def at(self, points: Points, *, quickly: bool = False) -> Array:
        """The last layer's features at these points. `quickly` skips most of the local searches for maxima."""
        return self._outputs(points, self.program.outputs[-1:], quickly)[0]

    def replicates(self) -> Sequence[Self]:
        """The same limit by independent and no finer methods."""
        return []

    def estimate(self, values: ArrayLike, others: Sequence[ArrayLike]) -> Array:
        """The error of `values`, given those of the replicates."""
        return rounding(values)

    def causes(self, points: Points) -> Any:
        """For each point, why the replicates do not show the error there, or 0. `unresolved.explain` reads them."""
        return np.zeros(len(points.latents), "int32")

    def pooled(self, kind: Readout) -> Array:
        """The value of `readout`, without its warning."""
        raise NotImplementedError

    def pooled_cause(self, kind: Readout) -> int:
        """As `causes`, for a readout."""
        return 0

    def refined(self, budget: float) -> Self | None:
        """A finer limit, if there is one that visits at most `budget` pairs in a layer."""
        return None

    def _outputs(self, points: Points, wanted: Sequence[int], quickly: bool = False) -> Sequence[Array]:
        raise NotImplementedError

    def _where_to_compare(self, points: Points) -> Points:
        """The points at which the distance to the replicates shows the error at `points`. A grid adds nearby ones."""
        return points

    def _points(self, x: ArrayLike, noise: ArrayLike | None, needs_noise: bool) -> Points:
        if np.shape(x)[-1:] != self.point.shape or not np.size(x):
            raise ValueError(f"x must have shape (..., {self.point.shape[0]}), got {np.shape(x)}")
        latents = _as_rows(x, self.point.dtype)
        if self.model.noise is None:
            if noise is not None:
                raise ValueError("the model has no noise, so the limit takes only x")
            return Points(latents)
        shape = (*np.shape(x)[:-1], self.model.noise.dim)
        if noise is None and not needs_noise:
            return Points(latents)
        if np.shape(noise) != shape:  # type: ignore[arg-type]
            got = "none" if noise is None else np.shape(noise)
            raise ValueError(f"a node's features depend on its own noise, so pass noise of shape {shape}; got {got}")
        return Points(latents, _as_rows(noise, self.point.dtype))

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


def _warn_of(cause: Any) -> None:
    if cause:
        warnings.warn(explain(int(cause)), stacklevel=3)


def _fingerprint(traced: tuple[Program, Any]) -> Hashable:
    """What a traced program and model compute, and from which values. Tracers all count as equal."""
    parts = jax.tree.leaves((traced, traced[0].codes), is_leaf=lambda node: isinstance(node, Code))
    return tuple(part.formula if isinstance(part, Code) else digest(part) for part in parts)


def _as_rows(values: Any, dtype: Any) -> Array:
    if not isinstance(values, jax.Array) and _checks.is_concrete(values):
        values = np.asarray(values, dtype)  # NumPy needs no compilation.
        return values.reshape(-1, values.shape[-1])
    values = jnp.asarray(values, dtype)
    return values.reshape(-1, values.shape[-1])


def _shaped_like(x: Any, values: Array) -> Array:
    """Give the rows the batch shape of x. A float32 x gets float32 values, even from a float64 limit."""
    values = values.reshape(*np.shape(x)[:-1], -1)
    return values.astype(x.dtype) if is_array(x) and x.dtype == jnp.float32 else values


def check_readout(kind: Readout) -> Readout:
    if kind not in ("mean", "max"):
        raise ValueError(f'a readout is "mean" or "max", got {kind!r}')
    return kind


def pool(outputs: Array, kind: Readout) -> Array:
    return outputs.mean(0) if kind == "mean" else nan_max(outputs, 0)


def rounding(values: Any) -> Any:
    """What an error estimate adds for rounding."""
    return 4 * precision(values.dtype) * abs(values).max()


def precision(dtype: Any) -> float:
    """The relative error of one rounding, or that of SciPy's Gauss weights, which is the larger one in float64."""
    return max(float(np.finfo(dtype).eps), 2e-14)
