"""A stored matrix is read in tiles, without a copy, and gives what the formulas give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import gram, identity

import jgnnlimit as jg

N = 75
pytestmark = pytest.mark.usefixtures("quick_compilation")


def score(own, other, w):
    return own[:2] * other[:2] + w


def all_kinds(neighbors):
    spread = neighbors.pair_mean(lambda own, other, w: w * (own - other) ** 2)
    heads = neighbors.attend(identity, logits=score)
    return jnp.hstack([neighbors.mean(identity), neighbors.max(identity), spread, heads])


def by_formula(w, z, mask):
    w, present = jnp.where(mask, w, 0)[..., None], mask[..., None]
    shares = jax.nn.softmax(z[:, None, :2] * z[:, :2] + w, 1, where=present)
    means = [terms.mean(1, where=present) for terms in (w * z, w * (z[:, None] - z) ** 2)]
    return jnp.hstack([means[0], (w * z).max(1, where=present, initial=-jnp.inf), means[1], (shares * z).sum(1)])


@pytest.mark.slow
@pytest.mark.parametrize("masked", [False, True])
def test_values_and_gradients_across_tiles(masked, set_tiles):
    set_tiles(7, 5)
    rng = np.random.default_rng(0)
    x, z, cotangent = rng.random((N, 2)), rng.normal(size=(N, 2)), rng.normal(size=(N, 8))
    mask = rng.random((N, N)) < 0.5 if masked else None
    edges = ~np.eye(N, dtype=bool) & (mask if masked else True)
    w = np.where(mask, gram(x, x), np.nan) if masked else gram(x, x, 0.3)

    def results(function):
        out, pullback = jax.vjp(function, w, z)
        return out, *pullback(cotangent)

    ours = jax.jit(lambda: results(lambda w, z: jg.MPGNN([all_kinds])(jg.DenseGraph(w, mask=mask), z)))()
    for a, b in zip(ours, jax.jit(lambda: results(lambda w, z: by_formula(w, z, edges)))(), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-12)
    assert not ours[1][~edges].any()


@pytest.mark.usefixtures("float32")
def test_a_large_loop_is_left_out_cleanly(set_tiles):
    set_tiles(7, 5)
    x, first = np.random.default_rng(0).random((N, 1)), np.eye(N, 1)
    both = jax.jit(lambda w, z: jax.vjp(lambda z: jg.Conv(identity)(jg.DenseGraph(w), z), z))
    for w, z in (gram(x, x), 1 + 1e9 * first), (1e-9 * gram(x, x) + np.eye(N) * (1 - 1e-9), 1 + x):
        (out, pullback), between = both(w, z), w * (1 - np.eye(N)) / (N - 1)
        np.testing.assert_allclose(out, between @ z, rtol=2e-6)
        np.testing.assert_allclose(pullback(jnp.ones_like(out))[0], between.sum(0)[:, None], rtol=2e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
def test_no_copy_is_made():
    def loss(z, w, mask):
        masked = jg.MPGNN([all_kinds])(jg.DenseGraph(w, mask=mask), z)
        return jnp.sum(jg.Conv(identity)(jg.DenseGraph(w), masked) ** 2)

    n = 8000
    shapes = [jax.ShapeDtypeStruct(*spec) for spec in (((n, 2), "f4"), ((n, n), "f4"), ((n, n), bool))]
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(jax.value_and_grad(loss)).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < n * n  # The size of the mask, and a quarter of W's.


def test_the_maximum_of_a_stored_matrix():
    rng = np.random.default_rng(0)
    x, z, mask = rng.random((70, 2)), rng.normal(size=(70, 3)), rng.random((70, 70)) < 0.5
    graph = jg.DenseGraph(w := gram(x, x), mask=mask | np.eye(70, dtype=bool), self_loops=True)
    offers = np.where(np.asarray(graph.mask)[:, :, None], w[:, :, None] * z, -np.inf)
    out, pullback = jax.vjp(lambda z: jg.MaxConv(identity)(graph, z), z)
    np.testing.assert_array_equal(out, offers.max(1))
    won = offers == offers.max(1, keepdims=True)
    np.testing.assert_allclose(pullback(jnp.ones_like(out))[0], (w[:, :, None] * won).sum(0), atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [jg.Conv, jg.NormalizedConv, jg.MaxConv])
def test_second_derivatives_mix_the_weights_and_the_messages(layer):
    n, rng = 600, np.random.default_rng(0)  # More than one tile.
    w, dw, z, dz = *rng.uniform(0.2, 0.6, (2, n, n)), *rng.normal(size=(2, n, 2))

    def ours(t):
        return jnp.sin(layer(identity)(jg.DenseGraph(w + t * dw), z + t * dz)).sum()

    def plain(t):
        weights, messages = (w + t * dw) * (1 - np.eye(n)), z + t * dz
        if layer is jg.MaxConv:
            products = weights[..., None] * messages
            return jnp.sin(jnp.take_along_axis(products, products.argmax(1, keepdims=True), 1)).sum()
        return jnp.sin(weights @ messages / (n - 1 if layer is jg.Conv else weights.sum(1, keepdims=True))).sum()

    for second in (lambda f: jax.grad(jax.grad(f))), (lambda f: jax.jacfwd(jax.grad(f))):
        np.testing.assert_allclose(jax.jit(second(ours))(0.1), jax.jit(second(plain))(0.1), rtol=1e-9)
