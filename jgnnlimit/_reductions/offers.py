"""What a kernel may declare of itself to open a faster path, and the test that a declaration still holds."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from jax import Array

if TYPE_CHECKING:
    from typing_extensions import TypeIs

Offer = TypeVar("Offer")
# The methods that say what a kernel, a distribution or a score is.
_FORMULA = frozenset({"__call__", "profile", "score", "sample", "sample_cube", "sample_labels", "place", "density"})


def offers(thing: object, offer: Callable[..., Offer]) -> "TypeIs[Offer]":
    """A stricter `isinstance`, which is False once a subclass or the instance has replaced the formula.

    A fast path relies on the formula of the class `offer`. A user's subclass of `GaussianKernel` with its own
    `__call__` is still an instance of it, but must not take the Gaussian's paths. A protocol counts only for a class
    that lists it among its bases.
    """
    if _FORMULA & set(getattr(thing, "__dict__", ())):
        return False
    for kind in type(thing).__mro__:
        if kind is offer or (offer in kind.__bases__ and Protocol in offer.__bases__):  # type: ignore[attr-defined]
            return True
        if _FORMULA & set(vars(kind)):
            return False
    return False


class Kernel(Protocol):
    """W(x, y) for two points."""

    def __call__(self, x: Array, y: Array, /) -> Any: ...


class Gaussian(Protocol):
    """W(x, y) = exp(-|x - y|² / scale²), which factors over the axes."""

    scale: float | Array


class Positive(Protocol):
    """W is never 0, even where it underflows."""


class BuiltIn(Protocol):
    """W is one of the package's formulas: it is valid, has a finite derivative at x = y, and closes over nothing."""


class Radius(Protocol):
    """W is 1 within the distance `scale`, and 0 beyond."""

    scale: float | Array


class Local(Protocol):
    """W is 0, or underflows, between points that are far apart."""

    def reach(self, targets: Array) -> float | Array:
        """The distance beyond which W is 0 or underflows: one for all targets, or one for each."""


def is_ball(kernel: object) -> bool:
    """Whether W is 1 within its reach, and 0 beyond."""
    return offers(kernel, Local) and not offers(kernel, Positive)


class Fused(Protocol):
    """W is a profile of the squared distance that the GPU kernel can evaluate."""

    def fused_profile(self) -> tuple[float | Array, Callable[[Array], Array]]:
        """A factor for the points, and the profile that goes with it."""
