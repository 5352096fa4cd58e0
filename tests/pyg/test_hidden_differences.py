"""What a check on a small graph would miss is refused, or imported rightly."""

import numpy as np
import pytest

import jgnnlimit as jg

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture
def torch():
    pytest.importorskip("torch_geometric")
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def with_forward(torch, function):
    class Module(torch.nn.Module):
        def forward(self, x, edge_index):
            return function(torch, x, edge_index)

    return Module()


def through_a_view(torch, x, _):
    out = torch.zeros(len(x), 3)
    out[:, :2].add_(1e-9 * x.mean(0))
    return torch.cat([x, out], 1)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda torch, x, _: 2 * x if len(x) > 1000 else x, "number of nodes"),
        (lambda torch, x, _: 2 * x if len(x) > 200_000 else x, "number of nodes or edges with 200000"),
        (lambda torch, x, _: x.split(200_000)[0], "across nodes"),
        (lambda torch, x, _: x[:200_000], "picks out some of the nodes"),
        (lambda torch, x, _: 2 * x if x.size(0) == 2708 else x, "number of nodes or edges with 2708"),
        (lambda torch, x, _: 2 * x if x.shape != (2708, 2) else x, "number of nodes or edges with 2708"),
        (lambda torch, x, _: x * (torch.arange(len(x)) < 1000)[:, None], "differs between nodes"),
        (lambda torch, x, _: torch.cat([1e9 * x, x / len(x)], 1), "number of nodes"),
        (lambda torch, x, _: x.to(torch.float16).to(x), "cannot convert to"),
        (through_a_view, "in place"),
    ],
)
def test_what_a_small_graph_hides_is_refused(torch, forward, message):
    with pytest.raises(ValueError, match=message):
        jg.from_pyg(with_forward(torch, forward), in_channels=2)
    assert "len" not in globals()


def test_a_sum_of_truth_values_is_their_or(torch):
    def forward(torch, x, edges):
        from torch_geometric import utils

        either = (x > 5)[edges[0]] + (x > 5)[edges[1]]
        return utils.scatter(either * x[edges[0]], edges[1], dim_size=len(x), reduce="mean")

    net = jg.from_pyg(with_forward(torch, forward), in_channels=1)
    np.testing.assert_allclose(net(jg.DenseGraph(np.ones((2, 2))), np.full((2, 1), 6.0)), 6)
