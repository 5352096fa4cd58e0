"""Training, and weights on disk."""

import errno
import fcntl
import subprocess
import sys
import types

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from support import DATA, gaussian_model, identity, make_net

import jgnnlimit as jg
from jgnnlimit import _files
from jgnnlimit._files import sole_writer

KEY, MODEL = jax.random.key(0), gaussian_model(1, 0.3)
pytestmark = pytest.mark.usefixtures("quick_compilation")


def flat(net):
    return np.asarray(ravel_pytree(net)[0])


def task(net, key):
    """The squared error as a share of the best constant's."""
    graph = MODEL.sample(key, 50)
    return jnp.mean((net(graph, graph.latents) - 0.1 * jnp.cos(jnp.pi * graph.latents)) ** 2) / 0.005


@pytest.mark.slow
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


@pytest.mark.slow
def test_under_vmap_each_run_is_as_if_alone_and_a_failure_stops_only_its_own():
    def run(start, broken):
        def loss(x, key):
            return (x - 3) ** 2 + 0.1 * x * jax.random.normal(key) + jnp.where(broken & (x > 2), jnp.nan, 0)

        return jg.train(start, loss, optax.sgd(0.02), KEY, steps=60)

    both, alone = jax.vmap(run)(jnp.array([1.0, 0.0]), jnp.array([False, True])), run(jnp.array(1.0), False)
    np.testing.assert_allclose(np.append(both.history[0], both.net[0]), np.append(alone.history, alone.net))
    with pytest.raises(jg.NonFiniteLoss) as failure:
        run(jnp.array(0.0), True)
    step = failure.value.step
    assert np.isnan(both.history[1]).tolist() == [False] * step + [True] * (60 - step)
    np.testing.assert_allclose(both.net[1], failure.value.net)


@pytest.mark.slow
def test_a_linen_module_trained_on_the_limit_serves_graphs():
    module, x = flax.linen.Dense(1), jnp.linspace(0, 1, 16)[:, None]
    net = jg.MPGNN([jg.NormalizedConv(Partial(module.apply, module.init(KEY, x[0])))])

    def loss(net, key):
        return jnp.mean((jg.limit(net, MODEL, identity, resolution=-2)(x) - 0.1 * jnp.cos(jnp.pi * x)) ** 2)

    trained = jg.train(net, loss, optax.adam(0.05), KEY, steps=300).net
    assert np.mean([task(trained, key) for key in jax.random.split(KEY, 10)]) < 0.2 < task(net, KEY)


@pytest.mark.slow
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
        (serialization.msgpack_serialize({"format": 4}), "format 4.*upgrade"),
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


@pytest.mark.slow
def test_only_parameters_move_and_a_loss_that_ignores_them_is_reported(tmp_path):
    rngs = nnx.Rngs(0)
    net = jg.Conv(nnx.Sequential(nnx.Linear(1, 1, rngs=rngs), nnx.BatchNorm(1, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)))
    net.eval()
    norm = jg.train(net, task, optax.adam(0.1), KEY, steps=3, path=tmp_path / "run").net.psi.layers[1]
    assert norm.mean[...] == 0 and norm.var[...] == 1 and norm.bias[...] != 0
    with pytest.warns(UserWarning, match="no weight has moved"):
        jg.train(net, lambda _, key: task(net, key), optax.adam(0.1), KEY, steps=3)


def bowl(params, key):
    return sum(jnp.sum((leaf - jax.random.normal(key, leaf.shape) - 1) ** 2) for leaf in jax.tree.leaves(params))


def on_plateau():
    return optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau(factor=0.5, patience=2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sm3(0.1),
        optax.MultiSteps(on_plateau(), 2),
        optax.MultiSteps(on_plateau(), 2).gradient_transformation(),
    ],
    ids=["sm3", "MultiSteps", "its transformation"],
)
def test_optimisers_resume_and_equal_a_plain_loop(optimizer, tmp_path):
    net = nnx.Linear(2, 3, param_dtype=float, rngs=nnx.Rngs(0))
    for steps in 7, 20:
        result = jg.train(net, bowl, optimizer, KEY, steps=steps, path=tmp_path / "run")

    @jax.jit
    def step(net, state, key):
        value, grad = jax.value_and_grad(bowl)(net, key)
        extras = {"value": value, "grad": grad, "value_fn": lambda net: bowl(net, key)}
        updates, state = optimizer.update(grad, state, net, **extras)
        return optax.apply_updates(net, updates), state

    state = optimizer.init(net)
    for t in range(20):
        net, state = step(net, state, jax.random.fold_in(KEY, t))
    np.testing.assert_allclose(flat(result.net), flat(net), rtol=1e-6)


