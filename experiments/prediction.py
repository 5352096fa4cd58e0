"""Measured ÷ predicted error on weighted and on Bernoulli graphs, for each kind of layer."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from flax import nnx
from networks import gaussian_model, identity, network

import jgnnlimit as jg
from jgnnlimit import theory

KEY = jax.random.key(0)


def cases(sparsity):
    """Two layers of width 4. Each Bernoulli model's mean degree is about 0.75 · sparsity · n."""
    rngs, edges = nnx.Rngs(0), jg.Bernoulli(sparsity)

    def mlp(fan_in, activation=jnp.tanh):
        return jg.MLP((fan_in, 4), activation=activation, rngs=rngs)

    def gcn(dim):
        layers = (jg.View(jg.SymmetricConv(mlp(k, identity)), "loops") for k in (dim, 4))
        return [jg.Update(layer, activation=jax.nn.relu) for layer in layers]

    def sage(dim):
        return [jg.Update(jg.Conv(mlp(k)), own=mlp(k), activation=jax.nn.relu) for k in (dim, 4)]

    def noisy(x, noise):
        return noise + (2 * x - 1)

    square, pool = gaussian_model(2, edges=edges), jg.Update(jg.View(jg.Conv(identity), "everyone"), activation=mlp(4))
    blocks = jg.block_model([[1.0, 0.4], [0.4, 0.9]], [0.7, 0.3], edges=edges, noise=jg.Normal(16))
    return {
        "weighted conv": (network(["conv"] * 2, (2, 4, 4)).layers, gaussian_model(2), identity, None),
        "weighted attention": (network(["attention"] * 2, (3, 4, 4)).layers, gaussian_model(3), identity, None),
        "GCN": (gcn(2), square, identity, None),
        "attention": (network(["attention"] * 2, (2, 4, 4)).layers, square, identity, None),
        "self terms, noisy blocks": (sage(16), blocks, noisy, None),
        "attention, noisy blocks": (network(["attention"] * 2, (16, 4, 4)).layers, blocks, noisy, None),
        "self terms, noisy blocks, pooling and a head": ([*sage(16), pool], blocks, noisy, None),
    }


def measured(lim, n, graphs, readout):
    def error(key):
        graph = lim.model.sample(key, n)
        return jg.mae(lim, graph) if readout is None else jg.pooled_error(lim, graph, readout=readout)

    return np.asarray(jax.lax.map(error, jax.random.split(KEY, graphs)))


def main(n: int = 1000, sparsity: float = 0.15, graphs: int = 200, only: str = ""):
    """Print the ratio of the means with its standard error, and that of the 95% quantiles.

    Args:
        only: Run the cases whose name holds this text.
    """
    print("| network | ratio of means | ratio of 95% quantiles | CPU seconds to predict |", "|---" * 4 + "|", sep="\n")
    for name, (layers, model, signal, readout) in cases(sparsity).items():
        if only not in name:
            continue
        lim, start = jg.limit(jg.MPGNN(layers), model, signal, resolution=-1), time.process_time()
        predicted = np.asarray(theory.predict_mae(lim, KEY, n, readout=readout))
        seconds, errors = time.process_time() - start, measured(lim, n, graphs, readout)
        ratio, tail = errors.mean() / predicted.mean(), np.quantile(errors, 0.95) / np.quantile(predicted, 0.95)
        relative = np.hypot(*(values.std() / values.mean() / len(values) ** 0.5 for values in (errors, predicted)))
        print(f"| {name} | {ratio:.2f} ± {ratio * relative:.2f} | {tail:.2f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
