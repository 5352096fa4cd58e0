"""Sums run on any graph, and have a limit where their growth cancels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import gram, identity, make_net

import jgnnlimit as jg
from jgnnlimit._core.extended_range import in_extended_range
from jgnnlimit._graphs.on_graph import outputs_from_latents
from jgnnlimit._layers.forward import trace_for_nodes
from jgnnlimit._pytree import Function

X, MASSES = np.array([[0.1], [0.5], [1.2]]), np.array([0.2, 0.5, 0.3])
W = gram(X, X)
MODELS = {
    name: jg.RandomGraphModel(jg.GaussianKernel(), jg.Discrete(X, MASSES), edges=edges)
    for name, edges in {"weighted": None, "bernoulli": jg.Bernoulli(lambda n: n**-0.5)}.items()
}
pytestmark = pytest.mark.usefixtures("quick_compilation")


def degree(neighbors):
    return neighbors.sum(lambda z: jnp.ones(1))


def gcn_by_hand():
    scale = jg.Join([-1, degree], combine=lambda z, d: jnp.append(z / jnp.sqrt(d), d))
    gather = jg.Join([jg.SumConv(lambda z: z[:1]), -1], combine=lambda total, z: total / jnp.sqrt(z[1]))
    return jg.MPGNN([scale, gather])


def test_sums_on_every_form_of_a_graph():
    net = jg.MPGNN([jg.Join([jg.SumConv(identity), lambda n: n.pair_sum(lambda u, v, w: w * (v - u))])])
    w, latent = W - np.eye(3), jg.LatentGraph(jg.GaussianKernel(), X)
    for graph in latent, latent.to_dense(), jg.as_graph(w):
        np.testing.assert_allclose(net(graph, X), np.hstack([w @ X, w @ X - w.sum(1)[:, None] * X]))


@pytest.mark.parametrize("edges", MODELS)
def test_growth_that_cancels_has_a_limit(edges):
    degrees = (W @ MASSES)[:, None]
    ratio = jg.MPGNN([lambda n: n.pair_sum(lambda u, v, w: w * v) / degree(n)])
    for net, expected in (
        (ratio, W * MASSES @ X / degrees),
        (gcn_by_hand(), W * MASSES @ (X / degrees**0.5) / degrees**0.5),
    ):
        lim = jg.limit(net, MODELS[edges], identity)
        np.testing.assert_allclose(lim(X), expected, rtol=1e-9)
        assert lim.error(X) < 1e-4
    assert np.isnan(lim.outputs(X)[1][:, 1]).all()  # The degree itself has no limit.


def test_a_loop_is_all_that_an_isolated_node_sums():
    model = jg.block_model([[0.5, 0], [0, 0]], self_loops=True, edges=jg.Bernoulli())
    lim = jg.limit(jg.MPGNN([lambda n: n.sum(identity) / degree(n)]), model, lambda x: x + 1)
    np.testing.assert_allclose(lim(np.array([[0.0], [1.0]])), [[1], [2]])


def centred(z):
    return jnp.sign(z - 0.5) * jnp.where(z < 0.5, 0.3, 0.2)  # Its mean is 0.


@pytest.mark.parametrize(
    "layer",
    [
        jg.SumConv(identity),
        lambda n: jnp.log(degree(n)) * n.mean(identity),
        lambda n: n.view("everyone").sum(centred) / jnp.sqrt(n.view("everyone").sum(jnp.ones_like)),
        lambda n: degree(n) / degree(n.view("everyone")),
    ],
    ids=["plain", "logarithm", "fluctuation", "sparsity"],
)
def test_other_sums_are_refused_by_layer(layer):
    with pytest.raises(ValueError, match=r"layers\[1\] has no limit.*local_limit"):
        jg.limit(jg.MPGNN([jg.Join([-1]), layer]), MODELS["bernoulli"], identity)


def test_under_jit_the_error_shows_that_a_sum_has_no_limit():
    def answer(scale):
        lim = jg.limit(jg.SumConv(identity), MODELS["weighted"], jax.tree_util.Partial(jnp.multiply, scale))
        return lim(X), lim.error(X)

    values, error = jax.jit(answer)(1.0)
    assert error == np.inf and np.isnan(values).all()


@pytest.mark.slow
def test_the_prediction_meets_a_clamped_degree_at_its_true_size():
    class ClampedMean(jg.Layer):
        def aggregate(self, neighbors):
            return neighbors.sum(lambda z: z) / jnp.maximum(neighbors.sum(jnp.ones_like), 1)

    model = jg.block_model([[0.5, 0.1], [0.1, 0.3]])
    clamped, plain = (
        jg.theory.predict_mae(jg.limit(layer, model, lambda x: x), jax.random.key(0), 1000, draws=25)
        for layer in (ClampedMean(), jg.NormalizedConv(lambda z: z))
    )
    np.testing.assert_allclose(clamped, plain, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "formula",
    [
        lambda n: jnp.tanh(n.sum(lambda z: 1.0 * (z == 0)) - n.sum(lambda z: 1.0 * (z == 1))),
        lambda n: (n.own > 1) * jnp.log1p(n.sum(jnp.ones_like)),
    ],
    ids=["two sums with equal integrals", "on a rare block"],
)
def test_sums_that_never_settle_are_refused(formula):
    class Formula(jg.Layer):
        def aggregate(self, neighbors):
            return formula(neighbors)

    model = jg.block_model(np.full((3, 3), 0.5), [0.475, 0.475, 0.05], edges=jg.Bernoulli())
    with pytest.raises(ValueError, match="no limit"):
        jg.limit(Formula(), model, lambda x: x)


TABLE, FEATURES = np.array([[0.8, 0.2], [0.2, 0.5]]), np.array([[1.0, -2.0], [2.0, 3.0]])
BY_SUM = {
    "plain": jg.SumConv(identity),
    "with a self term and a bias": jg.Update(jg.SumConv(identity), own=lambda z: 3 * z + 1),
    "of pairs": lambda neighbors: neighbors.pair_sum(lambda own, other, weight: weight * other),
}


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize(
    ("kind", "depth", "size"),
    [("plain", 3, 1e-6), ("plain", 12, 1e6), ("with a self term and a bias", 5, 1.0), ("of pairs", 4, 100.0)],
)
def test_deep_sums_stay_in_range_with_their_gradient(kind, depth, size):
    net = jg.MPGNN([BY_SUM[kind]] * depth + [jg.Join([-1], combine=lambda z: z / jnp.linalg.norm(z))])

    def first_channel(shift):
        signal = jax.tree_util.Partial(lambda shift, x: size * (jnp.asarray(FEATURES)[x[0].astype(int)] + shift), shift)
        return jg.limit(net, jg.block_model(TABLE), signal)(np.zeros(1))[0]

    def expected(shift):
        z = (np.linalg.matrix_power(TABLE, depth) @ (FEATURES + shift))[0]
        return z[0] / np.linalg.norm(z)

    slope = (expected(0.5 + 1e-6) - expected(0.5 - 1e-6)) / 2e-6
    np.testing.assert_allclose(jax.value_and_grad(first_channel)(0.5), [expected(0.5), slope], rtol=1e-4)


@pytest.mark.usefixtures("float32")
def test_a_bias_survives_where_a_relu_has_stopped_the_growth():
    stopped = jg.Update(jg.SumConv(jnp.abs), activation=lambda z: jax.nn.relu(-z) + jnp.array([3.0, 4.0]))
    head = jg.Join([-1], combine=lambda z: z / jnp.sqrt(jnp.sum(z**2) + 1e-5))
    net = jg.MPGNN([jg.SumConv(identity)] * 3 + [stopped, head])
    lim = jg.limit(net, jg.block_model(TABLE), lambda x: jnp.append(x, 1))
    np.testing.assert_allclose(lim(np.zeros(1)), [0.6, 0.8], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["max", "normalized", "gat", "edge_max", "power", "sage", "pool"])
def test_the_extended_range_changes_no_value_on_a_graph(kind):
    def mixed(z):
        return jnp.append(jnp.log1p(z[0] ** 2) + jax.nn.softplus(z[1]), jnp.abs(z).max() ** 1.5 * jnp.tanh(z.sum()))

    net = jg.MPGNN([jg.SumConv(lambda z: jnp.append(z, -z)), *make_net([kind], 2).layers, jg.SumConv(mixed)])
    model = MODELS["weighted"]
    graph, shapes = model.sample(jax.random.key(0), 9), model.node_shapes()
    program = trace_for_nodes(net, Function(identity), shapes, float, None)
    found = outputs_from_latents(in_extended_range(program, shapes), graph)
    np.testing.assert_allclose(found, net(graph, graph.latents), rtol=1e-10)
