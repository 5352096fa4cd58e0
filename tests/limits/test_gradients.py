"""Derivatives of the limit and the MAE, and their behaviour under jit and vmap."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from support import (
    FOUR,
    assert_gradient_matches_differences,
    coarse,
    gaussian_model,
    gram,
    identity,
    make_net,
    user_kernel,
)

import jgnnlimit as jg

X = np.random.default_rng(0).random((20, 2))
WEIGH = np.random.default_rng(1).normal(size=(20, 2))
pytestmark = pytest.mark.usefixtures("quick_compilation")


def wave(frequency, x):
    return jnp.sin(frequency * x)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["conv", "normalized", "gat", "max"])
def test_mae_with_the_default_rule(kind):
    def mae(net, scale, frequency, latents):
        model = jg.RandomGraphModel(jg.GaussianKernel(scale), jg.Uniform(1))
        lim = jg.limit(net, model, Partial(wave, frequency), resolution=-2)
        return jg.mae(lim, jg.LatentGraph(model.kernel, latents)) + jnp.mean(WEIGH * lim(latents))

    # Two maxima peak on a kink, where a tiny step sees only one side; test_kinks.py holds their gradient.
    kinds = [kind, "conv" if kind == "max" else kind]
    arguments = {"net": make_net(kinds, 1), "scale": 0.8, "frequency": 2.0, "latents": X[:, :1]}
    assert_gradient_matches_differences(mae, arguments, step=1e-7, rtol=1e-4)


@pytest.mark.slow
def test_limit_found_by_search():
    def total(net, x):
        return jnp.sum(
            WEIGH * jg.limit(net, jg.RandomGraphModel(user_kernel, jg.Uniform(3)), identity, resolution=-2)(x)
        )

    x = np.random.default_rng(2).random((20, 3))
    assert_gradient_matches_differences(total, {"net": make_net(["max"], 3), "x": x}, step=1e-7, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FOUR)
def test_dense_weights_in_reverse_and_forward_mode(kind):
    net = make_net([kind] * 2, 2)

    def total(w):
        return jnp.sum(WEIGH * net(jg.DenseGraph((w + w.T) / 2), X))

    assert_gradient_matches_differences(total, {"w": 0.9 * gram(X, X)})
    w, direction = jnp.asarray(0.9 * gram(X, X)), np.random.default_rng(3).normal(size=(20, 20))
    forward, reverse = jax.jit(lambda w: (jax.jvp(total, (w,), (direction,))[1], jax.grad(total)(w)))(w)
    np.testing.assert_allclose(forward, (reverse * direction).sum(), rtol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FOUR)
def test_forward_mode_over_reverse_mode(kind):
    flat, rebuild = ravel_pytree(make_net([kind], 2))
    model, direction = gaussian_model(2), np.random.default_rng(4).normal(size=len(flat))
    graph = model.sample(jax.random.key(0), 20)

    @jax.jit
    def derivatives(flat):
        def mae(flat):
            return jg.mae(jg.limit(rebuild(flat), model, identity, resolution=-4), graph)

        return jax.jvp(jax.value_and_grad(mae), (flat,), (direction,))

    if kind == "max":
        with pytest.raises(ValueError, match="supremum"):
            derivatives(flat)
        return
    (_, gradient), (slope, curvature) = derivatives(flat)
    above, below = (derivatives(flat + step * direction)[0][1] for step in (1e-6, -1e-6))
    np.testing.assert_allclose(slope, gradient @ direction, rtol=1e-9)
    np.testing.assert_allclose(curvature, (above - below) / 2e-6, atol=1e-7)


@pytest.mark.slow
def test_vmap_over_seeds_and_weights_equals_a_loop():
    model, keys = gaussian_model(2), jax.random.split(jax.random.key(0), 3)
    nets = [make_net(["max", "gat"], 2, seed=seed) for seed in range(2)]

    @jax.jit
    def mae(net, key):
        return jg.mae(jg.limit(net, model, identity, resolution=-4), model.sample(key, 20))

    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *nets)
    batched = jax.vmap(jax.vmap(mae, (None, 0)), (0, None))(stacked, keys)
    np.testing.assert_allclose(batched, [[mae(net, key) for key in keys] for net in nets], atol=1e-12)


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("kind", ["conv", "normalized", "gat", "max"])
def test_gradient_at_50000_nodes_needs_under_a_gigabyte(kind):
    model = gaussian_model(2, quadratic=True)

    def mae(net, key):
        return jg.mae(jg.limit(net, model, identity), model.sample(key, 50_000))

    compiled = jax.jit(jax.grad(mae)).lower(make_net([kind] * 2, 2, 4), jax.random.key(0)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1e9


@pytest.mark.parametrize("kinds", [["conv", "conv"], pytest.param(["max", "sage"], marks=pytest.mark.slow)])
def test_the_gradient_in_a_built_limit_is_the_true_one(kinds):
    parts = make_net(kinds, 1), gaussian_model(1, jnp.asarray(0.7)), Partial(jnp.multiply, jnp.asarray(2.0))
    x = np.array([[0.3], [0.9]])
    found = jax.jit(jax.grad(lambda lim: lim(x).sum(), allow_int=True))(coarse(*parts))
    flat, rebuild = ravel_pytree(parts)
    direction = np.random.default_rng(0).normal(size=len(flat))
    above, below = (coarse(*rebuild(flat + step * direction))(x).sum() for step in (1e-7, -1e-7))
    slope = ravel_pytree((found.net, found.model, found.signal))[0] @ direction
    np.testing.assert_allclose(slope, (above - below) / 2e-7, rtol=1e-5)
