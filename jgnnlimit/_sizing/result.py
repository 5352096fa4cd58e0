"""A number of nodes that says how it is known."""

from typing import Literal, Self

Basis = Literal["proved", "predicted", "measured"]


class Size(int):
    """An integer number of nodes, or a fan-out.

    Attributes:
        basis: "measured" on graphs of this size, "predicted", or "proved" by the bound.
        interval: If measured, the range of the least size that suffices: from just above the largest size that failed,
            to this one. Otherwise None.
        checked: If predicted, the size of the graphs that bore the prediction out, or None if none were drawn.
    """

    basis: Basis
    interval: tuple[int, int] | None
    checked: int | None

    def __new__(
        cls, n: int, *, basis: Basis = "predicted", interval: tuple[int, int] | None = None, checked: int | None = None
    ) -> Self:
        size = super().__new__(cls, n)
        size.basis, size.interval, size.checked = basis, interval, checked
        return size
