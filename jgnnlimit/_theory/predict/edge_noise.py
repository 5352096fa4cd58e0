"""What Bernoulli edges add to each node's output, to second order in 1 / √degree.

Members and sites are those of `population`. With the sparsity α, the share of member r at a site x is the number of
x's neighbours that lie at y_r, over α n. With r's mass p_r and W = W(x, y_r), it has the mean p_r W and the variance
p_r W (1 - α W) / (α n). The network is run many times with shares that are perturbed by random signs times their
standard deviations, scaled by a small step. Finite differences then give two terms of the expansion:

- Each site is split into an antithetic pair: two copies of half its mass, with opposite perturbations. A mean over the
  members then cancels their perturbations, as a mean over n nodes would.
- Half the difference within a pair is the first-order term, which comes from the node's own edges.
- The mean of a pair is the second-order term: its neighbours' edges, its self loop and the bias of nonlinear maps.

The second-order term includes backtracking walks i → j → i, which use one edge twice. Both ends of an edge share a
sign, which weighs such a walk by √(p_i p_j), where a graph has p_j. If the masses differ, further pairs of runs measure
what is lacking. They differ only in the sign of the far end's perturbation.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri
from jaxtyping import Float

from jgnnlimit._core.aggregation import AggregationOp, has_loops
from jgnnlimit._core.program import Program
from jgnnlimit._limits.points import Points
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._numerics import divide, nan_max
from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions.edges import Edges
from jgnnlimit._reductions.unroll import on_all_pairs
from jgnnlimit._theory.predict.population import run_among

_SAMPLES = 96  # So many runs give the mean and the covariance of the noise.
_BACKTRACK_PAIRS = 48  # So many pairs of runs correct the weight of backtracking walks.
_HALVED = 8  # So many of the samples are run again with half the step, to look for a kink.
# The step brings a degree's relative deviation into this range: above rounding, and far from making a degree negative.
_SMALLEST_STEP, _LARGEST_STEP = 0.01, 0.05
_CANDIDATES = 32  # The largest error of a graph is sought among so many extreme nodes.
_LARGEST_SKEW = 1.0  # A skewness above this is not normal. That of the square of a normal number is 2.8.


class EdgeNoise(NamedTuple):
    """The law of the error that the edges cause at a node of each site, as a mean and centred samples."""

    bias: Float[Array, "sites width"]
    samples: Float[Array, "samples sites width"]
    least_degree: Array  # The expected degree of the graph's worst connected node.
    kink: Array  # The part of the mean error that grows like the absolute value of the noise, which no expansion has.


class _Shares(Edges):
    """Edges of weight 1, of which `shares[i, j]` are present. A share may be negative."""

    complete = False

    def __init__(self, shares: Array) -> None:
        # A target is its row of shares, and a source is an index into that row.
        self.targets, self.sources = shares, jnp.arange(shares.shape[1])
        self.masses = jnp.ones(shares.shape[1], shares.dtype)

    def pair(self, target: PyTree, source: PyTree) -> tuple[Array, Array]:
        return jnp.ones((), self.masses.dtype), target[source]

    def sums(self, messages: Array) -> Array:
        return self.targets @ messages

    def mean(self, messages: Array) -> Array:
        return self.average(messages)


def edge_noise(
    program: Program, model: RandomGraphModel, population: Points, counts: Array, n: Array, sparsity: Array, key: Array
) -> EdgeNoise:
    """The law at each site, for a graph of n nodes in which `counts[s]` nodes are expected at site s."""
    points, _, masses = population
    sites, members = len(points), len(masses)
    kernel = on_all_pairs(model.kernel, points, points[:members]).T.astype(masses.dtype)
    degrees = sparsity * n * (kernel @ masses)
    # The expansion means nothing below one neighbour, so the noise of such a site is scaled down.
    damping = lax.stop_gradient(jnp.minimum(degrees, 1))[:, None]
    deviations_at_unit_mass = _safe_sqrt(damping * kernel * (1 - sparsity * kernel) / (sparsity * n))
    deviations = _safe_sqrt(masses) * deviations_at_unit_mass
    loop = jnp.eye(sites, members, dtype=masses.dtype) * damping / (sparsity * n)

    def step_for(deviations: Array) -> Array:
        """The factor on the deviations that brings the noisiest degree into the range of steps."""
        relative = divide(_safe_sqrt((deviations**2).sum(1)), kernel @ masses)  # Each degree's relative deviation.
        worst = -_lowest_in_graph(-relative, counts)
        # Where every edge is certain, only a loop is left to set the step.
        worst = lax.stop_gradient(jnp.where(worst > 0, worst, lax.rsqrt(sparsity * n)))
        return jnp.clip(worst, _SMALLEST_STEP, _LARGEST_STEP) / worst

    antithetic = jax.tree.map(lambda rows: jnp.repeat(rows, 2, 0), population._replace(masses=masses / 2))
    signs = jnp.array([1, -1], masses.dtype)

    def outputs(near_end: Array, far_end: Array, step: Array) -> Array:
        """Run the network on the antithetic pairs. Each end of an edge perturbs it with the sign of its own copy."""
        # The axes are the site, its copy, the member, and its copy.
        noise = signs[:, None, None] * near_end[:, None, :, None] + signs * far_end[:, None, :, None]
        shares = ((masses * kernel)[:, None, :, None] + step * noise).reshape(2 * sites, -1) / 2
        loops = step**2 * jnp.kron(loop, jnp.eye(2, dtype=loop.dtype))

        def edges(aggregation: AggregationOp) -> Edges:
            return _Shares(shares + loops if has_loops(aggregation.view, model.self_loops) else shares)

        return run_among(program, model, antithetic, edges)

    # The runs for backtracking walks perturb all members evenly, and give the far end the weight that is lacking.
    even = deviations_at_unit_mass / members**0.5
    lacking = jnp.pad(masses - _safe_sqrt(masses[:, None] * masses), ((0, sites - members), (0, 0))) * members * even
    masses_differ, step, backtrack_step = masses.max() > 1.01 * masses.min(), step_for(deviations), step_for(even)

    def sample(key: Array, step: Array, far_sign: Array) -> Array:
        """One run. `far_sign` is 0 for an ordinary sample, and 1 or -1 in a pair of runs for backtracking walks."""
        flips = _random_signs(key, sites).astype(masses.dtype)
        near_end = jnp.where(far_sign, even, deviations)
        far_end = jnp.where(far_sign, far_sign * lacking, deviations)
        return outputs(near_end * flips[:, :members], far_end * flips.T[:, :members], step)

    def if_needed(run: tuple[Array, Array, Array]) -> Array:
        """Skip the runs for backtracking walks if all masses are equal, as nothing is then lacking."""
        out, far_sign = jax.eval_shape(sample, *run), run[-1]
        return lax.cond((far_sign == 0) | masses_differ, sample, lambda *_: jnp.zeros(out.shape, out.dtype), *run)

    # All runs share one loop, so that the network is compiled once. In order, they are the unperturbed run, the
    # samples, the two halves of the pairs for backtracking walks, and the first samples again at half the step.
    keys = jax.random.split(key, 1 + _SAMPLES + _BACKTRACK_PAIRS)
    keys = jnp.concatenate([keys, keys[-_BACKTRACK_PAIRS:], keys[1 : 1 + _HALVED]])
    lengths = np.array([1, _SAMPLES, _BACKTRACK_PAIRS, _BACKTRACK_PAIRS, _HALVED])
    steps = jnp.array([0, step, backtrack_step, backtrack_step, step / 2])
    far_signs = jnp.array([0, 0, 1, -1, 0], masses.dtype)
    runs = lax.map(jax.checkpoint(if_needed), (keys, jnp.repeat(steps, lengths), jnp.repeat(far_signs, lengths)))
    unperturbed, noisy, added, removed, halved = jnp.split(runs, np.cumsum(lengths[:-1]))

    plus, minus = (noisy - unperturbed)[:, ::2], (noisy - unperturbed)[:, 1::2]
    first, second = (plus - minus) / (2 * step), (plus + minus) / (2 * step**2)  # The terms of first and second order.
    backtracking = (added - removed).reshape(_BACKTRACK_PAIRS, sites, 2, -1).mean((0, 2)) / (2 * backtrack_step**2)
    bias = second.mean(0)
    # The fluctuation that all members share averages out over n nodes, so it is taken out of the samples.
    shared = (masses[:, None] * (second - bias)[:, :members]).sum(1, keepdims=True)
    least = _lowest_in_graph(jnp.where(degrees > 0, degrees, jnp.inf), counts)
    kink = _kink(noisy[:_HALVED] - unperturbed, halved - unperturbed, masses) / step
    return EdgeNoise(bias + _mean_over_copies(backtracking, population), first + second - bias - shared, least, kink)


def _kink(full: Array, halved: Array, masses: Array) -> Array:
    """The part of the mean change of the output that is linear in the size of the noise, or 0 if that part is minor.

    At the step s, a smooth map changes by a·s² on average, and a kink by b·s. `full` and `halved` are the changes at s
    and at s / 2, so 4 `halved` - `full` cancels a and leaves b·s.
    """
    weights = jnp.repeat(masses / 2, 2)[:, None]
    full, halved = ((weights * changes.mean(0)[: len(weights)]).sum(0) for changes in (full, halved))
    linear = jnp.abs(4 * halved - full)
    return jnp.where(linear > jnp.abs(full) / 2, linear, 0).max()


def skew_shift(noise: EdgeNoise, masses: Array, n: Array) -> Array:
    """By the Cornish-Fisher expansion, how far a strong skew would move the largest of n nodes' errors."""
    samples = noise.samples[:, : len(masses)]
    scaled = divide(samples, jnp.abs(samples).max())  # Or the cubes would underflow.
    # A skewness γ moves the quantile σ z by σ γ (z² - 1) / 6, and the largest of n normal numbers has z² ≈ 2 ln n.
    variances, third = (scaled**2).mean(0), jnp.abs(masses @ (scaled**3).mean(0)).max()
    shift = divide(third, (masses @ variances).max()) * jnp.abs(samples).max() * jnp.log(n) / 3
    return jnp.where(third > _LARGEST_SKEW * (masses @ variances**1.5).max(), shift, 0)