def drop_at(step):
    return optax.adam(optax.piecewise_constant_schedule(0.01, {step: 0.1}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "step"),
    [
        (drop_at(20), drop_at(1000), 20),
        (drop_at(59), drop_at(1000), 59),
        (optax.MultiSteps(optax.sgd(0.1), 5), optax.MultiSteps(optax.sgd(0.2), 5), 4),
    ],
)
def test_an_optimiser_that_differed_at_any_saved_step_is_refused(first, second, step, tmp_path):
    jg.train(jnp.zeros(2), bowl, first, KEY, steps=60, path=tmp_path / "run")
    with pytest.raises(ValueError, match=f"another optimiser or schedule.* at step {step};"):
        jg.train(jnp.zeros(2), bowl, second, KEY, steps=80, path=tmp_path / "run")


def test_a_schedule_may_differ_after_the_checkpoint(tmp_path):
    jg.train(jnp.zeros(2), bowl, drop_at(1000), KEY, steps=60, path=tmp_path / "run")
    resumed = jg.train(jnp.zeros(2), bowl, drop_at(60), KEY, steps=80, path=tmp_path / "run")
    np.testing.assert_array_equal(resumed.net, jg.train(jnp.zeros(2), bowl, drop_at(60), KEY, steps=80).net)


def test_a_skipped_step_is_reported_although_its_loss_is_finite():
    optimizer = optax.apply_if_finite(optax.sgd(1.0), 9)
    with pytest.warns(UserWarning, match="skipped 4 of 4 steps, whose gradient was not finite"):
        jg.train(jnp.zeros(()), lambda x, key: jnp.sqrt(x**2), optimizer, KEY, steps=4)


def test_an_optimiser_may_skip_steps_that_are_not_finite(tmp_path):
    def loss(x, key):
        return x * jnp.where(jax.random.uniform(key) < 0.3, jnp.nan, 1)

    bad = np.array([jax.random.uniform(jax.random.fold_in(KEY, t)) < 0.3 for t in range(30)])
    for steps in 15, 30:
        with pytest.warns(UserWarning, match=f"skipped {bad[:steps].sum()} of {steps} steps"):
            optimizer = optax.apply_if_finite(optax.sgd(1.0), 30)
            result = jg.train(jnp.zeros(()), loss, optimizer, KEY, steps=steps, path=tmp_path / "run")
    assert result.net == -(~bad).sum() and (np.isnan(result.history) == bad).all()
    with pytest.raises(jg.NonFiniteLoss, match="at step 2"):  # Here the optimiser gives up.
        jg.train(jnp.zeros(()), lambda x, key: x * jnp.nan, optax.apply_if_finite(optax.sgd(1.0), 2), KEY, steps=9)


def test_a_shared_module_gets_both_gradients_and_stays_shared(tmp_path):
    class Both(nnx.Module):
        def __init__(self):
            self.encoder = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
            self.net = jg.MPGNN([jg.Conv(self.encoder)])

    def loss(both, key):  # The square of the one weight, which a step of 0.25 halves.
        return both.net(jg.DenseGraph(np.ones((2, 2))), both.encoder(jnp.ones((2, 1)))).mean()

    for steps in 1, 2:
        both = jg.train(Both(), loss, optax.sgd(0.25), KEY, steps=steps, path=tmp_path / "run").net
    for start in both, jg.load_weights(Both(), tmp_path / "run"):
        assert flat(jg.train(start, loss, optax.sgd(0.25), KEY, steps=1).net).tolist() == [0.125, 0.125]
    zeros = jnp.zeros(())  # One plain array in two places is two weights, as everywhere in JAX.
    assert jg.train([zeros, zeros], lambda p, key: p[0] - p[1], optax.sgd(1.0), KEY, steps=1).net == [-1, 1]


