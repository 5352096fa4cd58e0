"""Sizes and fan-outs for a target on the nodes' classes, against exact laws."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import identity

import jgnnlimit as jg
from jgnnlimit import theory
from jgnnlimit._sizing import fanouts

pytestmark = pytest.mark.usefixtures("float32", "quick_compilation")
KEY, DEGREE = jax.random.key(0), 40
MEAN = jg.Conv(identity)


def marked(count):
    """Features that give the first nodes class 0, and the others class 1."""
    return np.stack([np.arange(200) < count, np.full(200, 0.5)], 1).astype("float32")


def all_hear_the_first_nodes():
    receivers, senders = np.nonzero(np.ones((200, DEGREE)))
    return jg.as_graph(edge_index=[senders, receivers], directed="keep", self_loops="keep")


@pytest.mark.slow
def test_the_cheapest_fanouts_are_far_from_equal():
    # A node keeps its class if any of its sampled neighbours has sampled the one marked node.
    net = jg.MPGNN([jg.MaxConv(identity)] * 2)
    firsts, seconds = np.array(list(itertools.product(range(1, DEGREE + 1), repeat=2))).T
    exact = 1 - (1 - firsts / DEGREE) ** seconds
    costs = firsts + seconds * (1 + firsts)
    found = jg.required_fanout(net, all_hear_the_first_nodes(), marked(1), KEY, agreement=0.9, loader="dgl")
    chosen = (firsts == found.fanouts[0]) & (seconds == found.fanouts[1])
    assert exact[chosen] >= 0.9 and costs[chosen] <= 1.25 * costs[exact >= 0.9].min()
    assert abs(found.agreement - exact[chosen]) < np.ptp(found.interval) < 0.02
    assert found.changed.shape == (200,) and found.changed.mean() == pytest.approx(1 - found.agreement)
    assert found.num_neighbors == found.fanouts[::-1] and found.edges == pytest.approx(costs[chosen].item())
    assert jg.required_fanout(net, all_hear_the_first_nodes(), marked(1), KEY, agreement=1).fanouts == [DEGREE] * 2


@pytest.mark.slow
def test_the_fanout_from_which_draws_reach_an_agreement():
    # A maximum keeps its class if the node hears one of four marked neighbours.
    lim = jg.limit(jg.MaxConv(identity), jg.NeighborSampling(all_hear_the_first_nodes()), marked(4))
    misses = stats.hypergeom(DEGREE, 4, np.arange(DEGREE + 1)).pmf(0)
    for agreement, changes in (0.9, 20), (1, 0):
        truth = np.argmax(stats.binom(200, misses).cdf(changes) >= 0.95)
        k = theory.required_size(lim, agreement=agreement, seconds=600)
        assert abs(k - truth) <= 0.1 * truth and k.basis == "measured"


@pytest.mark.slow
def test_the_size_from_which_a_graph_keeps_its_class():
    # The pooled class changes if fewer than half of the nodes lie in the block of mass 0.55.
    lim = jg.limit(jg.Join([0]), jg.block_model(np.ones((2, 2)), [0.45, 0.55]), lambda x: jnp.append(x, 0.4999))
    n = theory.required_size(lim, agreement=1, readout="mean", seconds=600)
    assert 1 / 1.5 < n / (stats.norm.ppf(0.95) ** 2 * 0.45 * 0.55 / 0.05**2) < 1.5


def test_refusals_name_their_cause():
    graph, features = all_hear_the_first_nodes(), marked(25)
    lim = jg.limit(MEAN, jg.NeighborSampling(graph), features)
    for agreement in 0, 1.5, 99, np.nan:
        with pytest.raises(ValueError, match=r"agreement is a share, and must lie in \(0, 1\]"):
            jg.required_fanout(MEAN, graph, features, KEY, agreement=agreement)
        with pytest.raises(ValueError, match=r"must lie in \(0, 1\]"):
            theory.required_size(lim, agreement=agreement)
    with pytest.raises(TypeError, match="either epsilon or agreement"):
        theory.required_size(lim, 0.1, agreement=0.9)
    with pytest.raises(ValueError, match="one channel"):
        theory.required_size(lim.replace(signal=features[:, :1]), agreement=0.9)
    with pytest.raises(ValueError, match="one channel"):
        jg.required_fanout(MEAN, graph, features[:, :1], KEY)
    with pytest.raises(ValueError, match="pools over the nodes"):
        jg.required_fanout(jg.MPGNN([MEAN, jg.View(jg.Conv(identity), "everyone")]), graph, features, KEY)
    for options, cause in [
        ({"loader": "PyG"}, "loader must be"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"nodes": np.zeros(200, bool)}, "selects no node"),
        ({"nodes": np.ones(199, bool)}, "mask of length 200"),
        ({"nodes": [200]}, "from 0 to 199"),
        ({"nodes": np.arange(200) % 2}, "convert it to booleans"),
    ]:
        with pytest.raises(ValueError, match=cause):
            jg.required_fanout(MEAN, graph, features, KEY, **options)


def test_only_the_chosen_nodes_and_the_decision_count():
    # Of the first 100 nodes, each keeps its sign if it hears the one marked node. The others hear nobody.
    receivers, senders = np.nonzero(np.ones((100, 10)))
    graph = jg.as_graph(edge_index=[senders, receivers], directed="keep", self_loops="keep", size=200)
    options = {"agreement": 0.75, "nodes": np.arange(200) < 100, "decision": lambda z: z > 0}
    found = jg.required_fanout(MEAN, graph, marked(1)[:, :1], KEY, **options)
    assert found.fanouts == [8] and found.edges == 8 and found.agreement == pytest.approx(0.8, abs=0.01)
    assert np.isnan(found.changed[100:]).all() and found.changed[:100].mean() == pytest.approx(1 - found.agreement)


@pytest.mark.slow
@pytest.mark.parametrize("loader", ["pyg", "dgl"])
def test_fanouts_that_fail_their_confirmation_are_raised(loader, monkeypatch):
    # With k of its 40 neighbours, a node hears the marked one with probability k / 40.
    monkeypatch.setattr(fanouts, "_MARGIN", 1.5)
    found = jg.required_fanout(
        jg.MaxConv(identity), all_hear_the_first_nodes(), marked(1), KEY, agreement=0.6, loader=loader
    )
    assert 24 <= found.fanouts[0] <= np.ceil(1.4 * 24)  # 24 lies on the edge, and the fourth raise is by 40%.


def test_no_fanout_mends_a_pooling_over_a_small_batch():
    # Nodes form pairs with equal features, and are compared with the mean. Alone in its batch, a pair is that mean.
    graph, features = np.kron(np.eye(10), 1 - np.eye(2)), np.repeat([-1.0, 1.0], 10)[:, None]
    net = jg.MPGNN([lambda neighbors: neighbors.own - neighbors.view("everyone").mean(identity), MEAN])
    options = {"agreement": 0.9, "loader": "pyg", "decision": lambda z: z > 0}
    with pytest.raises(ValueError, match=r"no fan-out .* give 0\.[45]\d+ to 0\.[45]"):
        jg.required_fanout(net, graph, features, KEY, batch_size=1, **options)
    assert jg.required_fanout(net, graph, features, KEY, batch_size=20, **options).agreement == 1


def test_the_degrees_of_senders_are_in_no_block():
    graph, features = 1 - np.eye(3), np.eye(3)
    counting = jg.MPGNN([lambda neighbors: neighbors.own / neighbors.sum(lambda z: jnp.ones(1)), MEAN])
    for net in counting, jg.MPGNN([MEAN, jg.SymmetricConv(identity)]):
        assert len(jg.required_fanout(net, graph, features, KEY, agreement=1, loader="pyg").num_neighbors) == 2
        with pytest.raises(ValueError, match="neighbours' degrees"):
            jg.required_fanout(net, graph, features, KEY, agreement=1)
