"""Studies of a sparsity that is valid only at some sizes, and of a limit that cannot tell its error."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import gaussian_model, identity

import jgnnlimit as jg
from jgnnlimit._limits.model_solver import ModelSolver

KEY = jax.random.key(0)
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float32", "quick_compilation")]


def limit_with(sparsity):
    return jg.limit(jg.Conv(identity), jg.block_model(np.ones((2, 2)), edges=jg.Bernoulli(sparsity)), identity)


def test_a_sparsity_need_be_valid_only_at_the_sizes_asked_for(tmp_path):
    lim = limit_with(lambda n: (300 / n) ** 0.5)
    first = jg.convergence_study(lim, KEY, sizes=[600], repeats=2, path=tmp_path)
    extended = jg.convergence_study(lim, KEY, sizes=[500, 600], repeats=2, path=tmp_path)
    np.testing.assert_allclose(extended.mean_degrees, np.sqrt(300 * extended.sizes), rtol=0.01)
    assert (extended.mae[1] == first.mae[0]).all()
    with pytest.raises(ValueError, match="another set-up .the sparsities differ"):
        jg.convergence_study(limit_with(lambda n: (400 / n) ** 0.5), KEY, sizes=[600], repeats=2, path=tmp_path)
    with pytest.raises(ValueError, match="sparsity must lie in"):
        jg.convergence_study(lim, KEY, sizes=[200], repeats=2)
    listed = jg.convergence_study(limit_with(lambda n: {600: 0.5**0.5}[n]), KEY, sizes=[600], repeats=2)
    assert (listed.mae == first.mae).all()


def test_an_infinite_limit_error_is_said_saved_and_drawn(tmp_path, monkeypatch):
    lim = limit_with(0.5)
    monkeypatch.setattr(ModelSolver, "_estimate", lambda *_: jnp.inf)
    for repeats in 2, 3:
        with pytest.warns(UserWarning, match="cannot tell its own error at n = 300, 600"):
            jg.convergence_study(lim, KEY, sizes=[300, 600], repeats=repeats, readout="mean", path=tmp_path)
    study = jg.load_study(tmp_path)
    assert np.isinf(study.table()["limit_error"]).all() and not study.resolved.any() and len(study.notes) == 1
    assert repr(study).count("limit unknown") == 2
    assert "unresolved" in study.plot().get_legend_handles_labels()[1]


def test_a_slow_limit_gives_its_full_value_where_the_mae_is_set(monkeypatch):
    lim, outputs = jg.limit(jg.Conv(identity), gaussian_model(1), identity), ModelSolver.outputs

    def roughly(solver, points, depths=(-1,), *, quickly=False):
        return [values + 0.002 * quickly * np.cos(50 * points.latents) for values in outputs(solver, points, depths)]

    monkeypatch.setattr(ModelSolver, "is_slow", True)
    monkeypatch.setattr(ModelSolver, "outputs", roughly)
    study = jg.convergence_study(lim, KEY, sizes=[50], repeats=5, refinements=0)
    graphs = (lim.model.sample(jax.random.fold_in(jax.random.fold_in(KEY, 50), repeat), 50) for repeat in range(5))
    np.testing.assert_allclose(study.mae[0], [jg.mae(lim, graph) for graph in graphs], atol=1e-6)