@pytest.mark.parametrize("container", [dict, flax.core.FrozenDict])
def test_linen_statistics_are_not_trained(container):
    norm = flax.linen.BatchNorm(use_running_average=True)
    psi = Partial(norm.apply, container(norm.init(KEY, jnp.ones(1))))
    (variables,) = jg.train(psi, lambda psi, key: psi(jnp.ones(1))[0], optax.sgd(1.0), KEY, steps=1).net.args
    assert flat(variables["batch_stats"]).tolist() == [0, 1] and variables["params"]["bias"] == -1


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_keys_keep_their_implementation(impl, tmp_path):
    key = jax.random.key(5, impl=impl)
    for steps in 2, 4:
        result = jg.train(
            [jnp.zeros(2), key], lambda p, key: bowl(p[0], key), optax.sgd(0.5), key, steps=steps, path=tmp_path / "run"
        )
    np.testing.assert_allclose(result.net[0], jax.random.normal(jax.random.fold_in(key, 3), (2,)) + 1)
    assert jg.load_weights([jnp.zeros(2), jax.random.key(0, impl=impl)], tmp_path / "run")[1] == key


def test_damage_to_any_byte_is_found(tmp_path):
    path, like = tmp_path / "weights", {"w": jnp.arange(3.0)}
    jg.save_weights(like, path)
    data = path.read_bytes()
    for index in range(len(data)):
        for flip in 1, 3, 128:
            path.write_bytes(data[:index] + bytes([data[index] ^ flip]) + data[index + 1 :])
            with pytest.raises(ValueError, match="damaged"):
                jg.load_weights(like, path)


def test_format_2_opens_and_resumes(tmp_path):
    path = tmp_path / "run"
    path.write_bytes((DATA / "checkpoint-2.msgpack").read_bytes())  # Six steps of this run.
    resumed = jg.train(jnp.ones(2), lambda x, key: x @ x, optax.sgd(0.25), KEY, steps=8, path=path)
    np.testing.assert_array_equal(resumed.history, 2 * 0.25 ** np.arange(8))
    np.testing.assert_array_equal(jg.load_weights(jnp.ones(2), DATA / "checkpoint-2.msgpack"), [2**-6] * 2)


def test_a_second_writer_is_refused_and_leftovers_are_cleared(tmp_path):
    path, run = tmp_path / "run[1]", (jnp.zeros(2), bowl, optax.sgd(0.1), KEY)
    with sole_writer(path), pytest.raises(BlockingIOError, match="another run is writing to"):
        jg.train(*run, steps=1, path=path)
    (tmp_path / ".run[1].123.tmp").write_text("what a killed run left")
    jg.train(*run, steps=1, path=path)
    assert {file.name for file in tmp_path.iterdir()} - {".run[1].lock"} == {"run[1]"}


def test_a_job_killed_on_another_host_resumes_on_a_file_system_without_locks(tmp_path, monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOSYS, "no locks here")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(_files, "LEASE_SECONDS", 0.5)
    killed = (
        "import os, socket, sys; socket.gethostname = lambda: 'elsewhere'; import filelock; "
        "held = filelock.SoftFileLease(sys.argv[1], lease_duration=0.5).acquire(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", killed, tmp_path / ".run.lease"], check=True)
    assert "elsewhere" in (tmp_path / ".run.lease").read_text()
    assert len(jg.train(jnp.zeros(2), bowl, optax.sgd(0.1), KEY, steps=2, path=tmp_path / "run").history) == 2


def test_a_gradient_that_is_only_rounding_does_not_make_another_run(tmp_path):
    for steps, rounding in (4, 1e-8), (6, -3e-8):
        start, loss = [jnp.ones(()), jnp.ones(())], lambda p, key, rounding=rounding: p[0] ** 2 + rounding * p[1]
        result = jg.train(start, loss, optax.adam(0.1), KEY, steps=steps, path=tmp_path / "run")
    assert result.history[0] == 1 + 1e-8
    with pytest.raises(ValueError, match="other initial weights"):
        jg.train([jnp.ones(()), jnp.zeros(())], loss, optax.adam(0.1), KEY, steps=9, path=tmp_path / "run")


def wrapped(kind=jg.Conv, seed=0):
    return jg.Update(kind(jg.MLP((1, 2), rngs=nnx.Rngs(seed))), activation=jnp.tanh)


@pytest.mark.parametrize("name", ["checkpoint-2-adam.msgpack", "checkpoint-3.msgpack"])
def test_saved_runs_of_a_wrapped_layer_go_on(tmp_path, name):
    start = jg.load_weights(wrapped(seed=1), DATA / "weights-2.msgpack")
    np.testing.assert_allclose(flat(start), flat(wrapped()), rtol=1e-5)
    path, run = tmp_path / "run", (start, bowl, optax.adam(0.1), jax.random.key(3))
    path.write_bytes((DATA / name).read_bytes())  # Five steps of this run.
    np.testing.assert_allclose(jg.train(*run, steps=8, path=path).history, jg.train(*run, steps=8).history, rtol=1e-6)


