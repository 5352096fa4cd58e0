"""How narrow a kernel is next to the support of P. A rule's size depends on it, so only Python floats are read."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jgnnlimit._distributions.base import Boxed, Cube, Distribution
from jgnnlimit._graphs.nearest import ShareKernel
from jgnnlimit._reductions.offers import Gaussian, Kernel, Local, is_ball, offers


def needed_order(kernel: Kernel, distribution: Cube) -> int | None:
    """The Gauss order that resolves a Gaussian kernel, about two nodes for each length `scale`; None for others."""
    extent = distribution.extent or math.inf
    if offers(kernel, Gaussian) and isinstance(kernel.scale, float) and extent < math.inf:
        return math.ceil(3 + 2 * extent / kernel.scale)
    return None


def share_in_reach(kernel: Kernel, distribution: Cube) -> float | None:
    """Roughly which share of P a local kernel reaches from one point, if static facts tell."""
    if isinstance(kernel, ShareKernel):
        return kernel.share
    any_point: Any = np.zeros((1, 1), jnp.result_type(float))
    if not (offers(kernel, Local) and isinstance(reach := kernel.reach(any_point), float)):
        return None
    dim, extent = distribution.cube_dim, distribution.extent or math.inf
    unit_ball_volume = math.exp(dim / 2 * math.log(math.pi) - math.lgamma(dim / 2 + 1))
    return min(unit_ball_volume * min(reach / extent, 1) ** dim, 1.0) if extent < math.inf else None


def least_share(kernel: Kernel, distribution: Distribution) -> float:
    """A lower bound on the share of P that a node uses in effect, even in a corner; 0 if static facts do not tell."""
    if not offers(distribution, Boxed):
        return 0.0
    if offers(kernel, Gaussian) and isinstance(kernel.scale, float):
        return min(kernel.scale / (distribution.extent or math.inf), 1) ** distribution.dim
    share = share_in_reach(kernel, distribution) if is_ball(kernel) and offers(distribution, Cube) else None
    return (share or 0.0) / 2**distribution.dim
