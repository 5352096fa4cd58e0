"""Three-layer networks against values from an independent float64 implementation, with default settings."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from support import gaussian_model, identity

import jgnnlimit as jg

CASES = json.loads((Path(__file__).parent / "data" / "networks.json").read_text())
ROUNDING = 2e-6
pytestmark = pytest.mark.usefixtures("float32")


def layer(spec):
    p = {name: jnp.asarray(value) for name, value in spec.items() if name != "kind"}

    def psi(z):
        return jnp.tanh(z @ p["A"] + p["b"])

    if spec["kind"] == "attention":
        return jg.Attention(psi, lambda u, v, w: w * jnp.exp(jnp.tanh(u @ p["a_self"] + v @ p["a_neighbor"])))
    return {"conv": jg.Conv, "normalized": jg.NormalizedConv, "max": jg.MaxConv}[spec["kind"]](psi)


@pytest.mark.parametrize("case", CASES["discrete"], ids=lambda case: case["name"])
def test_network_on_a_graph(case):
    net, x = jg.MPGNN(map(layer, case["layers"])), jnp.asarray(case["points"])
    graph = jg.LatentGraph(jg.GaussianKernel(), x)
    for form in graph, graph.to_dense():
        np.testing.assert_allclose(net(form, x), case["expected"], rtol=0, atol=ROUNDING)


@pytest.mark.parametrize("case", CASES["limit"], ids=lambda case: case["name"])
def test_limit_and_its_error_estimate(case):
    net, x = jg.MPGNN(map(layer, case["layers"])), jnp.asarray(case["points"])
    lim = jg.limit(net, gaussian_model(x.shape[1]), identity)
    error, estimate = np.abs(np.asarray(lim(x)) - case["expected"]).max(), lim.error(x)
    assert error <= case["tolerance"]
    assert error <= 3 * estimate + case["reference_uncertainty"] + ROUNDING
    assert estimate <= 5 * case["tolerance"]
