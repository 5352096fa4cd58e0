"""`jgnnlimit train`."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jgnnlimit as jg
from jgnnlimit import _checks
from jgnnlimit._cli import presets
from jgnnlimit._cli.presets import AggregationName
from jgnnlimit._files import write_atomically
from jgnnlimit._study import store
from jgnnlimit._training import weights

_GRAPHS_A_STEP = 4


def train(
    *,
    out: Path,
    aggregation: AggregationName = "conv",
    dim: int = 2,
    size: int = 200,
    steps: int = 3000,
    depth: int = 2,
    width: int = 8,
    scale: float = 0.3,
    learning_rate: float = 0.01,
    penalty: float = 0.0,
    seed: int = 0,
    float64: bool = False,
) -> None:
    """Train a network to regress a wave over the latent cube, for `jgnnlimit study --weights`.

    Args:
        out: The folder for weights.msgpack and history.csv. The same command resumes there; more steps extend it.
        aggregation: The kind of layer.
        dim: Dimension of the latent cube.
        size: Nodes in a training graph, up to 2^20. Each step draws four new graphs.
        steps: Steps of Adam, up to 10^7.
        depth: Layers in the network.
        width: Channels in a layer.
        scale: The kernel is exp(-|x - y|² / scale²).
        learning_rate: Adam's first step size, which decays with the step.
        penalty: Weight of the MAE in the loss. Both terms are relative to the target's spread.
        seed: Decides the initial weights and the graphs.
        float64: Compute in double precision.
    """
    import optax

    float64 = presets.set_precision(float64)
    setup: dict[str, Any] = {"command": "train", "aggregation": aggregation, "dim": dim, "size": size, "depth": depth}
    setup |= {"width": width, "scale": scale, "learning_rate": learning_rate, "penalty": penalty, "seed": seed}
    presets.check(dim=dim, size=size, steps=steps, depth=depth, width=width, scale=scale, seed=seed)
    _checks.positive(learning_rate, "--learning-rate")
    if not 0 <= penalty < float("inf"):
        raise ValueError(f"--penalty must be zero or positive, got {penalty}")
    manifest = {"setup": setup | {"float64": float64}, "fingerprints": {}}
    model, (train_key, test_key) = presets.model(dim, scale), jax.random.split(jax.random.key(seed))
    # The target's variance is the squared error of the best constant, and so the unit of the loss.
    variance = presets.target(model.distribution.sample(test_key, 1 << 16)).var()

    def loss(net: jg.MPGNN, key: Array, graphs: int = _GRAPHS_A_STEP, penalty: float = penalty) -> Array:
        lim = jg.limit(net, model, presets.signal, resolution=-3) if penalty else None

        def on_graph(key: Array) -> Array:
            graph = model.sample(key, size)
            outputs = net(graph, jax.vmap(presets.signal)(graph.latents))
            task = jnp.mean((outputs - presets.target(graph.latents)) ** 2) / variance
            return task if lim is None else task + penalty * jg.mae(lim, graph) / jnp.sqrt(variance)

        return jax.lax.map(on_graph, jax.random.split(key, graphs), batch_size=_GRAPHS_A_STEP).mean()

    # The schedule does not depend on `steps`, so a run can be extended.
    optimizer = optax.adam(lambda step: learning_rate / (1 + step / 300))
    net = presets.network(aggregation, depth, width, seed, readout=True)
    with store.claim(out, manifest):
        try:
            result = jg.train(net, loss, optimizer, train_key, steps=steps, path=out / "weights.msgpack")
        except jg.NonFiniteLoss as error:
            saved = f"; the earlier steps stay in {out}, so choose another --out" * (out / "weights.msgpack").exists()
            raise FloatingPointError(
                f"the loss is not finite at step {error.step}; lower --learning-rate or --penalty{saved}"
            ) from error
        history = "".join(f"{step},{value}\n" for step, value in enumerate(result.history))
        write_atomically(out / "history.csv", f"step,loss\n{history}".encode())
    held_out = jax.jit(lambda net: loss(net, test_key, graphs=100, penalty=0.0))
    print(f"Held-out loss over the best constant's: {held_out(net):.3g} before, {held_out(result.net):.3g} after")
    print(f"Wrote {out / 'weights.msgpack'}. To study it: jgnnlimit study --weights {out} --out DIR")


def trained_network(folder: Path) -> tuple[jg.MPGNN, dict[str, Any]]:
    """The network in a folder that `train` wrote, and the settings with which it was trained."""
    folder = folder.parent if folder.is_file() and folder.name == "weights.msgpack" else folder
    setup = store.read_manifest(folder)["setup"] if (folder / "manifest.json").is_file() else {}
    if setup.get("command") != "train":
        raise ValueError(f"--weights must be a folder that `jgnnlimit train` wrote, and {folder} is not")
    net = presets.network(*(setup[name] for name in ("aggregation", "depth", "width", "seed")), readout=True)
    steps = len(weights.read(folder / "weights.msgpack").get("training", {}).get("history", ()))
    return jg.load_weights(net, folder / "weights.msgpack"), setup | {"steps": steps}
