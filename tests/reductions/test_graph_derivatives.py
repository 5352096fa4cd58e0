"""Derivatives of higher order, and inside loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from support import column, gaussian_model, identity, one

import jgnnlimit as jg

pytestmark = pytest.mark.usefixtures("quick_compilation")
Z = column(1, 2, 3)
TRIANGLES = {
    "matrix": lambda: jg.DenseGraph(np.ones((3, 3))),
    "kernel": lambda: jg.LatentGraph(one, Z),
    "list": lambda: jg.as_graph(1 - np.eye(3)),
}
# The sum of the squares of each layer's outputs on a triangle with the features Z.
SQUARES = {
    "mean": (lambda: jg.Conv(identity), 2.5**2 + 2**2 + 1.5**2),
    "max": (lambda: jg.MaxConv(identity), 3**2 + 3**2 + 2**2),
    "pair max": (lambda: jg.PairConv(jnp.add, reduce="max"), 4**2 + 5**2 + 5**2),
    "attention": (lambda: jg.Attention(identity, logits=lambda own, other, w: w), 2.5**2 + 2**2 + 1.5**2),
}


def in_a_loop(function):
    return lambda a: jax.lax.map(function, a[None])[0]


@pytest.mark.parametrize("kind", SQUARES)
@pytest.mark.parametrize("storage", TRIANGLES)
def test_second_derivatives_pass_through_a_loop(storage, kind):
    graph, layer, squares = TRIANGLES[storage](), SQUARES[kind][0](), SQUARES[kind][1]

    def energy(a):
        return (layer(graph, a * Z) ** 2).sum()

    def slope_in_a_factor(a):
        """The layer has no tangent in this inner derivative, and must keep its rule for the outer one."""
        return jax.grad(lambda b: jax.lax.map(lambda a: b * energy(a), a[None])[0])(1.0)

    both = jax.jit(lambda a: (jax.hessian(in_a_loop(energy))(a), jax.grad(slope_in_a_factor)(a)))
    np.testing.assert_allclose(both(2.0), [2 * squares, 4 * squares], rtol=1e-12)


def test_the_hessian_of_a_local_limit():
    model = jg.block_model(1.0, edges=jg.Bernoulli(mean_degree=3))

    def second_moment(a):
        law = jg.local_limit(jg.SumConv(identity), model, Partial(jnp.add, a), jax.random.key(0), nodes=512, graphs=16)
        return law.expect(lambda x, z: z[0] ** 2).value

    # The output is a times a Poisson degree, whose second moment is 3 + 3².
    assert jax.hessian(second_moment)(2.0) == pytest.approx(24, rel=0.05)


def test_a_box_with_traced_corners_names_what_has_their_derivative():
    key = jax.random.key(0)
    with pytest.raises(ValueError, match="use PushForward"):
        jax.grad(lambda high: jg.Box([0.0], [high]).sample(key, 5).sum())(2.0)
    slope = jax.grad(lambda high: jg.PushForward(jg.Uniform(1), lambda u: high * u).sample(key, 5).sum())(2.0)
    assert slope == pytest.approx(jg.Uniform(1).sample(key, 5).sum())


@pytest.mark.parametrize("storage", TRIANGLES)
def test_a_weight_of_zero_has_a_slope(storage):
    """Node 0 hears node 1 with weight 1, and node 2 with weight t = 0."""

    def graph(t):
        weights = jnp.ones((3, 3)).at[[0, 2], [2, 0]].set(t)
        if storage == "kernel":
            return jg.LatentGraph(Partial(lambda t, x, y: jnp.where(abs(x - y)[0] == 2, t, 1), t), Z)
        if storage == "list":
            return listed.replace(weights=weights[listed.receivers, listed.senders])
        return jg.DenseGraph(weights)

    def softmax(neighbors):
        return neighbors.attend(identity, c=lambda own, other, w: w, logits=lambda own, other, w: other)

    listed, layers = TRIANGLES["list"](), jg.Join([softmax, jg.PowerMean(identity, power=2)])
    slopes = jax.jit(jax.jacrev(lambda t: layers(graph(t), Z)[0]))(0.0)
    # The outputs are (2 + 3 e t) / (1 + e t), and the root of (4 + 9 t) / (1 + t).
    np.testing.assert_allclose(slopes, [np.e, 5 / 4], rtol=1e-12)


def test_a_message_of_zero_has_curvature_in_a_mean_of_squares():
    def mean_square(t):
        return jg.PowerMean(identity, power=2)(TRIANGLES["matrix"](), Z.at[2].set(t))[0, 0] ** 2

    assert jax.jit(jax.hessian(mean_square))(0.0) == pytest.approx(1)  # It is (4 + t²) / 2.


def test_the_guards_of_a_power_mean_are_no_jump_in_its_limit():
    def at_a_point(shift):
        layer = jg.PowerMean(Partial(jnp.add, shift), power=2)
        return jg.limit(layer, gaussian_model(1, 1e4), identity, resolution=-2)(jnp.array([0.5]))[0] ** 2

    assert jax.jit(jax.grad(at_a_point))(1.0) == pytest.approx(3)  # It is the integral of (y + shift)² over [0, 1].
