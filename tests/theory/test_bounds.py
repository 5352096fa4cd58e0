"""The proved bound on the MAE."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import gaussian_model, gram, identity, make_net, numpy_net

import jgnnlimit as jg
from jgnnlimit import theory
from jgnnlimit._theory.bound.intervals import Interval, enclose

KEY = jax.random.key(0)


def maes(lim, n, graphs):
    return np.asarray(jax.lax.map(lambda key: jg.mae(lim, lim.model.sample(key, n)), jax.random.split(KEY, graphs)))


class Doubled(jg.Conv):
    def aggregate(self, neighbors):
        return 2 * super().aggregate(neighbors)


def hard_case(kind):
    """Models on which the concentration inequalities are nearly tight."""
    if kind == "max":
        return jg.limit(jg.MaxConv(identity), jg.RandomGraphModel(lambda x, y: 1.0, jg.Uniform(1)), identity)
    rng = np.random.default_rng(0)
    table, signs = np.triu(rng.integers(0, 2, (1024, 1024))), jnp.asarray(rng.choice([-1.0, 1.0], (1024, 1)))
    layer = {
        "conv": jg.Conv(jnp.ones_like),
        "normalized": jg.NormalizedConv(identity),
        "update": jg.Update(jg.Conv(jnp.ones_like), own=jnp.sin, activation=lambda z: jax.nn.relu(3 * z)),
        "attention": jg.Attention(identity, lambda u, v, w: 0.9 + 0.1 * w),
    }[kind]
    return jg.limit(layer, jg.block_model(np.maximum(table, table.T)), lambda x: signs[x[0].astype(int)])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["conv", "normalized", "update", "attention", "max"])
def test_hard_cases_obey_the_bound_but_not_a_third_of_it(kind):
    lim = hard_case(kind)
    errors, bound = maes(lim, 512, 200), theory.mae_bound(lim, 512)
    assert np.mean(errors > bound) <= 0.05 < np.mean(errors > bound / 3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["conv", "normalized", "max"])
def test_one_layer_is_within_twenty_times_the_quantile(kind):
    lim = jg.limit(make_net([kind], 2, 4), gaussian_model(2), identity, resolution=-1)
    assert 1 <= theory.mae_bound(lim, 512) / np.quantile(maes(lim, 512, 100), 0.95) <= 20


@pytest.mark.slow
def test_errors_that_double_at_each_layer():
    # With W = 1 and ψ(z) = 2z, a bound whose stability constant is 3 times too small fails.
    model = jg.RandomGraphModel(lambda x, y: 1.0, jg.Discrete([[-1.0], [1.0]]))
    for layer in jg.Conv, jg.NormalizedConv:
        deep, shallow = (jg.limit(jg.MPGNN([layer(lambda z: 2 * z)] * depth), model, identity) for depth in (6, 1))
        step = theory.mae_bound(shallow, 512, rho=0.05 / 6)
        assert theory.mae_bound(deep, 512) == pytest.approx(6 * 32 * step)
        assert 6 * 32 * step / 3**5 < np.quantile(maes(deep, 512, 200), 0.95) < 6 * 32 * step


@pytest.mark.slow
def test_values_by_hand():
    n, model = 10**6, gaussian_model(2)
    t = np.sqrt(np.log(2 * n * 2 / 0.05) / (2 * (n - 1)))
    t3, degree = np.sqrt(np.log(2 * n * 3 / 0.05) / (2 * (n - 1))), 0.7468241328**2
    shift = (1 - np.exp(-2)) * t3
    radius = np.sqrt(np.log(n * 2 / 0.05) / ((n - 1) / 4)) / 2
    for layer, expected in [
        (jg.Conv(identity), t),
        (jg.NormalizedConv(identity), t / 0.7468241328**2),
        (jg.Attention(identity, lambda u, v, w: 1 + v[0]), 2 * t),
        (jg.Update(jg.Conv(identity), own=jnp.cos, activation=lambda z: jax.nn.relu(2 * z)), 2 * t),
        (jg.Update(jg.Conv(identity), combine=lambda own, z: (2 + own) * z), 3 * t),
        (jg.View(jg.NormalizedConv(identity), "everyone"), t + 1 / (n - 1)),
        (jg.SymmetricConv(identity), shift / degree / np.sqrt(degree - shift) + t3 / degree),
        (jg.MaxConv(identity), (np.sqrt(4 / np.e) + 1) * radius),
    ]:
        assert theory.mae_bound(jg.limit(layer, model, identity, resolution=-5), n) == pytest.approx(expected)


def test_attention_pays_for_the_error_in_its_weights():
    n, model = 10**8, jg.RandomGraphModel(lambda x, y: 1.0, jg.Uniform(1))
    net = jg.MPGNN([jg.Conv(identity), jg.Attention(identity, logits=lambda u, v, w: 3 * v[0])])
    t = np.sqrt(np.log(2 * n * 2 / 0.05) / (2 * (n - 1)))
    assert theory.mae_bound(jg.limit(net, model, identity, resolution=-5), n) == pytest.approx(
        t * (1 + 3 / 2 + np.e**3)
    )


@pytest.mark.slow
@pytest.mark.parametrize("kinds", ["gat conv max", "max normalized gatv2", "gatv2 sage gat", "symmetric max sage"])
def test_mixed_networks_on_atoms(kinds):
    rng, kinds, seed, n = np.random.default_rng(0), kinds.split(), 0, 10**9
    points = rng.random((5, 2))
    net, w = make_net(kinds, 2, seed=seed), gram(points, points)
    exact = numpy_net(kinds, net, w, np.ones((5, 5)), points)
    counts = rng.multinomial(n, [0.2] * 5, 100)[:, None] - np.eye(5)
    worst = max(np.abs(numpy_net(kinds, net, w, mass, points) - exact).max() for mass in counts)
    lim = jg.limit(net, jg.RandomGraphModel(jg.GaussianKernel(), jg.Discrete(points)), identity)
    assert 0 < worst <= theory.mae_bound(lim, n) < 0.1


@pytest.mark.parametrize(
    "function",
    [
        make_net(["conv"], 3, 4).layers[0].psi,
        lambda z: jax.nn.relu(z) * jnp.sin(3 * z[::-1]) - jnp.cos(z) ** 3,
        lambda z: jax.nn.sigmoid(z @ np.arange(-3.0, 3).reshape(3, 2)) / (1 + jnp.sum(z**2)),
        lambda z: jnp.concatenate([jnp.log(1 + jnp.exp(z)), jnp.sqrt(2 + jnp.abs(z)), jnp.minimum(z[:1], z[1:2])]),
    ],
)
def test_interval_arithmetic_encloses_samples(function):
    rng, on_rows = np.random.default_rng(0), jax.jit(jax.vmap(lambda z: function(z)))
    for _ in range(20):
        low, side, gap = rng.normal(size=3), rng.exponential(size=3), 0.1 * rng.random(3)
        first = low + side * rng.random((500, 3))
        second = np.clip(first + gap * rng.choice([-1, 1], (500, 3)), low, low + side)
        out, values = enclose(function, Interval(low, low + side, gap)), on_rows(first)
        assert (out.low - 1e-12 <= values).all() and (values <= out.high + 1e-12).all()
        assert (np.abs(values - on_rows(second)) <= out.gap + 1e-12).all()


@pytest.mark.slow
def test_what_is_missing_or_violated_is_named():
    def bound(layer, model=None, n=1000, **options):
        return theory.mae_bound(jg.limit(layer, model or gaussian_model(1), identity, resolution=-5), n, **options)

    with pytest.raises(ValueError, match=r'constants\["layers\[0\].psi"\] is missing.*floor'):
        bound(jg.Conv(jnp.floor))
    assert bound(jg.Conv(jnp.floor), constants={"layers[0].psi": theory.Constants(low=0, high=1)}) == bound(
        jg.Conv(identity)
    )
    radius = jg.RandomGraphModel(jg.RadiusKernel(0.1), jg.Uniform(1))
    ramp = jg.RandomGraphModel(jg.GaussianKernel(), jg.Density(jg.Uniform(1), lambda x: x[0], bound=1))
    guess = theory.estimate_volume_retention(ramp.distribution, KEY, r0=0.5, samples=1000)
    for arguments, options, cause in [
        ((jg.Conv(identity), gaussian_model(1, edges=jg.Bernoulli())), {}, "not Bernoulli edges.*simulation"),
        ((jg.Join([jg.Conv(identity), 0]),), {}, "no proof for layers.0., a Join.*simulation"),
        ((jg.Update(Doubled(identity)),), {}, "no proof for layers.0..layer, a Doubled"),
        ((jg.Update(jg.Conv(identity), activation=jnp.floor),), {}, r'"layers\[0\].activation"\] is missing'),
        ((jg.Conv(identity), jg.RandomGraphModel(jg.GaussianKernel(), jg.Normal(1))), {}, "Normal, which is unbounded"),
        ((jg.SymmetricConv(identity), radius), {"n": 50}, "may be isolated"),
        ((jg.MaxConv(identity), radius), {}, "radius kernel is not continuous"),
        ((jg.NormalizedConv(identity), radius), {"n": 50}, "may be isolated"),
        ((jg.MaxConv(identity), ramp), {}, "volume retention of a Density is not known"),
        ((jg.MaxConv(identity), ramp), {"retention": guess}, "not an estimate"),
        ((jg.NormalizedConv(identity), gaussian_model(1, 0.04)), {"n": 4}, "may be isolated"),
        ((jg.Conv(identity),), {"rho": 1.5}, "rho must lie"),
    ]:
        with pytest.raises(ValueError, match=cause):
            bound(*arguments, **options)


def test_symmetric_normalisation_pays_for_the_error_in_the_degrees():
    # A rare block that hangs on a common one: the output there is sqrt(its degree / the other's), with no sampling
    # error but that of the degrees.
    table, n = np.array([[0.0, 1.0], [1.0, 0.0]]), 10**6
    lim = jg.limit(jg.SymmetricConv(jnp.ones_like), jg.block_model(table, [0.9, 0.1]), identity)
    rare = np.random.default_rng(0).binomial(n, 0.1, 1000)
    errors = np.abs(np.sqrt((n - rare) / rare) - 3)
    assert 1 < theory.mae_bound(lim, n) / np.quantile(errors, 0.95) < 20


@pytest.mark.slow
def test_noise_and_mixtures_are_bounded_through_their_supports():
    n, two = 10**4, jg.Mixture([jg.Box([0], [1]), jg.Discrete([[3.0]])])
    t = np.sqrt(np.log(2 * n / 0.05) / (2 * (n - 1)))
    for psi, noise, spread in (identity, two, 3 + 1), (jnp.tanh, jg.Normal(1), 2):
        model = jg.block_model(np.ones((2, 2)), noise=noise)
        lim = jg.limit(jg.Conv(psi), model, lambda x, noise: jnp.arange(2)[x[0].astype(int)] + noise, resolution=-5)
        assert theory.mae_bound(lim, n) == pytest.approx(spread * t)
    with pytest.raises(ValueError, match="a maximum, on a model with noise"):
        theory.mae_bound(jg.limit(jg.MaxConv(jnp.sin), model.replace(noise=two), jnp.add, resolution=-5), n)


@pytest.mark.slow
def test_a_subclass_keeps_no_constants_of_its_parent():
    class Wider(jg.Uniform):
        def sample(self, key, n):
            return 10 * super().sample(key, n)

    lim = jg.limit(jg.Conv(identity), jg.RandomGraphModel(lambda x, y: 1.0, Wider(1)), identity)
    with pytest.raises(ValueError, match="only samples of it are known"):
        theory.mae_bound(lim, 100)
    assert theory.predict_mae(lim, KEY, 100).mean() == pytest.approx(np.sqrt(2 / np.pi / 12), rel=0.1)


@pytest.mark.filterwarnings("error")
def test_a_bound_that_is_only_the_range_says_so():
    sharp = jg.Attention(identity, logits=lambda u, v, w: 8 * v[0])
    for layer in sharp, jg.Update(sharp, own=identity):
        lim = jg.limit(layer, gaussian_model(1), identity, resolution=-2)
        with pytest.warns(UserWarning, match="only what the range of the outputs gives"):
            assert theory.mae_bound(lim, 10**6) == pytest.approx(1)
        assert theory.mae_bound(lim, 10**12) < 0.1


def test_required_size_inverts_the_bound():
    lim = jg.limit(make_net(["conv", "max"], 2), gaussian_model(2), identity, resolution=-5)
    n = theory.required_size(lim, 0.01, method="bound")
    assert n.basis == "proved" and theory.mae_bound(lim, n) <= 0.01 < theory.mae_bound(lim, int(0.99 * n))


def test_a_negative_zero_hides_no_infinite_slope():
    assert enclose(lambda x: jnp.maximum(jnp.sqrt(-x), 0), Interval(-np.ones(1), np.zeros(1), np.ones(1))).gap == np.inf


def test_a_bound_is_not_made_of_values_that_changed_after_the_limit():
    gain = [100.0]
    lim = jg.limit(jg.Conv(lambda z: gain[0] * z), jg.block_model(np.ones((2, 2))), identity)
    gain[0] = 1.0
    with pytest.raises(ValueError, match="has changed since this limit was built"):
        theory.mae_bound(lim, 1000)


def test_a_radius_that_spans_the_support_gives_the_degree_one():
    model, n = jg.RandomGraphModel(jg.RadiusKernel(2.0), jg.Sphere(2)), 10**4
    lim = jg.limit(jg.NormalizedConv(identity), model, identity, resolution=-5)
    assert theory.mae_bound(lim, n) == pytest.approx(2 * np.sqrt(np.log(2 * n * 2 / 0.05) / (2 * (n - 1))))
