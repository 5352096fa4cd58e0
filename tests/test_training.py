"""Training, and weights on disk."""

from pathlib import Path

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from support import gaussian_model, identity, make_net

import jgnnlimit as jg

KEY, MODEL = jax.random.key(0), gaussian_model(1, 0.3)
DATA = Path(__file__).parent / "data"


def flat(net):
    return np.asarray(ravel_pytree(net)[0])


def task(net, key):
    """The squared error as a share of the best constant's."""
    graph = MODEL.sample(key, 50)
    return jnp.mean((net(graph, graph.latents) - 0.1 * jnp.cos(jnp.pi * graph.latents)) ** 2) / 0.005


def test_it_equals_a_plain_loop():
    net, optimizer = make_net(["gat"], 1), optax.adam(0.01)
    result, state, losses = jg.train(net, task, optimizer, KEY, steps=55), optimizer.init(net), []

    @jax.jit
    def step(net, state, t):
        loss, gradient = jax.value_and_grad(task)(net, jax.random.fold_in(KEY, t))
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(net, updates), state, loss

    for t in range(55):
        net, state, loss = step(net, state, t)
        losses.append(loss)
    np.testing.assert_allclose(result.history, losses, rtol=1e-8)
    np.testing.assert_allclose(flat(result.net), flat(net), rtol=1e-8)


def test_a_linen_module_trained_on_the_limit_serves_graphs():
    module, x = flax.linen.Dense(1), jnp.linspace(0, 1, 16)[:, None]
    net = jg.MPGNN([jg.NormalizedConv(Partial(module.apply, module.init(KEY, x[0])))])

    def loss(net, key):
        return jnp.mean((jg.limit(net, MODEL, identity, resolution=-2)(x) - 0.1 * jnp.cos(jnp.pi * x)) ** 2)

    trained = jg.train(net, loss, optax.adam(0.05), KEY, steps=300).net
    assert np.mean([task(trained, key) for key in jax.random.split(KEY, 10)]) < 0.2 < task(net, KEY)


def test_resuming_equals_an_unbroken_run(tmp_path):
    net, optimizer, path = make_net(["conv"], 1), optax.adam(0.01), tmp_path / "run.msgpack"
    whole = jg.train(net, task, optimizer, KEY, steps=90)
    jg.train(net, task, optimizer, KEY, steps=60, path=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="other initial weights, loss, optimiser or key"):
        jg.train(net, task, optax.adam(0.02), KEY, steps=90, path=path)
    assert path.read_bytes() == before
    resumed = jg.train(net, task, optimizer, KEY, steps=90, path=path)
    np.testing.assert_array_equal(resumed.history, whole.history)
    np.testing.assert_array_equal(flat(resumed.net), flat(whole.net))
    np.testing.assert_array_equal(flat(jg.load_weights(net, path)), flat(whole.net))


def test_a_non_finite_loss_names_the_step_and_keeps_good_weights():
    def loss(x, key):  # Each step subtracts 1.
        return x + 0 * jnp.sqrt(x)

    with pytest.raises(jg.NonFiniteLoss, match="at step 4") as caught:
        jg.train(jnp.array(3.5), loss, optax.sgd(1.0), KEY, steps=100)
    assert caught.value.net == 0.5 and caught.value.history.tolist() == [3.5, 2.5, 1.5, 0.5]


def test_loading_says_what_differs(tmp_path):
    path = tmp_path / "weights"
    jg.save_weights(make_net(["conv", "gat"], 1), path)
    for other, cause in [
        (make_net(["conv", "gat"], 3), r"weights.0 has shape \(1, 2\) in the file and \(3, 2\) here"),
        (make_net(["max", "gat"], 1), r"\(Conv, Attention\), and the network has \(MaxConv, Attention\)"),
        (make_net(["conv", "gatv2"], 1), "logits.bias is not in the file"),
    ]:
        with pytest.raises(ValueError, match=cause):
            jg.load_weights(other, path)
    for content, cause in [
        (path.read_bytes()[:100], "cut short"),
        (b"step,loss\n", "not a file of weights"),
        (serialization.msgpack_serialize({"format": 2}), "format 2.*upgrade"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            jg.load_weights(make_net(["conv", "gat"], 1), path)


def test_format_1_opens_and_resumes(tmp_path):
    kinds = ["sage", "gat", "gatv2", "max"]
    loaded = jg.load_weights(make_net(kinds, 2, seed=1), DATA / "weights-1.msgpack")
    np.testing.assert_allclose(flat(loaded), flat(make_net(kinds, 2)), rtol=1e-5)
    path, run = tmp_path / "run", (make_net(["conv"], 1), task, optax.adam(0.01), KEY)
    path.write_bytes((DATA / "checkpoint-1.msgpack").read_bytes())
    resumed, whole = jg.train(*run, steps=9, path=path), jg.train(*run, steps=9)
    np.testing.assert_allclose(resumed.history, whole.history, rtol=1e-5)


def test_only_parameters_move_and_a_loss_that_ignores_them_is_reported(tmp_path):
    rngs = nnx.Rngs(0)
    net = jg.Conv(nnx.Sequential(nnx.Linear(1, 1, rngs=rngs), nnx.BatchNorm(1, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)))
    net.eval()
    norm = jg.train(net, task, optax.adam(0.1), KEY, steps=3, path=tmp_path / "run").net.psi.layers[1]
    assert norm.mean[...] == 0 and norm.var[...] == 1 and norm.bias[...] != 0
    with pytest.warns(UserWarning, match="no weight has moved"):
        jg.train(net, lambda _, key: task(net, key), optax.adam(0.1), KEY, steps=3)
