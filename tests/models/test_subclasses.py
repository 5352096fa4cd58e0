"""A subclass with another formula keeps no shortcut of its parent."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import FLAT, coarse, identity

import jgnnlimit as jg

KEY = jax.random.key(0)
X = np.array([[0.3], [0.9]])
pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.slow
def test_a_subclass_with_another_formula_loses_its_parents_shortcuts():
    class Squared(jg.GaussianKernel):
        def __call__(self, x, y):
            return super().__call__(x, y) ** 2

    class Renamed(jg.GaussianKernel):
        pass

    model = jg.RandomGraphModel(Squared(), jg.Uniform(1), self_loops=True)
    graph = model.sample(KEY, 4200)
    x = np.asarray(graph.latents)
    np.testing.assert_allclose(jg.Conv(identity)(graph, x)[:9], np.exp(-2 * (x[:9] - x.T) ** 2) @ x / 4200)
    np.testing.assert_allclose(
        coarse(jg.MaxConv(jnp.negative), model, jnp.ones_like)(X), -np.exp(-2 * np.array([[0.49], [0.81]]))
    )
    assert (
        coarse(jg.Conv(identity), model.replace(kernel=Renamed())).solver.methods.mean.rule.order == 8
    )  # That of the Gaussian.


def test_a_distribution_or_a_score_with_another_formula_is_taken_at_its_word():
    class Squares(jg.Uniform):
        def sample(self, key, n):
            return super().sample(key, n) ** 2

    class Flat(jg.GATScore):
        def __call__(self, own, other, weight):
            return jnp.zeros(1)

    class FlatScore(jg.GATv2Score):
        def score(self, own, other):
            return jnp.zeros(1)

    lim = jg.limit(jg.Conv(identity), FLAT.replace(distribution=Squares(1)), identity)
    assert np.abs(lim(X) - 1 / 3).max() <= 3 * lim.error(X) < 0.05
    with pytest.raises(ValueError, match="not known"):
        jg.theory.volume_retention(Squares(1))
    for score in Flat, FlatScore:
        layer = jg.Attention(identity, logits=score(1, rngs=nnx.Rngs(0)))
        np.testing.assert_allclose(layer(jg.DenseGraph(np.ones((3, 3))), [[0.0], [2.0], [4.0]]), [[3], [2], [1]])
