"""Whatever is refused or infinite outside `jit` is NaN or infinite inside it, and all else is the same there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from support import gaussian_model, identity, one

import jgnnlimit as jg

pytestmark = [
    pytest.mark.usefixtures("float32", "quick_compilation"),
    pytest.mark.filterwarnings("ignore:The limit is unresolved"),
]


def scaled(t, z):
    return t * z


def power(t, x):
    return x**-t


def total(t, own, others, w):
    return w @ others / len(w) * jnp.where(t > 0.5, len(w), 1)


def cluster(t, y):
    return 1 + 2000 * t * jnp.exp(-((y - 0.46) ** 2).sum() / (2 * 0.002**2))


def direction(t, own, other):
    return jnp.where(t > 0.5, jnp.sign(other - own), other)


def rare_excess(t, x, y):
    return 0.5 + t * (x[0] > 0.9995) * (y[0] > 0.9995)


def partly_divided(t, z):
    return z[:1] / jnp.where(t > 0.5, 1, z[1])


def setup(name, t):
    """A network, a model, a signal and options, whose limit is in order for t near 0 and not for t near 1."""
    line, mean, coarse = gaussian_model(1), jg.NormalizedConv(identity), {"resolution": -3}
    if name == "small ball":
        return (
            mean,
            jg.RandomGraphModel(jg.RadiusKernel(0.3 * 1e-4**t), jg.Uniform(1)),
            identity,
            {"rule": jg.Sobol(512)},
        )
    if name == "inherited":
        sharp = jg.Attention(identity, logits=Partial(lambda t, own, other, w: 9000**t * other[0], t))
        return jg.MPGNN([sharp, mean]), line, identity, {"rule": jg.Sobol(512)}
    if name == "heavy tail":
        return mean, line, Partial(power, t), coarse
    if name == "infinite maximum":
        return (
            jg.MaxConv(Partial(lambda t, z: jnp.minimum(z, 100**t), t)),
            jg.RandomGraphModel(one, jg.Normal(1)),
            identity,
            coarse,
        )
    if name == "missed cluster":
        points = jg.Density(jg.Uniform(2), Partial(cluster, jnp.round(t)), bound=2001)
        return mean, line.replace(distribution=points), identity, {"rule": jg.GaussLegendre(10)}
    if name == "nearest neighbours":
        return (
            jg.PairConv(Partial(direction, t), reduce="max"),
            jg.point_cloud(jg.Uniform(1), neighbors=3),
            identity,
            coarse,
        )
    if name == "kernel above 1":
        return mean, jg.RandomGraphModel(Partial(rare_excess, t), jg.Uniform(1)), identity, coarse
    if name == "sum":
        sums = jg.SumConv(lambda z: jnp.append(z, 1))
        return jg.Update(sums, activation=Partial(partly_divided, t)), line, identity, coarse
    return jg.Aggregation(Partial(total, t)), line, identity, coarse


NAMES = ["small ball", "inherited", "heavy tail", "infinite maximum", "missed cluster", "nearest neighbours"]
NAMES += ["kernel above 1", "sum", "aggregation"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "sum" else pytest.mark.slow) for name in NAMES]
)
def test_eager_calls_jit_and_vmap_agree(name):
    def answer(t):
        net, model, signal, options = setup(name, t)
        lim, x = jg.limit(net, model, signal, **options), np.full(model.distribution.dim, 0.4, "float32")
        return lim(x), lim.error(x)

    rng = np.random.default_rng(NAMES.index(name))
    good, bad = jnp.float32(rng.uniform(0, 0.1)), jnp.float32(rng.uniform(0.9, 1))
    value, error = answer(good)
    assert error < 0.01
    try:
        assert answer(bad)[1] == np.inf
    except ValueError:
        assert name in ("kernel above 1", "sum", "aggregation")
    values, errors = jax.jit(jax.vmap(answer))(jnp.stack([good, bad]))
    np.testing.assert_allclose(values[0], value, rtol=1e-5)
    np.testing.assert_allclose(errors[0], error, rtol=0.01, atol=1e-6)
    assert errors[1] == np.inf and np.isnan(values[1]).all() == (name in ("sum", "aggregation"))
