"""The two jobs that use a limit as a tool.

"training" trains two attention layers on their limit, on graphs of fixed sizes and on growing graphs.
"positions" tells two communities of equal degree apart by eigenvectors, and follows those by attention over all nodes.
"""

import functools
import time
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from flax import nnx
from matplotlib.figure import Figure

import jgnnlimit as jg

MODEL = jg.RandomGraphModel(jg.GaussianKernel(0.3), jg.Uniform(2))


def signal(x):
    return x


def network(seed):
    rngs = nnx.Rngs(seed)
    widths = (2, 8), (8, 8, 1)
    return jg.MPGNN([jg.Attention(jg.MLP(each, rngs=rngs), logits=jg.GATScore(each[0], rngs=rngs)) for each in widths])


def at_node(x, z):
    return (z[0] - 0.3 * jnp.cos(jnp.pi * x[0]) * jnp.cos(jnp.pi * x[1])) ** 2


def risk(net, resolution=-2):
    return jg.limit(net, MODEL, signal, resolution=resolution).expect(at_node)


def on_graph(net, key, n, pad_to=None):
    graph = MODEL.sample(key, n, pad_to=pad_to)
    return jax.vmap(at_node)(graph.latents, net(graph, graph.latents)).mean(where=graph.node_mask)


def optimizer_for(steps):
    return optax.adam(optax.cosine_decay_schedule(0.05, steps))


def timed_training(loss, net, steps):
    """The trained network, and the processor seconds of compiling and of the steps. `loss` takes the step's number."""
    optimizer = optimizer_for(steps)

    def step(net, state, number):
        updates, state = optimizer.update(jax.grad(loss)(net, number), state)
        return optax.apply_updates(net, updates), state

    state, start = optimizer.init(net), time.process_time()
    compiled = jax.jit(step).lower(net, state, 0).compile()
    ready = time.process_time()
    for number in range(steps):
        net, state = jax.block_until_ready(compiled(net, state, number))
    return net, ready - start, time.process_time() - ready


def training(figure, seed):
    steps, largest, seeds = 300, 4096, 16
    repeats = {100: 200, 1000: 20, 10_000: 3, 100_000: 1}
    train_key, test_key = jax.random.split(jax.random.key(seed))
    key_at, growing = functools.partial(jax.random.fold_in, train_key), jnp.geomspace(100, largest, steps).round()
    losses = {
        "the limit": lambda net, t: risk(net).value,
        "100 nodes": lambda net, t: on_graph(net, key_at(t), 100),
        f"100 to {largest} nodes": lambda net, t: on_graph(net, key_at(t), growing[t].astype(int), largest),
        f"{largest} nodes": lambda net, t: on_graph(net, key_at(t), largest),
    }
    left, right = figure.subplots(1, 2)
    evaluate = jax.jit(on_graph, static_argnames="n")
    for name, loss in losses.items():
        net, compiling, seconds = timed_training(loss, network(seed), steps)
        coarse, fine = risk(net), risk(net, resolution=0)
        means = [np.mean([evaluate(net, k, n) for k in jax.random.split(test_key, r)]) for n, r in repeats.items()]
        print(f"{name}: {compiling:.1f} s to compile, {1000 * seconds / steps:.1f} ms a step")
        print(f"  limit {fine.value:.3e} ± {fine.error:.1e}, as trained {coarse.value:.3e} ± {coarse.error:.1e}")
        print("  graphs", *(f"{n}: {mean:.3e}" for n, mean in zip(repeats, means, strict=True)), flush=True)
        (line,) = left.loglog(list(repeats), means, "o-", markersize=4, label=f"trained on {name}")
        left.axhline(fine.value, color=line.get_color(), linestyle=":", linewidth=1)
    left.set(xlabel="number of nodes $n$", ylabel="loss", title="fresh graphs, and the limit (dotted)")
    left.legend(fontsize="small", frameon=False)

    def train(net):
        return jg.train(net, losses["the limit"], optimizer_for(steps), train_key, steps=steps).net

    initial = jax.tree.map(lambda *weights: jnp.stack(weights), *(network(seed + k) for k in range(seeds)))
    sizes, studies = [64, 256, 1024], {}
    for name, stack in {"initial": initial, "trained": jax.vmap(train)(initial)}.items():
        nets = (jax.tree.map(lambda weights, k=k: weights[k], stack) for k in range(seeds))
        limits = (jg.limit(net, MODEL, signal, resolution=-1) for net in nets)
        studies[name] = [jg.convergence_study(lim, test_key, sizes=sizes, repeats=20, progress=False) for lim in limits]
        print(f"{name}: slopes {np.sort([study.slope for study in studies[name]]).round(2)}")
    jg.plot_studies(studies, right).set_title(f"{seeds} seeds, trained on the limit")


def positions(figure, seed):
    model = jg.block_model([[0.6, 0.3], [0.3, 1.0]], [0.7, 0.3], edges=jg.Bernoulli())
    passing = jg.MPGNN([jg.GraphFilter(jnp.ones((3, 1, 1))), jg.Conv(jg.MLP((1, 1), rngs=nnx.Rngs(0)))])
    encoding = jg.Update(jg.Eigenvectors(2), activation=lambda u: jnp.abs(u[1:]))
    attention = jg.Attention(lambda u: u, logits=lambda own, other, w: -4 * (own - other) ** 2)
    transformer, key = jg.MPGNN([encoding, jg.View(attention, "everyone")]), jax.random.key(seed)
    graph, (left, right) = model.sample(key, 400), figure.subplots(1, 2)
    for name, net in {"message passing": passing, "encoding": encoding, "with attention": transformer}.items():
        left.plot(net(graph, jnp.ones((400, 1)))[graph.latents[:, 0].argsort()], ".", markersize=3, label=name)
    left.set(xlabel="nodes, by community", ylabel="output")
    left.legend(markerscale=3, fontsize="small", frameon=False)
    lim = jg.limit(transformer, model, jnp.ones_like)
    print(study := jg.convergence_study(lim, key, sizes=[128, 512, 2048, 8192], repeats=20))
    jg.plot_studies({"with attention": study}, right)


def main(job: Literal["training", "positions"] = "training", out: Path = Path("out"), seed: int = 1):
    """Write infinite_size.png or positional_encodings.png."""
    run, name = (training, "infinite_size") if job == "training" else (positions, "positional_encodings")
    run(figure := Figure(figsize=(9, 3.8), layout="constrained"), seed)
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / f"{name}.png", dpi=130)


if __name__ == "__main__":
    tyro.cli(main)
