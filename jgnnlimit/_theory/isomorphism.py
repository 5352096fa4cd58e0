"""Isomorphisms of random graph models (the paper's section 2 and Assumption 4.1)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jgnnlimit import _checks
from jgnnlimit._distributions.base import Atomic, Cube, Distribution
from jgnnlimit._distributions.distributions import Discrete, PushForward, Sampler
from jgnnlimit._layers.forward import Signal
from jgnnlimit._layers.network import MPGNN, Layer
from jgnnlimit._limits.limit import Limit, limit
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._models.point_clouds import PointCloud
from jgnnlimit._numerics import nan_max
from jgnnlimit._pytree import PyTreeObject, as_pytree
from jgnnlimit._reductions.offers import Kernel, Positive, offers

Map = Callable[[Array], Array]


@struct.dataclass
class Pushed:
    """A `model` and a `signal` after a change of latent coordinates."""

    model: RandomGraphModel
    signal: Signal


@struct.dataclass
class Equivariance:
    """The largest `gap` between the two limits, the `tolerance` for their errors, and whether equivariance `holds`."""

    gap: Array
    tolerance: Array
    holds: Array


def _pulled_back(signal: Signal, inverse: Map, x: Array, *noise: Array) -> Array:
    """f∘φ⁻¹. The signal of a model with random features also takes the node's noise."""
    return signal(inverse(x), *noise)


class _PulledKernel(PyTreeObject):
    def __init__(self, kernel: Kernel, inverse: Map) -> None:
        self.kernel, self.inverse = kernel, inverse

    def __call__(self, x: Array, y: Array) -> Array:
        return self.kernel(self.inverse(x), self.inverse(y))


class _PositivePulledKernel(_PulledKernel, Positive):
    """It keeps a kernel's promise that W is never 0, on which the limit of a max over Bernoulli edges relies."""


def _sample_image(base: Distribution, phi: Map, key: Array, n: int) -> Array:
    return _checks.on_rows(phi, base.sample(key, n), "phi")


def push_forward(model: RandomGraphModel, signal: Signal, phi: Map, inverse: Map) -> Pushed:
    """Move a model and a signal by a bijection φ: P to the law of φ(X), W to W(φ⁻¹·, φ⁻¹·), and f to f∘φ⁻¹."""
    if isinstance(model, PointCloud):
        raise ValueError("a point cloud is joined by distances, which phi may change; build one on PushForward(P, phi)")
    base, phi, inverse = model.distribution, as_pytree(phi, "phi"), as_pytree(inverse, "inverse")
    points = base.sample(jax.random.key(0), 64)
    back = _checks.on_rows(inverse, _checks.on_rows(phi, points, "phi"), "inverse")
    if back.shape != points.shape or (_checks.is_concrete(back) and not np.allclose(back, points, 1e-3, 1e-3)):
        raise ValueError("inverse must undo phi, but inverse(phi(x)) differs from x on samples of the model")
    # The image stays the same kind of distribution, so that its limit is as accurate: finitely many atoms, a map of the
    # unit cube that quadrature can use, or only a sampler. `offers` is an `isinstance` that excludes changed formulas.
    image: Distribution
    if offers(base, Atomic):
        image = Discrete(_checks.on_rows(phi, base.points, "phi"), base.masses)
    elif offers(base, Cube):
        image = PushForward(base, phi)
    else:
        image = Sampler(Partial(_sample_image, base, phi))
    kernel = (_PositivePulledKernel if offers(model.kernel, Positive) else _PulledKernel)(model.kernel, inverse)
    moved = model.replace(kernel=kernel, distribution=image)
    return Pushed(moved, Partial(_pulled_back, as_pytree(signal, "signal"), inverse))


def check_equivariance(
    operator: Any, model: RandomGraphModel, signal: Signal, phi: Map, inverse: Map, x: ArrayLike
) -> Equivariance:
    """Compare F(φ·model, φ·f) at φ(x) with F(model, f) at x, where F is `operator` and x has shape (points, dim).

    `operator` is a layer, a network, or any function `(model, signal) -> limit`, whose result maps (points, dim) to
    (points, width). The tolerance is three times the two limits' own errors, plus the rounding of φ⁻¹∘φ. If an
    error is infinite, the check cannot tell: it warns, and `holds` is false.
    """
    build = functools.partial(limit, operator) if isinstance(operator, Layer | MPGNN) else operator
    pushed, x = push_forward(model, signal, phi, inverse), _checks.matrix(x, "x", "(points, dim)")
    sides = (build(model, signal), x), (build(pushed.model, pushed.signal), _checks.on_rows(phi, x, "phi"))
    original, moved = (function(points) for function, points in sides)
    errors = sum(function.error(points) for function, points in sides if isinstance(function, Limit))
    tolerance = 3 * errors + 100 * jnp.finfo(original.dtype).eps * jnp.abs(original).max()
    gap = nan_max(jnp.abs(original - moved))
    return Equivariance(gap, tolerance, (gap <= tolerance) & jnp.isfinite(tolerance))
