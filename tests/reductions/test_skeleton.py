"""The skeleton vouches only for right rows, and what it leaves to the tiles is right too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from support import identity, uneven

import jgnnlimit as jg
from jgnnlimit._reductions import latent, skeleton, weight_code

N = 3000
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("at_any_size")]


@pytest.fixture
def at_any_size(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(skeleton, "largest_rank", lambda targets, sources, cost: 128 * (min(targets, sources) > 1024))
    yield
    jax.clear_caches()


@pytest.fixture
def repairs(monkeypatch):
    """The share of the rows that each reduction left to the tiles."""
    shares, repair = [], latent.repair

    def counting(values, doubted, *rest):
        jax.debug.callback(lambda share: shares.append(float(share)), doubted.mean())
        return repair(values, doubted, *rest)

    monkeypatch.setattr(latent, "repair", counting)
    return shares


def mixture(p, x, y):
    """A smooth kernel, and every kind of trouble by the amounts in `p`. The third coordinate is a label."""
    squared = (x[0] - y[0]) ** 2 + (x[1] - y[1]) ** 2
    kink = jnp.maximum(p["kink"] * (x[0] - y[1]), 0)
    background = jnp.exp(kink - squared * p["rate"]) + p["tail"] / (1 + squared * p["rate"])
    rough = p["ball"] * jax.nn.sigmoid(1000 * (p["radius"] ** 2 - squared))
    rough += p["bump"] * jnp.exp(-squared / p["radius"] ** 2)
    steps = p["steps"] * ((x[0] > 0.3) == (y[1] > 0.6))
    groups = (p["between"] * (x[2] == 2) + p["within"] * (x[2] == 1)) * (y[2] == 1)
    groups += p["hidden"] * (abs(x[0] - 0.4) < 0.001) * (abs(y[0] - 0.7) < 0.001)
    return background * jnp.where((x[2] > 0) | (y[2] > 0), p["apart"], 1) + rough + steps + groups


def trouble(rng, n):
    """Random amounts, points and messages, each with some chance of being awkward."""

    def sometimes(chance, low, high):
        return 10 ** rng.uniform(low, high) * (rng.random() < chance)

    p = {name: sometimes(0.12, -3, 3) for name in ("ball", "bump", "steps", "tail", "between", "within", "hidden")}
    p |= {"rate": 10 ** rng.uniform(-1, 0.8), "radius": 10 ** rng.uniform(-3.5, -0.5), "kink": sometimes(0.3, -2, 0.3)}
    p["apart"] = float(rng.random() < 0.85)
    x = rng.random((n, 3)) * [1, 1, 0]
    if rng.random() < 0.3:
        x[:, :2] = 0.5 + rng.standard_t(rng.choice([2, 5, 50]), (n, 2)) / 8
    for label in 1, 2:
        x[rng.choice(n, rng.choice([1, 3, 20])), 2] = label
    if rng.random() < 0.5:
        x = x[np.lexsort(x.T)]
    z = uneven(np.clip(x, 0, 1))[rng.integers(5)] if rng.random() < 0.4 else np.sin(x @ rng.normal(size=(3, 2)) * 3)
    return jax.tree.map(np.float32, (p, x, z))


@pytest.mark.usefixtures("float32", "optimised")
def test_every_row_is_right_under_awkward_kernels(repairs):
    @functools.partial(jax.jit, static_argnames="quadratic")
    def conv(p, x, z, quadratic):
        return jg.Conv(identity)(jg.LatentGraph(Partial(mixture, p), x, quadratic=quadratic), z)

    rng = np.random.default_rng(0)
    cases = [trouble(rng, N) for _ in range(40)]
    # A faint bump, which both skeletons smooth alike, meets messages that only a few nodes send.
    x = np.float32(rng.random((N, 3)) * [1, 1, 0])
    faint = dict.fromkeys(cases[0][0], 0) | {"rate": 1, "apart": 1, "bump": 1e-3, "radius": 0.02}
    local = np.exp(-((x[:, :2] - 0.4) ** 2).sum(1, keepdims=True) / 0.02**2).repeat(2, 1)
    cases.append((jax.tree.map(np.float32, faint), x, local))
    for p, x, z in cases:
        exact, sizes = np.split(np.asarray(conv(p, x, np.hstack([z, np.abs(z)]), True)), 2, 1)
        assert (np.abs(conv(p, x, z, False) - exact) <= 1e-4 * sizes + 1e-30).all()
    assert sum(share < 0.05 for share in repairs) >= 10
    assert sum(share > 0 for share in repairs) >= 10


def cloud(dtype="float32"):
    x = np.random.default_rng(1).random((N, 2), dtype)
    return x, np.sin(x @ np.array([[2, -1, 1, 0.5], [1, 2, -2, 1]], dtype))


SPIKES = {
    "ball": lambda u: 1.0 * (u < 1e-8),
    "choice": lambda u: jnp.where(u - 1e-8 < 0, 1, u),
    "guard": lambda u: jnp.where((gap := u - 1e-8) > 0, gap, 9),
    "threshold": lambda u: jnp.where(jnp.exp(-u * 100) > 1 - 1e-6, jnp.exp(-u * 100), 0),
    "Gaussian": lambda u: jnp.exp(-u / 1e-8),
    "power": lambda u: 0.5 ** (u / 1e-8),
    "high power": lambda u: (1 - u / 4) ** 1e7,
    "integer power": lambda u: (1 - u / 4) ** 10**7,
    "cone from abs": lambda u: abs(1 - 1e8 * u) + (1 - 1e8 * u),
    "overflow": lambda u: 1 / (1 + jnp.exp(1e12 * u - 9)),
    "cone": lambda u: jax.nn.relu(1e-8 - u) * 1e8,
    "pole": lambda u: 1 / (1 + (u * 1e8) ** 4),
    "window": lambda u: jnp.tanh(1e8 * (u + 1e-8)) - jnp.tanh(1e8 * (u - 1e-8)),
    "product": lambda u: jax.nn.sigmoid(9 - 1e9 * u) * jax.nn.sigmoid(9 - 2e9 * u),
}


@pytest.mark.usefixtures("float32")
def test_a_spike_on_one_pair_is_in_the_sum():
    def kernel(x, y):
        return 1e-3 * jnp.exp(-jnp.sum((x - y) ** 2)) + SPIKES["Gaussian"](jnp.sum((abs(x - y) - 0.2) ** 2)) / 2

    x, z = cloud()
    x[[10, 20]] = [[0.3, 0.4], [0.5, 0.6]]
    offsets = x.astype(float)[:, None] - x
    weights = 1e-3 * np.exp(-(offsets**2).sum(2)) + np.exp(-((abs(offsets) - 0.2) ** 2).sum(2) / 1e-8) / 2
    found = N * jg.Conv(identity)(jg.LatentGraph(kernel, x, self_loops=True), z)
    assert (np.abs(found - weights @ z) <= 1e-3 * (weights @ np.abs(z))).all()


def is_trusted(weight, dim=2):
    x = cloud()[0].reshape(-1, dim)[:128]
    return not (weight_code.may_jump(weight, x, x) or jax.jit(lambda x: weight_code.is_steep(weight, x, x))(x))


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("spike", SPIKES)
def test_the_code_shows_a_spike(spike):
    assert not is_trusted(lambda x, y: cauchy(x, y) + SPIKES[spike](jnp.sum((x - y - 0.2) ** 2)))


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("distance", [lambda v: jnp.sum(v**2), lambda v: v @ v, lambda v: abs(v).sum()])
def test_the_code_shows_a_pole_in_many_dimensions(distance):
    assert not is_trusted(lambda x, y: 1 + 1 / (1 + 1e8 * distance(x - y - 0.2)), dim=6)
    assert not is_trusted(lambda x, y: 1 + jnp.exp(-jnp.log1p(1e8 * distance(x - y - 0.2))), dim=6)
    assert is_trusted(lambda x, y: 1 / (1 + distance(x - y - 0.2)) ** 2, dim=6)


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize(
    "weight",
    [
        jg.GaussianKernel(0.15),
        lambda x, y: jnp.exp(jnp.log(jg.GaussianKernel(0.2)(x, y)) + x @ y),
        lambda x, y: jnp.exp(-(jnp.linalg.norm(1e6 * x - 1e6 * y) ** 2.0) / 1e12),
        lambda x, y: jnp.exp(jax.nn.leaky_relu(x[0] - y[1]) + 10 * x @ y),
        lambda x, y: jnp.clip(1e-3 * jax.nn.softplus(x @ y) / (1 + jnp.sum((x - y) ** 2)), 0, 1),
        lambda x, y: jax.nn.sigmoid(x @ y - 10),
        lambda x, y: 1 / (1 + jnp.exp(-40 * (x - 0.5) @ (y - 0.5))),
        lambda x, y: jnp.exp(jax.nn.elu(x - y).sum() - jnp.arccos(x @ y / 3)),
        lambda x, y: jnp.where((c := x @ y) < 0, jnp.nan, c),
        lambda x, y: jnp.array([0.5, 0.2, 0.1])[abs((3 * x[0]).astype(int) - (3 * y[0]).astype(int))],
        lambda x, y: jnp.array([[0.5, 0.1], [0.1, 0.7]])[(2 * x[0]).astype(int), (2 * y[0]).astype(int)],
    ],
)
def test_ordinary_weights_show_none(weight):
    assert is_trusted(weight)


def cauchy(x, y):
    return 1 / (1 + jnp.linalg.norm(x - y) ** 2)  # Its derivative is NaN at x = y, where there is no edge.


@pytest.mark.usefixtures("float32")
def test_heads_with_large_logits_and_lone_nodes_under_vmap(repairs):
    layer = jg.Attention(identity, logits=lambda u, v, w: jnp.log(w) + jnp.tanh(u[:2] - v[2:]) + 200 * u[0])
    x, z = cloud()
    clouds = np.stack([x, np.vstack([x[:-2], [[7, 7], [7, 7.1]]])]).astype("float32")
    run = jax.vmap(
        lambda x, quadratic: layer(jg.LatentGraph(jg.GaussianKernel(), x, quadratic=quadratic), z), (0, None)
    )
    np.testing.assert_allclose(run(clouds, False), run(clouds, True), atol=2e-5)
    assert len(repairs) == 2
    assert max(repairs) < 0.01


@pytest.mark.usefixtures("float32")
def test_slopes_are_right_where_they_have_a_higher_rank(repairs):
    x, z = cloud()

    def c(t, u, v, w):
        return w * jnp.exp(1e4 * t[0] * u[0] * v[0] + t[1] * u[1:] @ v[1:])

    def loss(t, z, quadratic):
        layer = jg.Attention(identity, Partial(c, t))
        return (layer(jg.LatentGraph(lambda x, y: 1.0, x, quadratic=quadratic), z) * x[:, :1]).sum()

    fast, slow = (jax.jit(jax.grad(functools.partial(loss, quadratic=q), (0, 1))) for q in (False, True))
    for t in np.float32([[5e-5, 0.5], [5e-5, 0]]):  # At 0 the rank drops, beside a far more sensitive parameter.
        (in_t, in_z), expected = fast(t, z), slow(t, z)
        np.testing.assert_allclose(in_t, expected[0], rtol=2e-4)
        np.testing.assert_allclose(in_z, expected[1], atol=2e-4 * np.abs(expected[1]).max())
    assert repairs[0] < 0.01
    assert repairs[-1] == 1


def test_higher_and_nested_derivatives_equal_those_of_tiles():
    x, z = cloud("float64")

    def derivatives(quadratic):
        def energy(a):
            return (jg.Conv(identity)(jg.LatentGraph(cauchy, a * x, quadratic=quadratic), z[:, :1]) ** 2).sum()

        def slope_in_a_factor(a):
            return jax.grad(lambda b: jax.lax.map(lambda a: b * energy(a), a[None])[0])(1.0)

        slope = jax.grad(energy)
        return jax.jit(lambda a: (jax.jvp(slope, (a,), (1.0,)), jax.jacfwd(slope_in_a_factor)(a)))(0.5)

    np.testing.assert_allclose(*(jax.tree.leaves(derivatives(q)) for q in (False, True)), rtol=1e-9)


@pytest.mark.usefixtures("float32")
def test_the_limit_and_its_status_equal_those_of_tiles(repairs):
    net = jg.Attention(identity, logits=lambda u, v, w: u @ v + jnp.log(w))
    x = np.random.default_rng(2).random((17_000, 2))
    models = [jg.RandomGraphModel(cauchy, jg.Uniform(2), quadratic=quadratic) for quadratic in (False, True)]
    fast, slow = (jg.limit(net, model, identity, rule=jg.Sobol(2048)) for model in models)
    np.testing.assert_allclose(fast(x), slow(x), atol=5e-6)
    np.testing.assert_allclose(fast.error(x), slow.error(x), atol=2e-5)
    assert max(repairs) < 0.01