@pytest.mark.parametrize(
    "around", [identity, lambda layer: jg.MPGNN([jg.Join([jg.View(layer, "loops"), -1])]), lambda layer: {"a": layer}]
)
def test_weights_know_the_layers_inside_wrappers(tmp_path, around):
    jg.save_weights(around(wrapped()), tmp_path / "w")
    np.testing.assert_array_equal(flat(jg.load_weights(around(wrapped(seed=1)), tmp_path / "w")), flat(wrapped()))
    with pytest.raises(ValueError, match=r"Update\(Conv\).*Update\(MaxConv\)"):
        jg.load_weights(around(wrapped(jg.MaxConv)), tmp_path / "w")


@pytest.mark.filterwarnings("error")
def test_whatever_is_saved_loads(tmp_path, float32):
    def tree(value):
        arrays = [np.array(value), jnp.bfloat16(value), np.array([2**40 + int(value)]), np.zeros((0, 2)), value > 1]
        return {"arrays": arrays, "number": value, "name": "relu", "activation": jnp.tanh, "nothing": None}

    jg.save_weights(tree(1.1), tmp_path / "w")
    loaded = jg.load_weights(tree(0.0), tmp_path / "w")
    assert loaded.pop("number") == np.float32(1.1)
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, {name: tree(1.1)[name] for name in loaded}))


@pytest.mark.filterwarnings("ignore:.*hidden")
@pytest.mark.parametrize("around", [identity, lambda layer: {"a": [layer]}, lambda layer: [layer.psi]])
def test_weights_that_a_closure_hides_are_refused(tmp_path, around):
    modules = [nnx.Linear(1, 1, rngs=nnx.Rngs(0))]
    net = around(jg.Conv(lambda z: modules[0](z)))
    with pytest.raises(ValueError, match="hidden"):
        jg.save_weights(net, tmp_path / "w")
    with pytest.raises(ValueError, match="hidden"):
        jg.train(net, bowl, optax.sgd(0.1), KEY, steps=1)
    assert not list(tmp_path.iterdir())


def test_a_block_model_is_refused_and_the_advice_works():
    def loss(model, key):
        return jnp.sum((jg.limit(jg.Conv(jnp.ones_like), model, identity)(jnp.array([[0.0], [1.0]])) - 0.3) ** 2)

    def built(a, b):
        return jg.block_model(jax.nn.sigmoid(a + a.T), jax.nn.softmax(b))

    start = jnp.zeros((2, 2)), jnp.zeros(2)
    with pytest.raises(ValueError, match="would not keep its probabilities valid"):
        jg.train(built(*start), loss, optax.sgd(1.0), KEY, steps=1)
    trained = jg.train(start, lambda free, key: loss(built(*free), key), optax.sgd(2.0), KEY, steps=50).net
    np.testing.assert_allclose(built(*trained).kernel.table, 0.3, atol=1e-3)


def test_training_has_derivatives_in_the_loss_the_start_and_the_rate():
    def trained(target, start, rate):
        return jg.train(start, lambda a, key: (a - target) ** 2, optax.sgd(rate), KEY, steps=5).net

    # Five steps end at target + (start - target) (1 - 2 rate)⁵.
    assert jax.grad(trained)(0.5, jnp.zeros(()), 0.1) == pytest.approx(1 - 0.8**5)
    slopes = jax.jit(jax.grad(trained, (1, 2)))(0.5, 0.0, 0.1)
    np.testing.assert_allclose(slopes, [0.8**5, 0.5 * 10 * 0.8**4])


@pytest.mark.parametrize("kind", ["object", "table", "module", "state_dict"])
def test_arrays_that_a_pytree_cannot_see_are_refused(tmp_path, kind):
    if kind == "object":
        held = types.SimpleNamespace(weight=np.ones(2))
    elif kind == "table":
        held = {"weight": pytest.importorskip("pandas").Series([1.0])}
    else:
        module = pytest.importorskip("torch").nn.Linear(2, 2)
        held = module if kind == "module" else module.state_dict()
    jg.save_weights({}, tmp_path / "weights")
    for use in jg.save_weights, jg.load_weights:
        with pytest.raises(TypeError, match="no pytree.*from_pyg"):
            use(held, tmp_path / "weights")
