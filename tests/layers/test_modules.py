"""Modules and other callables as the functions of a layer."""

import dataclasses

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import FLAT, coarse, column, identity

import jgnnlimit as jg
from jgnnlimit._layers.functions import hides_weights

KEY = jax.random.key(0)
X = np.array([[0.3], [0.9]])
PAIR = jg.DenseGraph(np.ones((2, 2)))
ONES = np.ones((2, 1))
pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.filterwarnings("error::UserWarning")
def test_hidden_weights_run_and_are_found_however_they_are_reached():
    for reach in lambda box: box["modules"][0], lambda box: jax.jit(lambda z: box["modules"][0](z)):
        box = {"modules": [nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))]}
        layer = jg.Conv(lambda z, reach=reach, box=box: reach(box)(z))
        np.testing.assert_allclose(layer(PAIR, X), X[::-1] * box["modules"][0].kernel[...])
        assert hides_weights(layer.psi)


def test_an_overridden_call_is_refused_where_it_would_be_skipped():
    def doubled(base):
        return type("Doubled", (base,), {"__call__": lambda self, graph, z: 2 * base.__call__(self, graph, z)})

    net, layer = doubled(jg.MPGNN)([jg.Conv(identity)]), doubled(jg.Conv)(identity)
    np.testing.assert_allclose(net(PAIR, X), 2 * X[::-1])
    for skips_it in lambda: coarse(net), lambda: coarse(layer), lambda: jg.MPGNN([layer]), lambda: jg.Update(layer):
        with pytest.raises(TypeError, match="Doubled overrides __call__"):
            skips_it()


def test_an_equinox_module_is_a_trainable_psi():
    mlp = equinox.nn.MLP(1, 1, 3, 1, activation=jnp.tanh, key=KEY)
    net = jg.Conv(mlp)
    np.testing.assert_allclose(net(PAIR, X), jax.vmap(mlp)(X)[::-1])
    assert all(leaf.any() for leaf in jax.tree.leaves(jax.grad(lambda net: net(PAIR, X).sum())(net)))


def test_a_callable_that_cannot_be_hashed_is_a_psi():
    @dataclasses.dataclass
    class Scale:
        factor: np.ndarray

        def __call__(self, z):
            return self.factor * z

    assert (jg.Conv(Scale(np.full(1, 3.0)))(PAIR, ONES) == 3).all()


def test_a_signal_in_training_mode_is_named():
    signal = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="dropout makes the signal random"):
        coarse(jg.Conv(identity), FLAT, signal)
    signal.eval()
    np.testing.assert_allclose(coarse(jg.Conv(identity), FLAT, signal)(X), 0.5)


@pytest.mark.usefixtures("float32")
def test_hidden_shared_and_random_modules():
    graph, linear = jg.DenseGraph(np.ones((2, 2))), nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
    hidden = jg.MPGNN([jg.Conv(lambda z: linear(z))])
    with pytest.raises(ValueError, match="hidden from training"):
        jg.train(hidden, lambda net, key: 0.0, None, jax.random.key(0), steps=1)
    (tied,) = jax.tree.leaves(jax.grad(lambda net: net(graph, column(1, 1))[0, 0])(jg.MPGNN([jg.Conv(linear)] * 2)))
    np.testing.assert_allclose(tied, 2 * linear.kernel[...], rtol=1e-6)
    with pytest.raises(ValueError, match="two places"):
        jg.MPGNN([jg.Conv(linear), jg.MaxConv(linear)])
    dropped = jg.MPGNN([jg.Conv(nnx.Sequential(linear, nnx.Dropout(0.5, rngs=nnx.Rngs(0))))])
    with pytest.raises(ValueError, match="dropout"):
        dropped(graph, column(1, 1))
    dropped.eval()
    np.testing.assert_allclose(dropped(graph, column(1, 1))[0], linear.kernel[0], rtol=1e-6)
