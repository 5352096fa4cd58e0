"""Follow the advice of `required_size` on random set-ups, and count the fresh graphs that fail."""

import time

import jax
import numpy as np
import tyro
from flax import nnx
from networks import gaussian_model, identity, network

import jgnnlimit as jg


def kink(rng, seed):
    """Centred features put the limit on the kink of a ReLU."""
    model = jg.block_model(rng.uniform(0.2, 0.8), edges=jg.Bernoulli(), noise=jg.Normal(2))
    linear = jg.MLP((2, 4), activation=identity, rngs=nnx.Rngs(seed))
    first = jg.Update(jg.SymmetricConv(linear), activation=jax.nn.relu)
    return jg.MPGNN([first, *network(["conv"], (4, 2), seed).layers]), model, lambda x, noise: noise


def rare_block(rng, seed):
    mass, weights = 10 ** rng.uniform(-3, -1.5), rng.uniform(0.05, 0.5, (2, 2))
    model = jg.block_model(weights + weights.T, [1 - mass, mass])
    return network(rng.choice(["conv", "normalized"], 2), (1, 4, 2), seed), model, lambda x: 5 * x


def tail(rng, seed):
    model = jg.RandomGraphModel(jg.GaussianKernel(rng.uniform(1.5, 3)), jg.Normal(1))
    return network(rng.choice(["conv", "normalized"], 2), (1, 4, 2), seed), model, identity


def sharp_attention(rng, seed):
    sharpness = rng.uniform(5, 20)
    layer = jg.Attention(
        jg.MLP((2, 2), rngs=nnx.Rngs(seed)), logits=lambda own, other, w: sharpness * own[0] * other[1]
    )
    return layer, gaussian_model(2), identity


def maximum(rng, seed):
    dim, depth = rng.integers(1, 3, 2).tolist()
    return network(["max", "conv"][:depth], (dim, 4, 2)[: depth + 1], seed), gaussian_model(dim), identity


def small_degree(rng, seed):
    model = gaussian_model(1, rng.uniform(0.3, 1), edges=jg.Bernoulli(rng.uniform(0.02, 0.1)))
    return network(["conv"] * 2, (1, 4, 2), seed), model, identity


KINDS = kink, rare_block, tail, sharp_attention, maximum, small_degree


def errors_at(lim, key, n, graphs):
    return jg.convergence_study(lim, key, sizes=[n], repeats=graphs, refinements=0, progress=False).mae[0]


def main(seed: int = 0, first: int = 0, count: int = 40, graphs: int = 400, seconds: float = 60):
    """Print the share of fresh graphs that fail at each answer, and at two thirds of it.

    The first share should be at most 5%. If the second is too, the answer was over 1.5 times too large. Epsilon is the
    95% quantile of the MAE at a random size, which for every fifth set-up is large enough to call for a prediction.

    Args:
        first: The number of the first set-up.
        graphs: For epsilon, and for each of the two shares.
        seconds: The budget of each search.
    """
    print(
        "| set-up | size aimed at | answer | basis | fail | fail at two thirds | seconds |", "|---" * 7 + "|", sep="\n"
    )
    for index in range(first, first + count):
        rng, kind = np.random.default_rng([seed, index]), KINDS[index % len(KINDS)]
        keys = jax.random.split(jax.random.key(rng.integers(2**31)), 4)
        lim = jg.limit(*kind(rng, int(rng.integers(2**31))), resolution=-1)
        size = int(rng.uniform(2000, 3000) if index % 5 == 4 else 10 ** rng.uniform(2, 2.8))
        epsilon, start = np.quantile(errors_at(lim, keys[0], size, graphs), 0.95), time.perf_counter()
        try:
            n = jg.theory.required_size(lim, epsilon, key=keys[1], seconds=seconds, progress=False)
        except ValueError as error:
            print(f"| {index} {kind.__name__} | {size} | refused: {error} |", flush=True)
            continue
        elapsed = time.perf_counter() - start
        shares = [
            (errors_at(lim, key, m, graphs) > epsilon).mean() for key, m in zip(keys[2:], (n, 2 * n // 3), strict=True)
        ]
        cells = f"{index} {kind.__name__}", size, int(n), n.basis, *(f"{share:.1%}" for share in shares), round(elapsed)
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
