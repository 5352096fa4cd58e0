"""The mean of the kernel over pairs of nodes, ∬ W dP dP, which turns a mean degree into a sparsity.

It is exact for a few atoms. Otherwise it is the mean over many small independent samples, each of which pairs all of
its first half with all of its second. A degree that varies needs many points, and a narrow kernel far more pairs.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgnnlimit import _checks
from jgnnlimit._distributions.base import Atomic, Distribution
from jgnnlimit._graphs.kernels import gram, traced_kernel
from jgnnlimit._reductions.offers import Kernel, offers

_MOST_ATOMS = 4096
_SAMPLES, _POINTS = 1 << 14, 128  # So many samples are drawn, of so many points each.
_LARGEST_ERROR = 0.01  # The standard error may be at most this share of the mean.


def mean_weight(kernel: Kernel, distribution: Distribution) -> float:
    if not _checks.is_concrete(kernel, distribution):
        raise TypeError("with mean_degree= the kernel and P set a shape, so build the model outside jit, vmap and grad")
    with jax.core.eval_context():
        points = jax.eval_shape(lambda key: distribution.sample(key, 2), jax.random.key(0))
        kernel = traced_kernel(kernel, distribution.dim, points.dtype)
        if offers(distribution, Atomic) and len(distribution.points) <= _MOST_ATOMS:
            masses = np.asarray(distribution.masses, float)
            mean, error = masses @ np.asarray(gram(kernel, distribution.points, distribution.points)) @ masses, 0.0
        else:
            means = np.asarray(_sample_means(kernel, distribution.traced(_POINTS)), float)
            mean, error = means.mean(), means.std() / _SAMPLES**0.5
    if not error < _LARGEST_ERROR * mean:
        raise ValueError(
            f"mean_degree= needs the mean of the kernel over pairs of nodes, but that is {mean:.2g} ± {error:.2g}, too "
            "close to 0; widen the kernel, or pass a sparsity such as lambda n: c / n"
        )
    return float(mean)


@jax.jit
def _sample_means(kernel: Kernel, distribution: Distribution) -> Array:
    def mean(key: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            return gram(kernel, *jnp.split(distribution.sample(key, _POINTS), 2)).mean()

    return lax.map(mean, jax.random.split(jax.random.key(0), _SAMPLES), batch_size=16)
