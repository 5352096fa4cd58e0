"""Do networks trained on graphs of 200 nodes still converge to their limits, and do they serve larger graphs?

The first task regresses a wave over the unit square. The second finds the two communities of a stochastic block model
from a feature that alone tells them apart 69% of the time.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from flax import nnx
from matplotlib.figure import Figure
from networks import KINDS, gaussian_model, identity, network
from scipy.special import ndtri

import jgnnlimit as jg

TRAIN_KEY, TEST_KEY = jax.random.split(jax.random.key(0))
SIZES, TEST_GRAPHS = [64, 256, 1024, 4096], {50: 200, 200: 100, 1000: 20, 5000: 4, 20000: 2}


class Task(NamedTuple):
    model: Any
    signal: Callable
    inputs: int
    target: Callable
    size: float  # The target's standard deviation; its mean is 0.
    penalties: tuple[float, ...]

    def loss(self, outputs, x):
        """The squared error as a share of the best constant predictor's."""
        return jnp.mean((outputs[:, 0] - self.target(x)) ** 2) / self.size**2

    def on_graph(self, net, graph):
        return self.loss(net(graph, jax.vmap(self.signal)(graph.latents)), graph.latents)


def wave():
    size = (0.5 - 2 / np.pi**2) ** 0.5
    return Task(gaussian_model(2, 0.3), identity, 2, lambda x: jnp.cos(jnp.pi * x.mean(1)), size, (0.3, 1.0))


def communities():
    atoms = [(side, side / 2 + ndtri((k + 0.5) / 32)) for side in (-1, 1) for k in range(32)]
    model = jg.RandomGraphModel(
        lambda x, y: jnp.where(x[0] == y[0], 0.5, 0.1), jg.Discrete(atoms), edges=jg.Bernoulli()
    )
    return Task(model, lambda x: x[1:], 1, lambda x: 0.5 * x[:, 0], 0.5, ())


def train(task, net, penalty, steps):
    def loss(net, key):
        graph = task.model.sample(key, 200)
        if not penalty:
            return task.on_graph(net, graph)
        return (
            task.on_graph(net, graph)
            + penalty * jg.mae(jg.limit(net, task.model, task.signal, resolution=-4), graph) / task.size
        )

    return jg.train(net, loss, optax.adam(optax.cosine_decay_schedule(0.02, steps)), TRAIN_KEY, steps=steps).net


def examine(task, kind, steps, axes):
    @jax.jit(static_argnums=(1, 2))
    def held_out(net, n, graphs):
        return jax.lax.map(
            lambda key: task.on_graph(net, task.model.sample(key, n)), jax.random.split(TEST_KEY, graphs)
        ).mean()

    def study(net, sizes=SIZES):
        return jg.convergence_study(jg.limit(net, task.model, task.signal), TEST_KEY, sizes=sizes, repeats=40)

    first, second = network([kind] * 2, (task.inputs, 8, 8)).layers
    start = jg.MPGNN([first, jg.Update(second, activation=jg.MLP((8, 1), activation=jnp.positive, rngs=nnx.Rngs(1)))])
    nets = {penalty: train(task, start, penalty, steps) for penalty in (0, *task.penalties)}
    before, after = study(start), study(nets[0])
    before.plot(axes[0], label="random")
    after.plot(axes[0], label="trained").set_title(kind)
    losses = {n: held_out(nets[0], n, graphs) for n, graphs in TEST_GRAPHS.items()}
    x = task.model.distribution.sample(TEST_KEY, 1 << 16)
    asymptote = task.loss(jg.limit(nets[0], task.model, task.signal)(x), x)
    axes[1].loglog(list(losses), list(losses.values()), "o-", label="graphs")
    axes[1].axhline(asymptote, color="0.4", linestyle="--", label="limit")
    axes[1].set(xlabel="test size $n$", ylabel="loss ÷ best constant's")
    axes[1].legend(frameon=False)
    row = f"| {kind} | {losses[200]:.2g} | {losses[20000]:.2g} | {asymptote:.2g} | "
    row += f"{before.slope:.2f} | {after.slope:.2f} | "
    row += f"{before.mae[2].mean():.1e} | {after.mae[2].mean():.1e} | {after.limit_error:.0e} |"
    if task.penalties:
        errors, costs = (
            [study(net, [200]).mae.mean() for net in nets.values()],
            [held_out(net, 200, 100) for net in nets.values()],
        )
        axes[2].plot(errors, costs, "o-")
        for penalty, error, cost in zip(nets, errors, costs, strict=True):
            axes[2].annotate(f"λ = {penalty:g}", (error, cost), xytext=(5, 5), textcoords="offset points")
        axes[2].set(xlabel="MAE at n = 200", ylabel="loss ÷ best constant's, n = 200")
        axes[2].margins(0.25)
        axes[2].locator_params(axis="x", nbins=4)
        row += f" MAE × {errors[-1] / errors[0]:.2f}, loss × {costs[-1] / costs[0]:.2f} |"
    print(row, flush=True)


def main(out: Path = Path("out"), steps: int = 3000):
    """Write learned_wave.png and learned_communities.png, and print a table for each."""
    out.mkdir(parents=True, exist_ok=True)
    for name, task in {"wave": wave(), "communities": communities()}.items():
        rows = 3 if task.penalties else 2
        figure = Figure(figsize=(14, 3.2 * rows), layout="constrained")
        header = "| layers | loss, n = 200 | n = 20,000 | limit | slope before | after | "
        header += "MAE before, n = 1024 | after | limit's error |"
        print(name, header + " with λ = 1 |" * bool(task.penalties), sep="\n")
        for kind, axes in zip(KINDS, figure.subplots(rows, 4).T, strict=True):
            examine(task, kind, steps, axes)
        figure.savefig(out / f"learned_{name}.png", dpi=100)


if __name__ == "__main__":
    tyro.cli(main)
