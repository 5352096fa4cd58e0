"""Neighbour sampling, against the laws of sampling without replacement."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import identity

import jgnnlimit as jg

pytestmark = pytest.mark.usefixtures("quick_compilation")
KEY, NODES = jax.random.key(0), 1200
# Node i hears the first DEGREES[i] nodes, each with a weight that names the sender.
DEGREES = np.arange(NODES) % 6
RECEIVERS, SENDERS = np.nonzero(np.arange(5) < DEGREES[:, None])
CHOICES = {"directed": "keep", "self_loops": "keep", "size": NODES}
MODEL = jg.NeighborSampling(jg.as_graph(edge_index=[SENDERS, RECEIVERS], edge_weight=(SENDERS + 1) / 5, **CHOICES))
FEATURES = np.stack([np.arange(NODES) == 0, np.full(NODES, 0.1)], 1).astype("float32")
MEAN = jg.MPGNN([lambda neighbors: neighbors.unweighted().mean(identity)])


def test_every_subset_of_the_neighbours_is_as_likely():
    draws = np.array([MODEL.sample(jax.random.key(seed), 2).to_scipy()[:, :5].toarray() for seed in range(10)])
    assert ((draws > 0).sum(2) == np.minimum(DEGREES, 2)).all() and not draws[:, np.arange(5) >= DEGREES[:, None]].any()
    np.testing.assert_allclose(draws, (draws > 0) * np.arange(1, 6) / 5, rtol=1e-6)
    for degree in 3, 5:
        kept = draws[:, degree == DEGREES] > 0
        counts = [(kept[..., i] & kept[..., j]).sum() for i, j in itertools.combinations(range(degree), 2)]
        assert stats.chisquare(counts).pvalue > 1e-3
    assert (MODEL.sample(KEY, 5).to_scipy() != MODEL.graph.to_scipy()).nnz == 0


def test_a_gpu_shuffles_all_nodes_at_once_and_draws_the_same_edges(monkeypatch):
    in_groups = MODEL.sample(KEY, 2).senders
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    np.testing.assert_array_equal(MODEL.sample(KEY, 2).senders, in_groups)


def test_a_list_of_fanouts_gives_each_layer_its_own_edges():
    graph = MODEL.sample(KEY, [1, 3])
    first, second = (layer.to_scipy() for layer in graph.layers)
    assert (first.nnz, second.nnz) == (np.minimum(DEGREES, 1).sum(), np.minimum(DEGREES, 3).sum())
    net = jg.MPGNN([jg.SumConv(identity), lambda neighbors: 2 * neighbors.own, jg.SumConv(identity)])
    np.testing.assert_allclose(net(graph, FEATURES), 2 * second @ (first @ FEATURES), rtol=1e-5)
    same = [layer.to_scipy() for layer in MODEL.sample(KEY, [1, 1]).layers]
    assert (same[0] != same[1]).nnz > NODES / 2
    with pytest.raises(ValueError, match="1 layers that hear neighbours, but got 2"):
        MEAN(graph, FEATURES)
    with pytest.raises(ValueError, match="graph.layers"):
        graph.to_edge_index()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The MAE is exact")
def test_a_study_of_fanouts(tmp_path):
    lim, fanouts = jg.limit(MEAN, MODEL, FEATURES), np.array([1, 2, 5])
    jg.convergence_study(lim, KEY, sizes=fanouts, repeats=10, metrics={"agreement": jg.agreement}, path=tmp_path)
    study, degrees = jg.load_study(tmp_path), np.arange(1, 6)
    kept = np.minimum(fanouts[:, None], degrees)
    # One of D neighbours sends 1, so S² = 1 / D, and a node keeps its class if it hears that one.
    variances = (1 / kept - 1 / degrees) / degrees
    np.testing.assert_allclose((study.rms**2).mean(1), variances.sum(1) / 6 / 2, rtol=0.05, atol=1e-10)
    np.testing.assert_allclose(study.metrics["agreement"].mean(1), (1 + (kept / degrees).sum(1)) / 6, atol=0.015)
    assert study.sizes.tolist() == [1, 2, 5] and study.plot().get_xlabel() == "fan-out $k$"
    assert repr(study).split()[0] == "k" and "k = 5" in study.notes[0] and "isolated" not in repr(study)


def test_bad_fanouts_and_outputs_are_refused():
    lim = jg.limit(MEAN, MODEL, FEATURES[:, :1])
    for k in 0, [2, 0]:
        with pytest.raises(ValueError, match="fan-out must be at least 1"):
            MODEL.sample(KEY, k)
    with pytest.raises(ValueError, match="fan-out must be at least 1"):
        jg.convergence_study(lim, KEY, sizes=[0], repeats=1)
    with pytest.raises(ValueError, match="one channel"):
        jg.agreement(lim, MODEL.sample(KEY, 2))
    assert np.isnan(jg.agreement(jg.limit(jg.Conv(lambda z: jnp.log(-z)), MODEL, FEATURES), MODEL.sample(KEY, 2)))


def test_a_fanout_of_minus_one_keeps_all_neighbors():
    model = jg.NeighborSampling(1 - np.eye(5))
    assert model.sample(KEY, -1).to_scipy().nnz == 20
    assert [layer.to_scipy().nnz for layer in model.sample(KEY, [2, -1]).layers] == [10, 20]
