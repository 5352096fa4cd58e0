"""A derivative of the limit equals its closed form, or raises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.tree_util import Partial
from scipy.stats import norm

import jgnnlimit as jg

CENTRE = np.array([0.5])
FLAT = jg.RandomGraphModel(lambda x, y: jnp.ones(()), jg.Uniform(1))
BALL = jg.RandomGraphModel(jg.RadiusKernel(0.2), jg.Uniform(1))
NOISY = jg.block_model(1.0, noise=jg.Normal(1))


def same(z):
    return z


def noise_alone(x, noise):
    return noise


def in_a_scan(function):
    return lambda t: lax.scan(lambda total, _: (total + function(t), None), 0.0 * t, length=1)[0]


def in_a_batch(function):
    return lambda t: jax.vmap(function)(t[None])[0]


def averaged(activation, model=FLAT):
    """b ↦ the mean of activation(y - b) over the neighbours of the centre."""
    return lambda b: jg.limit(jg.NormalizedConv(lambda z: activation(z - b)), model, same)(CENTRE)[0]


def in_radius(radius):
    return jg.limit(jg.Conv(jnp.ones_like), BALL.replace(kernel=jg.RadiusKernel(radius)), same)(CENTRE)[0]


def in_centre(x):
    return jg.limit(jg.NormalizedConv(same), BALL, same)(x[None])[0]


def in_threshold(t):
    return jg.limit(jg.Conv(same), FLAT, lambda x: 1.0 * (x > t))(CENTRE)[0]


def in_masses(p):
    layer = jg.Aggregation(lambda own, others, weights: others.mean(0))
    return jg.limit(layer, jg.block_model(jnp.ones((2, 2)), jnp.stack([1 - p, p])), same)(jnp.zeros(1))[0]


def in_a_coin(p):
    sampler = Partial(lambda p, key, n: 1.0 * (jax.random.uniform(key, (n, 1)) < p), p)
    return jg.limit(jg.Conv(same), FLAT.replace(distribution=sampler), same, resolution=-3)(CENTRE)[0]


def in_a_readout(t):
    return jg.limit(jg.Conv(same), FLAT, lambda x: 1.0 * (x > t)).readout("mean")[0]


def supremum(x):
    model = FLAT.replace(kernel=jg.GaussianKernel())
    return jg.limit(jg.MaxConv(same), model, lambda y: jnp.exp(-((y - 0.5) ** 2)), resolution=-3)(x[None])[0]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (in_radius, r"jump in the kernel under layers\[0\]"),
        (in_centre, "jump in the kernel"),
        (in_threshold, "jump in the signal"),
        (in_masses, "Aggregation"),
        (in_a_coin, "jump in the sampler of P"),
        (in_a_readout, "jump in the signal"),
        (averaged(jnp.sign), r"jump in layers\[0\]"),
        (averaged(lambda z: jnp.where(z > 0, z + 1, z)), "jump"),
        (averaged(lambda z: z / jnp.abs(z)), "jump"),
    ],
)
def test_a_gradient_that_moves_a_jump_raises(function, cause):
    with pytest.raises(ValueError, match=cause):
        jax.eval_shape(jax.grad(function), 0.3)


@pytest.mark.parametrize("inner", [same, jax.jit, jax.checkpoint, in_a_scan, in_a_batch])
@pytest.mark.parametrize("first", [jax.grad, jax.jacfwd])
def test_a_second_derivative_that_moves_a_kink_raises_in_any_nesting(first, inner):
    slope = first(inner(averaged(jax.nn.relu)))
    for second in (jax.grad, jax.jacfwd):
        with pytest.raises(ValueError, match=r"order 2.*kink in layers\[0\]"):
            jax.eval_shape(second(inner(slope)), 0.3)


@pytest.mark.parametrize(
    ("kernel", "has_cusp"),
    [
        (jg.LaplaceKernel(), True),
        (lambda x, y: jnp.exp(-jnp.sqrt(((x - y) ** 2).sum() + 1e-12)), True),
        (lambda x, y: 1 / jnp.sqrt(1 + ((x - y) ** 2).sum()), False),
    ],
)
def test_a_second_derivative_at_the_cusp_of_a_guarded_distance_raises(kernel, has_cusp):
    def degree(x):
        model = jg.RandomGraphModel(kernel, jg.Uniform(1))
        return jg.limit(jg.Conv(jnp.ones_like), model, same, resolution=-3)(x[None])[0]

    if has_cusp:
        with pytest.raises(ValueError, match="kink in the kernel"):
            jax.eval_shape(jax.hessian(degree), 0.3)
    else:  # The degree is asinh(x) + asinh(1 - x).
        assert jax.jit(jax.hessian(degree))(0.3) == pytest.approx(-0.3 / 1.09**1.5 - 0.7 / 1.49**1.5)


def test_a_second_derivative_of_a_supremum_raises():
    with pytest.raises(ValueError, match=r"supremum in layers\[0\]"):
        jax.eval_shape(jax.hessian(supremum), 0.5)


def test_a_second_derivative_over_noise_raises():
    def mean(b):
        return jg.limit(jg.Conv(lambda z: jax.nn.relu(z + b)), NOISY, noise_alone)(jnp.zeros(1))[0]

    assert jax.jit(jax.grad(mean))(0.3) == pytest.approx(norm.cdf(0.3), abs=1e-3)
    with pytest.raises(ValueError, match="kink"):
        jax.eval_shape(jax.hessian(mean), 0.3)


@pytest.mark.parametrize(
    ("activation", "model", "low", "high"),
    [(jax.nn.relu, BALL, 0.3, 0.7), (jax.nn.leaky_relu, FLAT, 0, 1), (jax.nn.elu, BALL, 0.3, 0.7)],
)
def test_a_gradient_passes_a_kink(activation, model, low, high):
    expected = (activation(low - 0.45) - activation(high - 0.45)) / (high - low)
    assert jax.jit(jax.grad(averaged(activation, model)))(0.45) == pytest.approx(float(expected), abs=0.01)


@pytest.mark.parametrize("activation", [jax.nn.softplus, jax.nn.elu, jax.nn.gelu])
def test_a_second_derivative_passes_branches_that_meet_smoothly(activation):
    expected = jax.grad(activation)(0.55) - jax.grad(activation)(-0.45)
    assert jax.jit(jax.hessian(averaged(activation)))(0.45) == pytest.approx(float(expected), abs=0.01)


def test_a_power_mean_has_the_derivatives_of_its_power():
    def mean(power, b):
        return jg.limit(jg.PowerMean(lambda z: z - b, power=power), FLAT, same, resolution=-2)(CENTRE)[0] ** power

    assert jax.jit(jax.hessian(lambda b: mean(3, b)))(0.3) == pytest.approx(3 * (0.3**2 + 0.7**2), rel=1e-3)
    assert jax.jit(jax.grad(lambda b: mean(1, b)))(0.3) == pytest.approx(0.3 - 0.7, abs=0.02)
    with pytest.raises(ValueError, match="kink"):
        jax.eval_shape(jax.hessian(lambda b: mean(1, b)), 0.3)


def test_a_jump_that_stays_or_lies_after_the_last_integral_is_no_obstacle():
    def value(a):
        layer = jg.Conv(lambda z: a * a * z)
        return jax.nn.relu(jg.limit(layer, FLAT, lambda x: 1.0 * (x > 0.5))(CENTRE)[0])

    assert jax.jit(jax.hessian(value))(0.3) == pytest.approx(1, abs=0.01)


def test_blocks_have_no_obstacle():
    def value(b):
        return jg.limit(jg.MaxConv(lambda z: jax.nn.relu(z + b) ** 2), jg.block_model(np.ones((2, 2))), same)(
            CENTRE * 0
        )

    assert jax.jit(jax.hessian(value))(0.3)[0] == pytest.approx(2)


def tilted(a):
    return jg.Density(jg.Uniform(1), Partial(lambda a, x: 1 + a * (x[0] - 0.5), a), bound=3.0)


def mixed(p):
    return jg.Mixture([jg.Uniform(1), jg.Discrete([[2.0], [4.0]], jnp.stack([1 - p, p]))], jnp.stack([1 - p, p]))


@pytest.mark.parametrize(("distribution", "slope"), [(tilted, 1 / 12), (mixed, 3.5)])
def test_sampled_points_carry_the_derivative_of_their_masses(distribution, slope):
    def of_noise(a):
        return jg.limit(jg.Conv(same), jg.block_model(1.0, noise=distribution(a)), noise_alone)(jnp.zeros(1))[0]

    def of_latents(a):
        model = FLAT.replace(distribution=distribution(a))
        return jg.limit(jg.Conv(same), model, same, rule=jg.MonteCarlo(1 << 16))(CENTRE)[0]

    for mean in (of_noise, of_latents):
        assert jax.jit(jax.grad(mean))(0.5) == pytest.approx(slope, rel=0.03)


def test_a_local_limit_refuses_a_moving_threshold():
    def share(t):
        model = FLAT.replace(edges=jg.Bernoulli(mean_degree=2))
        law = jg.local_limit(jg.SumConv(same), model, same, jax.random.key(0), nodes=256, graphs=16)
        return law.expect(lambda x, z: z[0] > t).value

    with pytest.raises(ValueError, match="jump in the function"):
        jax.grad(share)(0.5)
