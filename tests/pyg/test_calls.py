"""from_pyg converts the call that the user makes, and asks which one if that is unclear."""

import sys
import threading
import types

import numpy as np
import pytest

import jgnnlimit as jg

torch = pytest.importorskip("torch")
pyg = pytest.importorskip("torch_geometric")
nn, gnn = torch.nn, pyg.nn

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.filterwarnings("ignore:Sparse")]

X = torch.tensor([[1.0, -2], [3, 0.5], [-1, 4]], dtype=torch.float64)
PATH, WEIGHTS = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]]), torch.tensor([0.2, 0.2, 0.9, 0.9], dtype=torch.float64)
BATCH = torch.zeros(3, dtype=torch.long)
GRAPH = jg.as_graph(edge_index=PATH, edge_weight=WEIGHTS, latents=X.numpy() / 2)


def module_of(forward, **parts):
    module = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        module.add_module(name, part)
    return module.double().eval()


def assert_converts(module, expected, **options):
    out = jg.from_pyg(module, **options)(GRAPH, X.numpy())
    np.testing.assert_allclose(out, np.broadcast_to(expected.detach(), out.shape), rtol=0, atol=1e-9)


def adj_t():
    return torch.sparse_coo_tensor(PATH.flip(0), WEIGHTS, (3, 3)).to_sparse_csr()


@pytest.mark.parametrize("conv", [gnn.GCNConv, gnn.SAGEConv])
def test_the_weights_of_adj_t_count(conv):
    module = module_of(lambda self, x, adj_t: self.conv(x, adj_t), conv=conv(2, 1))
    assert_converts(module, module(X, adj_t()))


def test_a_layer_forgets_the_sparse_matrix_that_it_has_cached():
    conv = gnn.GCNConv(2, 1, cached=True).double()
    assert_converts(conv, conv(X, adj_t()))


def pools_if_given_batch(self, x, edge_index, batch=None):
    x = self.conv(x, edge_index)
    return x if batch is None else gnn.global_mean_pool(x, batch)


@pytest.mark.parametrize(
    ("forward", "name", "value"),
    [
        (pools_if_given_batch, "batch", BATCH),
        (lambda self, x, edge_index, edge_attr=None: self.conv(x, edge_index, edge_attr), "edge_attr", WEIGHTS),
        (lambda self, x, edge_index, w=None: self.conv(x, edge_index, w), "edge_weight", WEIGHTS),
        (lambda self, x, edge_index, pos=None: self.conv(x if pos is None else x + pos, edge_index), "pos", X / 2),
    ],
    ids=["batch", "edge_attr", "another name", "pos"],
)
def test_an_optional_argument_that_matters_is_named(forward, name, value):
    module = module_of(forward, conv=gnn.GCNConv(2, 1))
    with pytest.raises(ValueError, match=rf"inputs=\['x', 'edge_index', '{name}'\]"):
        jg.from_pyg(module)
    assert_converts(module, module(X, PATH, value), inputs=["x", "edge_index", name])


def test_leaving_out_the_weights_is_named_if_ones_differ_from_none():
    conv = gnn.GCNConv(2, 1, improved=True).double()  # Without weights, PyG ignores this option.
    with pytest.raises(ValueError, match="whether it is passed edge_weight.*inputs="):
        jg.from_pyg(conv)
    assert_converts(conv, conv(X, PATH, WEIGHTS), inputs=["x", "edge_index", "edge_weight"])
    assert_converts(conv, conv(X, PATH), inputs=["x", "edge_index"])


def test_a_first_argument_called_pos_gets_the_latent_points():
    module = module_of(lambda self, pos, edge_index: self.conv(pos, edge_index), conv=gnn.GCNConv(2, 1))
    assert_converts(module, module(X / 2, PATH))


def test_another_thread_runs_its_own_model_while_one_is_recorded():
    other, outputs = gnn.GCNConv(2, 1).double(), []

    def forward(self, x, edge_index):
        thread = threading.Thread(target=lambda: outputs.append(other(X, PATH)))
        thread.start()
        thread.join()
        return self.conv(x, edge_index)

    module = module_of(forward, conv=gnn.GCNConv(2, 1))
    assert_converts(module, module(X, PATH))
    assert len(outputs) > 3 and all(torch.equal(out, outputs[0]) and out.requires_grad for out in outputs)
    assert sys.getprofile() is None


def test_softmax_is_recognised_under_any_name():
    helpers = types.SimpleNamespace(normalised=pyg.utils.softmax)

    def forward(self, x, edge_index):
        source, target = edge_index
        return pyg.utils.scatter(helpers.normalised(x[source][:, :1], target) * x[source], target)

    module = module_of(forward)
    assert_converts(module, module(X, PATH), in_channels=2)


@pytest.mark.parametrize(
    ("forward", "options", "message"),
    [
        (lambda self, x: self.lin(torch.cat([x] * 3, 1)), {}, "in_channels="),
        (lambda self, x: self.lin(x).no_such_method(), {}, "no_such_method(?!.*in_channels)"),
        (lambda self, x: x.no_such_method(), {}, "no_such_method(?!.*in_channels)"),
        (lambda self, x, edge_index, edge_attr=None: self.lin(edge_attr).sum() * x, {}, "needs edge_attr(?!.*in_ch)"),
        (lambda self, x, edge_index, p=0, w=None: x if w is None else w.sum() * x, {}, "wraps this one and passes w"),
        (lambda self, x, edge_index, e=None: x if e is None else self.lin(e).sum() * x, {}, "passed e;.*'edge_attr'"),
        (lambda self, x, edge_index, labels: x, {}, "the argument labels"),
        (lambda self, x, edge_index: x, {"inputs": ["x", "edge_index", "batch"]}, "forward takes x, edge_index"),
        (lambda self, x, edge_index: x, {"inputs": ["x", "edges"]}, "got 'edges'"),
        (lambda self, x, edge_index: x, {"inputs": "x"}, "a list of names"),
        (lambda self, x, edge_index: x, {"edge_attr": np.subtract}, "is passed only x, edge_index"),
        (lambda self, x, edge_index, edge_attr: x, {"edge_attr": np.subtract}, "must be a JAX function"),
    ],
)
def test_an_error_names_its_cause(forward, options, message):
    with pytest.raises(ValueError, match=message):
        jg.from_pyg(module_of(forward, lin=nn.Linear(15, 2)), **options)


@pytest.mark.parametrize(
    "forward", [lambda self, x, adj_t: self.conv(x, adj_t), lambda self, pos, edge_index: self.conv(pos, edge_index)]
)
def test_the_first_two_parameters_take_any_input(forward):
    module = module_of(forward, conv=gnn.SAGEConv(2, 1))
    assert_converts(module, module(X, PATH), inputs=["x", "edge_index"])
