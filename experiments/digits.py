"""Train on small random graphs of handwritten digits, and test on the graph of all 1,797.

The data is scikit-learn's copy of the UCI optical digits, by E. Alpaydin and C. Kaynak. Images are the latent points,
with a Gaussian kernel between them. Training sees the labels of the even-numbered images; accuracy is on the others.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from flax import nnx
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import jgnnlimit as jg


def main(out: Path = Path("out"), size: int = 100, quick: bool = False):
    """Write digits.png.

    Args:
        size: Nodes in a training graph.
    """
    data, rngs, key = load_digits(), nnx.Rngs(0), jax.random.key(0)
    images, labels = jnp.asarray(data.data / 16), jnp.asarray(data.target)
    model = jg.RandomGraphModel(jg.GaussianKernel(0.8), jg.Discrete(images))
    # No layer has a self term, so a node is classified from its neighbours alone.
    hidden = [] if quick else [jg.NormalizedConv(jg.MLP((64, 32), rngs=rngs))]
    net = jg.MPGNN([*hidden, jg.NormalizedConv(nnx.Linear(64 if quick else 32, 10, rngs=rngs))])

    def on_subgraph(net, nodes):
        return net(jg.LatentGraph(model.kernel, images[nodes]), images[nodes])

    def loss(net, key):
        nodes = jax.random.choice(key, len(images), (size,), replace=False)
        losses = optax.softmax_cross_entropy_with_integer_labels(on_subgraph(net, nodes), labels[nodes])
        return losses.mean(where=nodes % 2 == 0)

    @jax.jit
    def accuracy(net, nodes):
        return (on_subgraph(net, nodes).argmax(1) == labels[nodes]).mean(where=nodes % 2 == 1)

    trained = jg.train(net, loss, optax.adam(0.01), key, steps=200 if quick else 2000).net
    sizes, repeats, rng = (
        [size, len(images)] if quick else [25, 50, 100, 200, 400, 800, len(images)],
        20,
        np.random.default_rng(0),
    )
    scores = {
        n: np.mean(
            [accuracy(trained, rng.permutation(len(images))[:n]) for _ in range(repeats if n < len(images) else 1)]
        )
        for n in sizes
    }
    study = jg.convergence_study(
        jg.limit(trained, model, lambda x: x),
        key,
        sizes=[100, 400] if quick else [100, 400, 1600, 6400],
        repeats=5 if quick else 10,
    )
    print(*(f"accuracy at n = {n}: {score:.3f}" for n, score in scores.items()), study, sep="\n")
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.semilogx(sizes, list(scores.values()), "o-")
    left.set(xlabel="number of nodes $n$", ylabel="held-out accuracy", title=f"trained at n = {size}")
    study.plot(right).set_title("logits, on nodes drawn with replacement")
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "digits.png", dpi=130)
    return scores


if __name__ == "__main__":
    tyro.cli(main)
