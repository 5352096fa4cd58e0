"""What a `Limit`, a study and a search ask of whatever computes the limit."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, TypeVar

import jax
import numpy as np
from flax import struct
from jax import Array

from jgnnlimit._core.traced import Traced
from jgnnlimit._limits.points import Points
from jgnnlimit._limits.status.causes import Status
from jgnnlimit._numerics import nan_max

Readout = Literal["mean", "max"]
Result = TypeVar("Result")


class Expectation(struct.PyTreeNode):
    """A mean over a typical node.

    Attributes:
        value: The mean, in the shape that the function returns.
        error: For each entry, an estimate of its error; under a local limit, its standard error. It is infinite where
            the limit cannot tell.
    """

    value: Array
    error: Array


class Solver:
    """A limit at one resolution. By default it is exact up to rounding. Nothing is computed before it is asked for."""

    model: Any
    is_concrete: bool  # Whether it reads no tracer.
    resolution = 0

    def outputs(self, points: Points, depths: Sequence[int] = (-1,), *, quickly: bool = False) -> list[Array]:
        """The features at these points and depths. `quickly` skips most of the local searches for maxima."""
        raise NotImplementedError

    def replicated(self, points: Points) -> list[Array]:
        """The last layer's features again, by independent and no finer methods."""
        return []

    def status(self, points: Points) -> Status:
        """Where the distance to those does not show the error."""
        return None

    def error(self, points: Points) -> tuple[Array, Status]:
        """The largest error of the last layer's features, and their status, which overrules it."""
        return rounding(self.outputs(points)[0]), None

    def readout(self, kind: Readout) -> tuple[Array, Status]:
        raise NotImplementedError

    def readout_error(self, kind: Readout) -> tuple[Array, Status]:
        return rounding(self.readout(kind)[0]), None

    def mean_of(self, function: Traced) -> tuple[Expectation, Status]:
        """The mean of `function(x, z)`, which returns one row."""
        raise NotImplementedError

    def coarse(self) -> "Solver | None":
        """A far cheaper limit to try first, if there is one."""
        return None

    def refined(self, budget: float) -> "Solver | None":
        """A finer limit, if there is one that visits at most `budget` pairs in a layer."""
        return None

    def check(self) -> None:
        """Outside `jit`, raise an error if there is no limit."""

    @property
    def notes(self) -> tuple[str, ...]:
        """Sentences on whatever leaves the error unknown at typical points."""
        return ()

    @property
    def depends_on_noise(self) -> bool:
        return False

    @property
    def is_slow(self) -> bool:
        """Whether each point takes milliseconds, so that it pays to screen points with `quickly=True`."""
        return False


class once(Generic[Result]):
    """A property of a solver that is computed once, and at once even inside `jit`, if the solver is concrete.

    What is derived from tracers belongs to the trace that is running, and may not outlive it.
    """

    def __init__(self, derive: Callable[[Any], Result]) -> None:
        self.derive, self.__doc__ = derive, derive.__doc__

    def __get__(self, solver: Any, owner: type | None = None) -> Result:
        if solver is None:  # It is looked up on the class.
            return self  # type: ignore[return-value]
        if not solver.is_concrete:
            return self.derive(solver)
        with jax.core.eval_context():
            return vars(solver).setdefault(self.derive.__name__, self.derive(solver))  # type: ignore[no-any-return]


def check_readout(kind: Readout) -> Readout:
    if kind not in ("mean", "max"):
        raise ValueError(f'a readout is "mean" or "max", got {kind!r}')
    return kind


def pool(outputs: Array, kind: Readout, node_mask: Array) -> Array:
    """The readout of outputs whose padding repeats a real row."""
    return outputs.mean(0, where=node_mask[:, None]) if kind == "mean" else nan_max(outputs, 0)


def is_certain_event(means: Any) -> Any:
    """Which means look like the probability of an event that no point has shown, or that all have."""
    return (means == 0) | (abs(means - 1) <= 16 * precision(means.dtype))


def rounding(values: Any) -> Any:
    """What an error estimate adds for rounding."""
    return 4 * precision(values.dtype) * abs(values).max()


def precision(dtype: Any) -> float:
    """The relative error of one rounding, or that of SciPy's Gauss weights, which is the larger one in float64."""
    return max(float(np.finfo(dtype).eps), 2e-14)
