"""PyTorch Geometric as an outside oracle, with shared weights."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import identity

import jgnnlimit as jg

torch = pytest.importorskip("torch")
pyg = pytest.importorskip("torch_geometric")

RNG = np.random.default_rng(0)
UPPER = np.triu(RNG.random((25, 25)) * (RNG.random((25, 25)) < 0.3), 1) * (np.arange(25) < 24)  # The last node is lone.
ADJACENCY, Z = UPPER + UPPER.T, RNG.normal(size=(25, 3))
INDEX = torch.tensor(np.argwhere(ADJACENCY).T)
WEIGHT = torch.tensor(ADJACENCY[ADJACENCY > 0])


def prepared(module):
    for parameter in module.double().parameters():
        parameter.data = torch.tensor(RNG.normal(size=parameter.shape))
    return module, {name: jnp.asarray(value.numpy()) for name, value in module.state_dict().items()}


def assert_same(ours, theirs, *, weighted, loops=False):
    data = pyg.data.Data(edge_index=INDEX, edge_weight=WEIGHT if weighted else None, num_nodes=25)
    graph = jg.as_graph(data, self_loops="add" if loops else "error")
    expected = theirs(torch.tensor(Z), INDEX, *[WEIGHT] * weighted).detach().numpy()
    for form in graph, graph.to_dense():
        np.testing.assert_allclose(ours(form, Z), expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize(("layer", "aggr"), [(jg.Conv, "mean"), (jg.MaxConv, "max")])
def test_simple_conv(layer, aggr):
    assert_same(layer(identity), pyg.nn.SimpleConv(aggr), weighted=True)


@pytest.mark.parametrize("loops", [False, True])
def test_gcn(loops):
    theirs, p = prepared(pyg.nn.GCNConv(3, 4, add_self_loops=loops))
    ours = jg.Update(jg.SymmetricConv(lambda z: p["lin.weight"] @ z), activation=lambda z: z + p["bias"])
    assert_same(ours, theirs, weighted=True, loops=loops)


@pytest.mark.parametrize(("layer", "aggr"), [(jg.Conv, "mean"), (jg.MaxConv, "max")])
def test_sage(layer, aggr):
    theirs, p = prepared(pyg.nn.SAGEConv(3, 4, aggr))
    ours = jg.Update(
        layer(identity), combine=lambda z, m: p["lin_r.weight"] @ z + p["lin_l.weight"] @ m + p["lin_l.bias"]
    )
    assert_same(ours, theirs, weighted=False)


@pytest.mark.parametrize("loops", [False, True])
def test_gat(loops):
    theirs, p = prepared(pyg.nn.GATConv(3, 4, heads=2, add_self_loops=loops, bias=False))
    score, per_head = jg.GATScore(3, heads=2, rngs=nnx.Rngs(0)), p["lin.weight"].reshape(2, 4, 3)
    score.own[...], score.other[...] = (
        jnp.einsum("hc,hcd->dh", p[name][0], per_head) for name in ("att_dst", "att_src")
    )
    assert_same(jg.Attention(lambda z: p["lin.weight"] @ z, logits=score), theirs, weighted=False, loops=loops)


@pytest.mark.parametrize("loops", [False, True])
def test_gatv2(loops):
    theirs, p = prepared(pyg.nn.GATv2Conv(3, 4, heads=2, add_self_loops=loops))
    score = jg.GATv2Score(3, hidden=4, heads=2, rngs=nnx.Rngs(0))
    score.own[...], score.other[...] = p["lin_r.weight"].T, p["lin_l.weight"].T
    score.bias[...], score.mix[...] = p["lin_r.bias"] + p["lin_l.bias"], p["att"][0]
    attention = jg.Attention(lambda z: p["lin_l.weight"] @ z + p["lin_l.bias"], logits=score)
    assert_same(jg.Update(attention, activation=lambda z: z + p["bias"]), theirs, weighted=False, loops=loops)


@pytest.mark.parametrize("version", [1, 2])
def test_attention_with_the_weight_as_an_edge_feature(version):
    kind = pyg.nn.GATConv if version == 1 else pyg.nn.GATv2Conv
    theirs, p = prepared(kind(3, 4, edge_dim=1, fill_value=1.0, bias=False))
    message, edge = p["lin.weight" if version == 1 else "lin_l.weight"], p["lin_edge.weight"][:, 0]

    def logits(own, other, w):
        if version == 2:
            return p["att"][0] @ nnx.leaky_relu(p["lin_r.weight"] @ own + message @ other + edge * w, 0.2)
        return nnx.leaky_relu(
            p["att_dst"][0] @ message @ own + p["att_src"][0] @ message @ other + p["att_edge"][0] @ edge * w, 0.2
        )

    assert_same(jg.Attention(lambda z: message @ z, logits=logits), theirs, weighted=True, loops=True)
