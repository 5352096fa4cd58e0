"""Balls and narrow Gaussians: many points, of which only those in reach are visited, and climbs inside a ball."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import identity

import jgnnlimit as jg

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float32")]
INSIDE = 0.3 + 0.4 * np.random.default_rng(0).random((20, 4), "float32")


def balls(radius, dim, edges=jg.Bernoulli()):  # noqa: B008
    return jg.RandomGraphModel(jg.RadiusKernel(radius), jg.Uniform(dim), edges=edges)


def test_a_maximum_climbs_along_the_edge_of_a_ball_that_holds_no_point_of_the_pool():
    lim = jg.limit(jg.MaxConv(lambda z: jnp.stack([z[0], z[1] - z[2]])), balls(0.05, 4), identity, resolution=-2)
    x = np.vstack([INSIDE, [[0.99, 0.98, 0.5, 0.5]]])
    expected = np.column_stack([np.minimum(x[:, 0] + 0.05, 1), x[:, 1] - x[:, 2] + 0.05 * np.sqrt(2)])
    expected[-1, 1] = 0.5 + np.sqrt(0.05**2 - 0.02**2)  # Where the ball's edge meets a face of the cube.
    np.testing.assert_allclose(lim(x), expected, atol=2e-5)
    assert lim.error(x) < 1e-3


def test_under_weighted_edges_the_points_outside_a_ball_offer_zero():
    lim = jg.limit(jg.MaxConv(lambda z: z[:1] - 0.5), balls(0.05, 2, None), identity, resolution=-2)
    np.testing.assert_allclose(lim(INSIDE[:, :2]), np.maximum(INSIDE[:, :1] - 0.45, 0), atol=2e-5)


def test_the_gradient_of_a_maximum_over_a_ball_in_the_weights():
    def value(slope):
        layer = jg.MaxConv(jax.tree_util.Partial(lambda slope, z: (slope @ z)[None], slope))
        return jg.limit(layer, balls(0.1, 2), identity, resolution=-3)(INSIDE[0, :2])[0]

    slope = jnp.array([0.6, -0.8])
    np.testing.assert_allclose(jax.grad(value)(slope), INSIDE[0, :2] + 0.1 * slope, atol=1e-3)


@pytest.mark.parametrize(
    ("kernel", "variance"), [(jg.RadiusKernel(0.04), 0.04**2 / 4), (jg.GaussianKernel(0.01), 0.01**2 / 2)]
)
def test_two_means_add_the_kernels_variance_to_a_square_twice(kernel, variance):
    net, x = jg.MPGNN([jg.NormalizedConv(identity)] * 2), INSIDE[:, :2]
    lim = jg.limit(net, jg.RandomGraphModel(kernel, jg.Uniform(2)), lambda x: (x[:1] - 0.5) ** 2, resolution=0)
    error = np.abs(lim(x) - (x[:, :1] - 0.5) ** 2 - 2 * variance).max()
    assert error < variance / 2


def test_a_self_loop_does_not_replace_what_the_climb_found():
    model = jg.point_cloud(jg.Uniform(3), radius=0.02, self_loops=True)
    lim = jg.limit(jg.MaxConv(identity), model, lambda x: x[:1], resolution=-2)
    np.testing.assert_allclose(lim(INSIDE[:, :3]), INSIDE[:, :1] + 0.02, atol=2e-5)


def test_a_ball_that_holds_a_sliver_of_another_part_of_a_mixture():
    parts = jg.Mixture([jg.Uniform(3), jg.Box([0, 0, 1.05], [1, 1, 2])])
    lim = jg.limit(jg.MaxConv(identity), balls(0.06, 3).replace(distribution=parts), lambda x: x[2:], resolution=-2)
    np.testing.assert_allclose(lim(np.column_stack([INSIDE[:, :2], np.full(20, 0.998)])), 1.058, atol=1e-4)


def test_a_climb_is_not_trusted_on_a_message_with_flat_parts():
    with pytest.warns(UserWarning, match="too few"):
        jg.limit(
            jg.PairConv(lambda a, b: jax.nn.relu(b - a)[:1], reduce="max"), balls(0.02, 3), identity, resolution=-2
        )(INSIDE[:, :3])


def test_a_climb_crosses_the_seam_of_a_circle():
    angles = np.array([[0.02], [-0.02], [np.pi - 0.02], [np.pi + 0.02]])
    model = balls(2 * np.sin(0.05), 2).replace(distribution=jg.Sphere(2))
    lim = jg.limit(jg.MaxConv(lambda z: jnp.append(z, -z)), model, lambda x: x[1:], resolution=-2)
    ends = np.sin(angles + np.array([-0.1, 0.1]))
    expected = np.column_stack([ends.max(1), -ends.min(1)])
    np.testing.assert_allclose(lim(np.hstack([np.cos(angles), np.sin(angles)])), expected, atol=2e-5)
