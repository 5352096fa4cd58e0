"""Equal code is compiled once, and code that differs is not shared."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import FLAT, coarse, counting_compilations, gaussian_model, gram, identity, make_net

import jgnnlimit as jg

KEY = jax.random.key(0)
X = np.array([[0.3], [0.9]])
ATOMS = jg.RandomGraphModel(jg.GaussianKernel(), jg.Discrete(X), self_loops=True)
GRAPH = jg.LatentGraph(ATOMS.kernel, X, self_loops=True)
W = gram(X, X)
pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_a_new_lambda_over_other_arrays_compiles_nothing():
    def answer(factor, width):
        factors, widths = np.array([factor]), jnp.array([width])
        model = jg.RandomGraphModel(lambda x, y: jnp.exp(-jnp.sum(widths * (x - y) ** 2)), jg.Uniform(1))
        net = jg.MPGNN([jg.Conv(lambda z: jax.nn.relu(factors * z))])
        lim, graph = jg.limit(net, model, lambda x: x + factors, resolution=-4), model.sample(KEY, 5)
        return jg.mae(lim, graph), lim.error(X), net(graph, graph.latents)

    first = answer(2.0, 1.0)
    with counting_compilations() as compiled:
        second = answer(3.0, 2.0)
    assert not compiled and first[0] != second[0]


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize(("kind", "most"), [("conv", 4), ("attention", 4), ("max", 6)])
def test_a_first_answer_compiles_few_programs_whatever_the_depth_and_the_size(kind, most):
    def compilations(depth, nodes):
        net = make_net([kind] * depth, 2)
        graph = gaussian_model(2).sample(KEY, nodes)
        with counting_compilations() as compiled:
            lim = jg.limit(net, gaussian_model(2), identity, resolution=-3)
            lim(graph.latents), lim.error(graph.latents)
        return len(compiled)

    jax.clear_caches()
    assert 0 < compilations(3, 100) <= most
    assert compilations(8, 100) <= 1  # The check against a sample takes the whole program.
    assert compilations(3, 333) == 0


def test_functions_that_differ_only_in_their_derivative_share_no_code():
    def reversed_by(factor):
        same = jax.custom_vjp(identity)
        same.defvjp(lambda z: (z, None), lambda _, cotangent: (factor * cotangent,))
        return jax.grad(lambda z: jg.Conv(same)(GRAPH, z).sum())(X)

    for factor in -1.0, -3.0:
        np.testing.assert_allclose(reversed_by(factor)[:, 0], factor * W.mean(0))


def test_tables_are_computed_once_for_eager_calls_and_inside_a_closure(monkeypatch):
    lim = jg.limit(make_net(["conv", "conv"], 1), gaussian_model(1), identity, resolution=-3)
    before = lim(X), lim.error(X)
    monkeypatch.setattr("jgnnlimit._limits.model_solver.solve", None)
    assert (lim(X) == before[0]).all() and lim.error(X) == before[1]
    np.testing.assert_allclose(jax.jit(lambda x: lim(x))(X), before[0])


def test_the_same_functions_are_not_compiled_again():
    def psi(z):
        return jnp.sin(z * np.array([2.0]))

    coarse(jg.Conv(psi), FLAT)(X)
    with counting_compilations() as compiled:
        coarse(jg.Conv(psi), FLAT)(X)
        assert not compiled
        coarse(jg.Conv(jnp.cos), FLAT)(X)
        assert compiled


@pytest.mark.usefixtures("float32")
def test_new_weights_keys_and_scales_do_not_retrace():
    @jax.jit
    @chex.assert_max_traces(1)
    def mae(net, model, key):
        return jg.mae(jg.limit(net, model, identity, resolution=-4), model.sample(key, 16))

    chex.clear_trace_counter()
    models = [gaussian_model(2, jnp.asarray(1 + k / 20)) for k in range(20)]
    values = [float(mae(make_net(["conv"], 2, seed=k), models[k], jax.random.key(k))) for k in range(20)]
    assert len(set(values)) == 20
