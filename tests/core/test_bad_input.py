"""Bad input fails at once, with a message that names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    coarse,
    column,
    gaussian_model,
    identity,
    make_layer,
    make_net,
)

import jgnnlimit as jg

KEY, MODEL, CONV = jax.random.key(0), gaussian_model(2), jg.Conv(identity)
ONES, Z = np.ones((3, 3)), np.arange(6.0).reshape(3, 2)
pytestmark = pytest.mark.usefixtures("quick_compilation")


def study(lim=None, key=KEY, **options):
    lim = lim or jg.limit(CONV, MODEL, identity, resolution=-4)
    return jg.convergence_study(lim, key, **{"sizes": [8], "repeats": 1} | options)


CASES = {
    "n must be at least 2": lambda: MODEL.sample(KEY, 1),
    "n must be at most": lambda: MODEL.sample(KEY, 10**9),
    "dim must be at most": lambda: jg.Uniform(10**9),
    "parts must have one dimension": lambda: jg.Mixture([jg.Normal(1), jg.Normal(2)]),
    "scale must not be negative": lambda: jg.Normal(1, scale=-1),
    "a view is one of": lambda: jg.View(CONV, "all"),
    "the model has no noise": lambda: jg.limit(CONV, MODEL, identity, resolution=-4)(Z, Z),
    "and noise of width 3": lambda: jg.limit(CONV, MODEL.replace(noise=jg.Normal(3)), identity),
    "n must be an integer": lambda: MODEL.sample(KEY, 1e3),
    "n sets a shape": lambda: jax.jit(MODEL.sample)(KEY, 5),
    "scale must be positive": lambda: jg.GaussianKernel(0),
    "dim must be at least 1": lambda: jg.Uniform(0),
    "low < high": lambda: jg.Box([0, 1], [1, 1]),
    "masses must be finite, non-negative": lambda: jg.Discrete(Z, [1, -1, 1]),
    r"masses must have shape \(3,\)": lambda: jg.Discrete(Z, [1, 1]),
    r"points must have shape \(atoms, dim\)": lambda: jg.Discrete([1, 2]),
    r"density must lie in \[0, bound\]": lambda: jg.Density(jg.Uniform(1), lambda x: 2 * x[0], bound=1),
    "for an array of points use Discrete": lambda: jg.point_cloud(np.eye(3), radius=0.5),
    "call sample.key, n. with a key": lambda: MODEL.sample(0, 10),
    "knows its nodes only by their numbers": lambda: jg.mae(coarse(jg.Conv(identity)), jg.as_graph(1 - np.eye(3))),
    "distribution must sample an array of shape": lambda: jg.RandomGraphModel(MODEL.kernel, lambda key, n: jnp.ones(n)),
    "distribution ignores its key": lambda: jg.RandomGraphModel(MODEL.kernel, lambda key, n: np.random.rand(n, 2)),
    "kernel is traced by JAX": lambda: jg.RandomGraphModel(lambda x, y: 1.0 if x[0] < y[0] else 0.0, jg.Uniform(1)),
    "signal is traced by JAX": lambda: jg.limit(CONV, MODEL, lambda x: np.sin(x)),
    "signal cannot take a vector": lambda: jg.limit(CONV, MODEL, lambda x: x[:, :1]),
    r"use Update\(layer, activation": lambda: jg.MPGNN([CONV, jax.nn.relu])(jg.DenseGraph(ONES), Z),
    "rngs must be": lambda: jg.MLP((1, 1), rngs=0),
    "neighbors must be at most": lambda: jg.counterpart(CONV, MODEL, identity, Z, KEY, neighbors=10**11),
    "kernel must return a scalar": lambda: jg.RandomGraphModel(lambda x, y: x * y, jg.Uniform(2)),
    "kernel's values must be symmetric": lambda: jg.RandomGraphModel(lambda x, y: x[0], jg.Uniform(2)),
    r"kernel's values must lie in \[0, 1\]": lambda: jg.RandomGraphModel(jnp.dot, jg.Uniform(5)),
    "sparsity must lie in": lambda: jg.Bernoulli(2),
    "connectivity must be symmetric": lambda: jg.block_model([[1, 0], [1, 1]]),
    r"weights must have shape \(n, n\)": lambda: jg.DenseGraph(Z),
    "weights must be symmetric": lambda: jg.DenseGraph(np.triu(ONES)),
    "mask must have the shape": lambda: jg.DenseGraph(ONES, mask=Z),
    "stores no matrix": lambda: MODEL.sample(KEY, 10**6).to_dense(),
    "permutation must hold each": lambda: jg.DenseGraph(ONES).relabel([0, 0, 1]),
    "features must have 3 rows": lambda: CONV(jg.DenseGraph(ONES), Z[:2]),
    "features must be finite, but row 1": lambda: CONV(jg.DenseGraph(ONES), [[0], [np.nan], [0]]),
    "widths do not chain": lambda: jg.MPGNN([make_layer("conv", 2, 3), make_layer("max", 4, 1)]),
    r"layers\[0\]: psi cannot take a vector of width 2": lambda: jg.limit(make_layer("conv", 3, 1), MODEL, identity),
    "psi must return one vector": lambda: jg.Conv(jnp.sum)(jg.DenseGraph(ONES), Z),
    "psi must be a function": lambda: jg.Conv(3),
    "exactly one of c and logits": lambda: jg.Attention(identity),
    "c must be positive": lambda: jg.Attention(identity, lambda u, v, w: u[0] - v[0])(jg.DenseGraph(ONES), Z),
    "F needs a `mask`": lambda: jg.Aggregation(lambda z, others, w: z)(jg.DenseGraph(ONES, mask=ONES), Z),
    "signal must return one vector": lambda: jg.limit(CONV, MODEL, jnp.sum),
    "use Sobol": lambda: jg.limit(CONV, gaussian_model(20), identity, rule=jg.GaussLegendre(8)),
    r"x must have shape \(..., 2\)": lambda: jg.limit(CONV, MODEL, identity, resolution=-4)(ONES),
    "blocks, from 0 to 1": lambda: jg.limit(CONV, jg.block_model(np.eye(2)), identity)(np.array([2.0])),
    "must carry its latents": lambda: jg.mae(jg.limit(CONV, MODEL, identity, resolution=-4), jg.DenseGraph(ONES)),
    "sizes must be distinct": lambda: study(sizes=[8, 8]),
    "at most 2\\^24": lambda: study(sizes=[10**9]),
    "repeats must be at least 1": lambda: study(repeats=0),
    "key must be one key": lambda: study(key=0),
    "a readout is": lambda: study(readout="sum"),
    "NaN or inf": lambda: study(jg.limit(CONV, MODEL, lambda x: jnp.log(x - 0.5), resolution=-4)),
    "finite and non-negative": lambda: jg.as_graph(-ONES),
    "edge_index must be integers of shape": lambda: jg.as_graph(edge_index=Z),
    "nodes are too many": lambda: jg.as_graph(edge_index=[[0, 10**12], [10**12, 0]]),
    "no weights to train": lambda: jg.train(CONV, lambda net, key: 0.0, None, KEY, steps=1),
}


@pytest.mark.slow
@pytest.mark.parametrize("message", CASES)
def test_message(message):
    with pytest.raises((ValueError, TypeError), match=message):
        CASES[message]()


@pytest.mark.usefixtures("float32")
def test_stacked_networks_are_sent_to_vmap():
    nets = jax.tree.map(lambda *weights: jnp.stack(weights), *(make_net(["conv"], 2, seed=seed) for seed in (0, 1, 2)))
    with pytest.raises(ValueError, match="stack of 3 networks.*vmap"):
        jg.limit(nets, MODEL, identity)


def test_an_absurd_number_of_draws_is_refused():
    with pytest.raises(ValueError, match="draws must be at most"):
        jg.theory.predict_mae(coarse(CONV), KEY, 100, draws=10**13)


def test_sobol_refuses_other_sizes():
    with pytest.raises(ValueError, match="power of two, such as 1024"):
        jg.Sobol(1000)


@pytest.mark.usefixtures("float32")
def test_large_integer_features_keep_their_size():
    times = np.array([[1_700_000_000_000], [1_800_000_000_000]])
    np.testing.assert_allclose(CONV(jg.DenseGraph(np.ones((2, 2))), times), times[::-1], rtol=1e-6)


def test_a_node_or_block_that_does_not_exist_is_nan_under_jit():
    blocks = jg.limit(CONV, jg.block_model([[0.8, 0.2], [0.2, 0.4]]), jnp.ones_like)
    nodes = jg.limit(CONV, jg.SubgraphModel(1 - np.eye(2)), column(7, 9))
    for lim, last in (blocks, 0.3), (nodes, 7):
        np.testing.assert_allclose(jax.jit(lambda x, lim=lim: lim(x))(column(-1, 1, 2)), column(np.nan, last, np.nan))
        with pytest.raises(ValueError, match="from 0 to 1"):
            lim(column(np.nan))


def test_a_table_is_no_sampler():
    with pytest.raises(TypeError, match="use Discrete"):
        jg.RandomGraphModel(jg.GaussianKernel(), pytest.importorskip("pandas").DataFrame(Z))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: jg.RandomGraphModel(jg.Uniform(2), jg.GaussianKernel()), "the kernel comes first"),
        (lambda: jg.RandomGraphModel(jg.GaussianKernel, jg.Uniform(2)), r"an instance, such as GaussianKernel\("),
        (lambda: jg.MPGNN([jg.Conv]), r"an instance, such as Conv\("),
    ],
)
def test_swapped_arguments_and_classes_are_named(make, cause):
    with pytest.raises(TypeError, match=cause):
        make()


def test_a_sampler_with_an_attribute_faces_is_not_taken_for_a_mesh():
    class OnMesh:
        faces = ((0, 1, 2),)

        def sample(self, key, n):
            return jnp.full((n, 2), 0.25)

    np.testing.assert_array_equal(jg.RandomGraphModel(jg.GaussianKernel(), OnMesh()).sample(KEY, 3).latents, 0.25)
