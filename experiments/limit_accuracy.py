"""How far the default limit is from the truth, and whether `lim.error` knows it.

Each row holds several draws of the weights. The truth is a closed form for the last four rows; for the others it is the
same limit in float64 with four times the points, or 16 times in d = 10, so an error that finer settings share would go
unseen.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from jax.tree_util import Partial
from networks import gaussian_model, identity, network, user_kernel

import jgnnlimit as jg

KERNELS = {
    "Gaussian 1": jg.GaussianKernel(),
    "Gaussian 0.1": jg.GaussianKernel(0.1),
    "Laplace 0.5": jg.LaplaceKernel(0.5),
    "radius 0.3": jg.RadiusKernel(0.3),
    "Cauchy": lambda x, y: 1 / (1 + 4 * jnp.sum((x - y) ** 2)),
}
RANDOM = [
    ("conv conv conv", "Gaussian 1", 1, jnp.tanh),
    ("conv conv conv", "Gaussian 0.1", 2, jnp.tanh),
    ("normalized normalized", "Gaussian 0.1", 3, jnp.tanh),
    ("normalized normalized normalized", "Gaussian 1", 3, jax.nn.relu),
    ("attention attention", "Gaussian 1", 2, jnp.tanh),
    ("attention attention", "Gaussian 1", 5, jnp.tanh),
    ("conv conv", "Gaussian 1", 10, jnp.tanh),
    ("normalized", "Laplace 0.5", 2, jnp.tanh),
    ("conv conv", "radius 0.3", 1, jax.nn.relu),
    ("max max max", "Gaussian 1", 1, jnp.tanh),
    ("max max max", "Gaussian 1", 3, jnp.tanh),
    ("max max max", "Gaussian 1", 5, jnp.tanh),
    ("max max", "Gaussian 0.1", 2, jax.nn.relu),
    ("max conv", "Gaussian 1", 2, jnp.tanh),
    ("max max", "Cauchy", 2, jnp.tanh),
    ("max max", "Laplace 0.5", 3, jnp.tanh),
    ("max max", "Gaussian 1", 10, jnp.tanh),
]


def random_case(layers, kernel, dim, activation):
    def limit(seed, resolution):
        net = network(layers.split(), (dim, *[3] * len(layers.split())), seed, activation)
        return jg.limit(net, jg.RandomGraphModel(KERNELS[kernel], jg.Uniform(dim)), identity, resolution=resolution)

    def truth(seed, x):
        with jax.enable_x64():
            return np.asarray(limit(seed, 2 if dim == 10 and "max" in layers else 1)(x))

    return f"{layers}{', ReLU' * (activation is not jnp.tanh)} | {kernel} | {dim}", lambda seed: limit(seed, 0), truth


def bump(peak, x):
    return user_kernel(x, peak)[None]


def bump_case(dim):
    """f = exp(-|x - c|²) and ψ(z) = z, whose limit after L layers is exp(-|x - c|² / (L + 1))."""

    def peak(seed):
        return np.random.default_rng(seed).random(dim)

    return (
        f"max max max, a bump | Gaussian 1 | {dim}",
        lambda seed: jg.limit(jg.MPGNN([jg.MaxConv(identity)] * 3), gaussian_model(dim), Partial(bump, peak(seed))),
        lambda seed, x: np.exp(-((x - peak(seed)) ** 2).sum(1, keepdims=True) / 4),
    )


def one(x):
    return jnp.ones(1)


def signed_case(dim):
    """f = 1 and ψ_l(z) = ±z, whose limit is c exp(-Σ q(x_k)), with q = s (t - ½)², or max(t, 1 - t)² if s is None."""

    def signs(seed):
        return [(-1.0, -1.0, 1.0), (1.0, 1.0, -1.0), (-1.0, 1.0, -1.0), (1.0, -1.0, 1.0)][seed % 4]

    def truth(seed, x):
        c, s = 1.0, 0.0
        for sign in signs(seed):
            c *= sign
            if c >= 0:
                c, s = (c * np.exp(-dim / 4), 1.0) if s is None else (c, s / (1 + s))
            else:
                c, s = c * np.exp(-dim * (1 if s is None else s / 4)), None
        return c * np.exp(-(np.maximum(x, 1 - x) ** 2 if s is None else s * (x - 0.5) ** 2).sum(1, keepdims=True))

    def limit(seed):
        return jg.limit(
            jg.MPGNN([jg.MaxConv(Partial(jnp.multiply, jnp.array(sign))) for sign in signs(seed)]),
            gaussian_model(dim),
            one,
        )

    return f"max max max, ψ = ±z | Gaussian 1 | {dim}", limit, truth


def step_graphon(x, y):
    return jnp.where((x[0] < 0.37) == (y[0] < 0.37), 0.9, 0.1)


def step_signal(x):
    return x + (x[0] > 0.4)


def jumps():
    """Print the share of the MAE at n = 4096 that a study leaves to the limit's error, after its refinements."""
    rough = {
        "step graphon": (step_graphon, identity),
        "step signal": (jg.GaussianKernel(), step_signal),
    }
    print("| layers | jump | d = 1 | d = 2 | d = 3 |", "|---" * 5 + "|", sep="\n")
    for layers, name in [("normalized normalized", name) for name in rough]:
        (kernel, signal), shares = rough[name], []
        for dim in 1, 2, 3:
            net = network(layers.split(), (dim, *[3] * len(layers.split())))
            lim = jg.limit(net, jg.RandomGraphModel(kernel, jg.Uniform(dim)), signal)
            study = jg.convergence_study(lim, jax.random.key(0), sizes=[4096], repeats=5)
            shares.append(f"{study.limit_error / study.mae.mean():.1%}")
        print(f"| {layers} | {name} | {' | '.join(shares)} |", flush=True)


def main(draws: int = 2, only: str = ""):
    """Print a table with each row's worst draw, at 64 nodes of a graph of 4096, and one for studies with jumps.

    Args:
        draws: Of the weights, for each row.
        only: Run the rows that hold this text; "jumps" for the second table.
    """
    warnings.simplefilter("ignore", UserWarning)  # One size has no slope.
    cases = [random_case(*row) for row in RANDOM] + [f(dim) for f in (bump_case, signed_case) for dim in (4, 10)]
    print("| layers | kernel | d | true error | ÷ `lim.error` | ÷ the graph's error |", "|---" * 6 + "|", sep="\n")
    for name, limit, truth in (case for case in cases if only in case[0]):
        figures = []
        for seed in range(draws):
            lim, key = limit(seed), jax.random.key(seed)
            graph = lim.model.sample(key, 4096)
            x, outputs = np.asarray(graph.latents[:64]), lim.net(graph, jax.vmap(lim.signal)(graph.latents))
            exact = truth(seed, x.astype(float))
            error = np.abs(np.asarray(lim(x)) - exact).max()
            figures.append((error, error / lim.error(x), error / np.abs(outputs[:64] - exact).max()))
        print("| {} | {:.0e} | {:.2f} | {:.1%} |".format(name, *np.nanmax(figures, 0)), flush=True)
        jax.clear_caches()
    if only in "jumps":
        jumps()


if __name__ == "__main__":
    tyro.cli(main)