def _mean_over_copies(values: Array, population: Points) -> Array:
    """Average `values` over the copies of each member, which are adjacent and estimate the same value.

    A query point sends no messages, so it is no copy of the last member even if it lies at the same place.
    """
    rows = jnp.concatenate(jax.tree.leaves((population.latents, population.noise)), 1)
    starts = jnp.append(False, (rows[1:] != rows[:-1]).any(1)) | (jnp.arange(len(rows)) == len(population.masses))
    groups = jnp.cumsum(starts)
    sums, sizes = (jax.ops.segment_sum(x, groups, len(rows))[groups] for x in (values, jnp.ones_like(values)))
    return sums / sizes


def _random_signs(key: Array, size: int) -> Array:
    """A square matrix of random signs, at one random bit each."""
    bits = jnp.unpackbits(jax.random.bits(key, (size, -(-size // 8)), "uint8"), axis=1, count=size)
    return 2 * bits.astype("int8") - 1


def _safe_sqrt(values: Array) -> Array:
    """The square root, with a finite gradient at 0."""
    return jnp.where(values <= 0, 0, jnp.sqrt(jnp.where(values <= 0, 1, values)))


def _lowest_in_graph(values: Array, counts: Array) -> Array:
    """The lowest value that a graph is likely to have: the first, counting upwards, at which `counts` reach 1/2."""
    order = jnp.argsort(values)
    return values[order[jnp.argmax(jnp.cumsum(counts[order]) >= 0.5)]]


def largest_error(field: Array, noise: EdgeNoise, counts: Array, key: Array) -> Array:
    """One draw of max |field + edge noise| over all channels of a Poisson number of nodes at each site.

    The most extreme node of each site, channel and sign is drawn directly. Channels are correlated, so a node would be
    counted once for each channel in which it is extreme; it is kept only for that in which it is furthest off.
    """
    extreme_key, rest_key = jax.random.split(key)
    centre, samples = field + noise.bias, noise.samples
    deviation = _safe_sqrt((samples**2).mean(0))
    signs = jnp.array([1, -1], field.dtype)[:, None, None]
    # Among a Poisson number of nodes, the smallest tail probability is exponential with that mean number as its rate.
    tails = jax.random.exponential(extreme_key, (2, *field.shape), field.dtype) / lax.stop_gradient(counts)[:, None]
    z = -ndtri(jnp.clip(tails, 1e-30, 1 - 1e-6))
    z -= (z**3 - 3 * z) / (4 * len(samples))  # Estimated deviations scatter, which would fatten the tails this much.
    errors = jnp.where(tails < 1, signs * centre + deviation * z, -jnp.inf).ravel()  # A tail ≥ 1 means no node.
    best, index = lax.top_k(errors, min(_CANDIDATES, len(errors)))

    def is_furthest(index: Array, key: Array) -> Array:
        """Draw the node's other channels given this one, by linear regression, and see if this one is the largest."""
        sign, site, channel = jnp.unravel_index(index, z.shape)
        here = samples[:, site]
        slopes = divide(here[:, channel] @ here / len(here), deviation[site, channel] ** 2)
        node = jax.random.choice(key, here)
        node += slopes * ((signs * deviation * z)[sign, site, channel] - node[channel])
        return jnp.argmax(jnp.abs(centre[site] + node)) == channel

    # The candidates fall in size, so the first one kept is the answer. The last is always kept, so that there is one.
    kept = jax.vmap(is_furthest)(index, jax.random.split(rest_key, len(index))).at[-1].set(True)
    # The last term is 0, unless a site is NaN. It then makes the result NaN, which `top_k` would not.
    return jnp.maximum(best[jnp.argmax(kept)], 0) + 0 * nan_max(centre + deviation)
