"""A padded graph gives what the same graph gives without its padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KINDS, counting_compilations, gaussian_model, identity, make_net

import jgnnlimit as jg

pytestmark = pytest.mark.usefixtures("quick_compilation")
KEY = jax.random.key(0)
TRIANGLE = jg.Surface(np.eye(3), np.array([[0, 1, 2]]))
MODELS = {
    "weighted": lambda: gaussian_model(2, self_loops=True),
    "bernoulli": lambda: gaussian_model(2, edges=jg.Bernoulli(lambda n: 2 / jnp.sqrt(n))),
    "listed": lambda: gaussian_model(2, edges=jg.Bernoulli(mean_degree=4), self_loops=True),
    "blocks": lambda: jg.block_model([[0.8, 0.1], [0.1, 0.5]]),
    "surface": lambda: jg.RandomGraphModel(jg.GaussianKernel(), TRIANGLE),
    "sampler": lambda: jg.RandomGraphModel(jg.GaussianKernel(), lambda key, n: jax.random.normal(key, (n, 2))),
    "subgraph": lambda: jg.SubgraphModel(abs(np.subtract.outer(np.arange(30), np.arange(30))) % 3 == 1),
}


def assert_same_outputs_and_gradients(net, model, n=11, pad_to=24):
    def run(graph, z):
        def loss(net, z):
            return jnp.sin(outputs := net(graph, z)).sum(), outputs

        return jax.grad(loss, (0, 1), has_aux=True)(net, z)

    z = np.random.default_rng(0).normal(size=(n, 2))
    padded = jax.jit(lambda n, z: run(model.sample(KEY, n, pad_to=pad_to), z))(n, np.pad(z, ((0, pad_to - n), (0, 0))))
    for found, expected in zip(*map(jax.tree.leaves, (padded, jax.jit(run)(model.sample(KEY, n), z))), strict=True):
        np.testing.assert_allclose(found[: len(expected)], expected, atol=1e-9)
        assert not found[len(expected) :].any() and np.isfinite(found).all()


@pytest.mark.slow
def test_every_kind_of_layer():
    parts = [make_net([kind], 2).layers[0] for kind in KINDS if kind != "median"]
    assert_same_outputs_and_gradients(jg.Join([*parts, jg.SumConv(identity)]), MODELS["bernoulli"]())


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_model(name):
    def direction(z):  # It is NaN at the 0 that a node without neighbours would get.
        return z / jnp.linalg.norm(z)

    layers = [
        jg.Update(jg.View(jg.Conv(direction), "loops"), activation=direction),
        jg.View(jg.Conv(jnp.cos), "all_pairs"),
    ]
    assert_same_outputs_and_gradients(jg.MPGNN([*layers, jg.View(jg.Conv(identity), "everyone")]), MODELS[name]())


def test_a_list_of_several_strips_has_the_same_edges():
    model, layer = MODELS["listed"](), jg.SumConv(identity)
    small, padded = model.sample(KEY, 2040), model.sample(KEY, 2040, pad_to=4200)
    np.testing.assert_allclose(layer(padded, padded.latents)[:2040], layer(small, small.latents))


def test_distances_in_a_batch_of_mixed_sizes():
    model = MODELS["blocks"]()
    lim = jg.limit(jg.Conv(lambda z: jnp.append(z, 0.3)), model, identity)

    def distances(graph):
        pooled = (jg.pooled_error(lim, graph, readout=kind) for kind in ("mean", "max"))
        return jnp.array([jg.mae(lim, graph), jg.agreement(lim, graph), *pooled])

    found = jax.jit(jax.vmap(lambda n: distances(model.sample(KEY, n, pad_to=16))))(jnp.array([5, 16, 17, 1]))
    np.testing.assert_allclose(found[:2], [jax.jit(distances)(model.sample(KEY, n)) for n in (5, 16)], atol=1e-12)
    assert np.isnan(found[2:]).all()


def test_training_through_twenty_sizes_compiles_once():
    model, net = gaussian_model(1), make_net(["conv"], 1)

    @jax.jit
    def step(net, n):
        graph = model.sample(KEY, n, pad_to=64)
        gradient = jax.grad(lambda net: (net(graph, graph.latents) ** 2).mean(where=graph.node_mask[:, None]))(net)
        return jax.tree.map(lambda weight, slope: weight - 0.1 * slope, net, gradient)

    net = step(net, 4)
    with counting_compilations() as compiled:
        for n in range(7, 65, 3):
            net = step(net, n)
    assert not compiled


def test_what_would_see_the_padding_is_refused():
    model = gaussian_model(2)
    graph = model.sample(KEY, 5, pad_to=8)
    ordered = jg.RandomGraphModel(jg.GaussianKernel(), lambda key, n: jax.random.uniform(key, (n, 1)).sort(0))
    in_numpy = gaussian_model(1, edges=jg.Bernoulli(lambda n: 1 / np.log(n)))
    for call, message in [
        (lambda: model.sample(KEY, 9, pad_to=8), "with pad_to=8, must be at most 8"),
        (lambda: make_net(["median"], 2)(graph, graph.latents), "an Aggregation would take the padding"),
        (lambda: jg.MPGNN([lambda nodes: nodes.own - nodes.own.mean(0)])(graph, graph.latents), "mixes the rows"),
        (graph.to_scipy, "padding"),
        (graph.to_dense, "padding"),
        (lambda: ordered.sample(KEY, 5, pad_to=8), "sampler"),
        (lambda: jg.point_cloud(jg.Uniform(2), neighbors=2).sample(KEY, 5, pad_to=8), "cannot be padded"),
        (lambda: jax.jit(lambda n: in_numpy.sample(KEY, n, pad_to=8))(5), "jax.numpy"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
