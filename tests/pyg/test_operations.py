"""Operations at one node, and their gradients, against PyTorch's."""

import jax
import numpy as np
import pytest

import jgnnlimit as jg

torch = pytest.importorskip("torch")
pyg = pytest.importorskip("torch_geometric")
nn, F, gnn = torch.nn, torch.nn.functional, pyg.nn

pytestmark = pytest.mark.usefixtures("quick_compilation")

PATH = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
X = np.random.default_rng(0).normal(size=(3, 4))


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, x, edge_index):
        return self.function(x, edge_index, **self.parts)


def assert_equal_with_gradients(module, x=X):
    module, graph = module.double().eval(), jg.as_graph(edge_index=PATH)
    net, features = jg.from_pyg(module, in_channels=4), torch.tensor(x, requires_grad=True)
    expected = module(features, PATH)
    cotangent = np.random.default_rng(1).normal(size=expected.shape)
    expected.backward(torch.tensor(cotangent))

    @jax.jit
    def with_gradients(net, x):
        out, pullback = jax.vjp(lambda net, x: net(graph, x), net, x)
        return out, *pullback(cotangent)

    out, of_net, of_x = with_gradients(net, x)
    np.testing.assert_allclose(out, expected.detach(), rtol=0, atol=1e-9)
    np.testing.assert_allclose(of_x, features.grad, rtol=0, atol=1e-9)
    for name, weight in module.named_parameters():
        np.testing.assert_allclose(of_net.weights[name][...], 0 if weight.grad is None else weight.grad, atol=1e-9)


def test_gradients_at_kinks_are_pytorchs():
    def kinks(x, _, prelu):
        smooth_on_one_side = F.relu, F.relu6, F.elu, F.celu, F.selu, F.hardtanh, F.hardswish, torch.abs
        parts = [f(x) for f in (*smooth_on_one_side, F.softsign, F.softshrink, prelu)]
        parts += [F.leaky_relu(x, 0.2), x.clamp(0, 1), x.clamp_min(0), x.clamp_max(1), torch.maximum(x, 0 * x)]
        parts += [torch.fmax(x, x.flip(1)), torch.fmin(x, x.flip(1)), torch.copysign(x, x - 2), x.atan2(x.flip(1))]
        rows = x.max(1)[0], x.min(1)[0], x.amax(1), x.norm(p=1, dim=1), x.norm(dim=1), x.std(1)
        return torch.cat([*parts, torch.stack(rows, 1)], 1)

    assert_equal_with_gradients(Net(kinks, prelu=nn.PReLU()), np.array([[0, 0, 0, 0], [0, 1, -1, 1], [6, 3, -3, 0.5]]))


def test_no_grad_inside_forward_stops_the_gradient():
    def forward(x, edge_index, encoder, frozen, conv):
        changed = 2 * x
        with torch.no_grad():
            h = frozen(encoder(x), edge_index)
            changed.mul_(3)
        return conv(h, edge_index) * changed

    parts = {"encoder": nn.Linear(4, 4), "frozen": gnn.GATConv(4, 4), "conv": gnn.GCNConv(4, 4)}
    assert_equal_with_gradients(Net(forward, **parts))


def test_no_grad_inside_one_of_pytorchs_operations_keeps_the_gradient():
    """`cosine_similarity` clamps its norms in place, under `no_grad`."""
    assert_equal_with_gradients(Net(lambda x, _, lin: torch.cosine_similarity(x, lin(x))[:, None], lin=nn.Linear(4, 4)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_gradient_that_the_record_misses_is_refused(dtype):
    def forward(x, _, last):
        if (h := x.tanh()).requires_grad:
            h.register_hook(torch.neg)
        return last(h)

    module = Net(forward, last=nn.Linear(4, 2)).to(dtype)
    nn.init.zeros_(module.parts.last.weight)  # At these weights, no gradient reaches the hook.
    with pytest.raises(ValueError, match="gradient in the features differs from PyTorch's"):
        jg.from_pyg(module)


def test_weights_at_which_all_neighbours_tie_are_no_reason_to_refuse():
    module = gnn.EdgeConv(nn.Linear(8, 2))
    nn.init.zeros_(module.nn.weight)
    found = jg.from_pyg(module)(jg.as_graph(edge_index=PATH), X)
    np.testing.assert_allclose(found, module.nn.bias.detach().expand(3, 2))


def test_frozen_parameters_are_not_trained():
    module = nn.Sequential(nn.Linear(4, 2).requires_grad_(False), nn.Linear(2, 2))
    with torch.no_grad():
        kinds = {name: type(weight).__name__ for name, weight in jg.from_pyg(module).weights.items()}
    assert kinds == {"0.weight": "Variable", "0.bias": "Variable", "1.weight": "Param", "1.bias": "Param"}


class Reversal(torch.autograd.Function):
    forward, backward = staticmethod(lambda _, x: 2 * x), staticmethod(lambda _, gradient: -gradient)


class Step(torch.autograd.Function):
    forward, backward = staticmethod(lambda _, x: (x > 0).double()), staticmethod(lambda _, gradient: gradient)


@pytest.mark.parametrize("function", [Reversal, Step])
def test_a_custom_backward_runs_forward_and_refuses_a_gradient(function):
    net, graph = jg.from_pyg(Net(lambda x, _: function.apply(x)), in_channels=4), jg.as_graph(edge_index=PATH)
    expected = function.apply(torch.tensor(X))
    np.testing.assert_array_equal(net(graph, X), expected)
    lim = jg.limit(net, jg.block_model([[1.0]]), lambda x: x + X[0])
    np.testing.assert_array_equal(lim(np.zeros((1, 1))), expected[:1])
    with pytest.raises(ValueError, match=f"backward of the autograd Function {function.__name__}"):
        jax.grad(lambda x: net(graph, x).sum())(X)


def test_a_custom_backward_refuses_a_mixed_derivative_through_scan():
    net, graph = jg.from_pyg(Net(lambda x, _: Reversal.apply(x)), in_channels=4), jg.as_graph(edge_index=PATH)

    def scanned(scale, x):
        return jax.lax.scan(lambda total, x: (total + scale * net(graph, x).sum(), None), 0.0, x[None])[0]

    with pytest.raises(ValueError, match="backward of the autograd Function Reversal"):
        jax.grad(jax.grad(scanned), 1)(1.0, X)


def test_ties_keep_their_gradient_in_a_mixed_derivative_through_scan():
    module, x = Net(lambda x, _: x.clamp(min=0) + x.max(1, keepdim=True).values), np.zeros((3, 4))
    net, graph = jg.from_pyg(module, in_channels=4), jg.as_graph(edge_index=PATH)

    def scanned(scale, x):
        return jax.lax.scan(lambda total, x: (total + scale * net(graph, x).sum(), None), 0.0, x[None])[0]

    np.testing.assert_array_equal(jax.grad(jax.grad(scanned), 1)(1.0, x), [[5, 1, 1, 1]] * 3)


def test_integers_and_masks_among_the_constants_leave_the_network_differentiable():
    order, mask = torch.tensor([2, 0, 3, 1]), torch.tensor([True, False, True, False])
    module = Net(lambda x, _, lin: lin(x)[:, order].masked_fill(mask, 0) * order, lin=nn.Linear(4, 4))
    assert_equal_with_gradients(module)
    gradient = jax.grad(lambda net: net(jg.as_graph(edge_index=PATH), X).sum())(jg.from_pyg(module))
    np.testing.assert_allclose(gradient.weights["parts.lin.bias"][...], [0, 3, 0, 0])


def test_an_embedding_that_scales_its_gradient_is_refused():
    module = Net(lambda x, _, table: table((x[:, 0] > 0).long()), table=nn.Embedding(2, 4, scale_grad_by_freq=True))
    with pytest.raises(ValueError, match="scale_grad_by_freq"):
        jg.from_pyg(module)


@pytest.mark.slow
def test_unlisted_operations_are_decomposed():
    def forward(x, _, gru, normed):
        parts = [gru(x, x.cos()), normed(x), F.glu(x), x.cumsum(1), x.sort(1).values, F.pad(x, (1, 0)), x.roll(1, 1)]
        parts += [torch.atan2(x, x.flip(1)), torch.einsum("ni,nj->nij", x, x).flatten(1), x.repeat(1, 2)]
        return torch.cat([*parts, x * ~(x > 0), (3 * x).long() * x], 1)

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 2))
    assert_equal_with_gradients(Net(forward, gru=nn.GRUCell(4, 4), normed=normed))


@pytest.mark.parametrize("options", [{"nan": 1.5}, {"posinf": 5.0}, {"nan": -2.0, "posinf": 3.0, "neginf": -4.0}])
def test_nan_to_num_puts_each_value_in_its_place(options):
    x = np.array([[0, 1, -1, 0.5, 0, 0, 0, 1]] * 3)
    net = jg.from_pyg(Net(lambda x, _: torch.nan_to_num(x[:, :4] / x[:, 4:], **options)).double(), in_channels=8)
    expected = np.nan_to_num([[np.nan, np.inf, -np.inf, 0.5]] * 3, **options)
    np.testing.assert_array_equal(net(jg.as_graph(edge_index=PATH), x), expected)


def test_a_compiled_module_is_converted_as_it_was():
    conv = gnn.GCNConv(4, 2).double()
    net = jg.from_pyg(torch.compile(Net(lambda x, edges, conv: conv(x, edges), conv=torch.compile(conv))))
    np.testing.assert_allclose(net(jg.as_graph(edge_index=PATH), X), conv(torch.tensor(X), PATH).detach())
    assert set(net.weights) == {"parts.conv.bias", "parts.conv.lin.weight"}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (0 * x).flip(0), "across nodes"),
        (lambda x: x @ x.T @ x, "across nodes"),
        (lambda x: x.T.reshape(-1, 4), "mixes the rows"),
        (lambda x: F.dropout2d(x[:, :, None, None]).flatten(1), "a fixed function"),
        (lambda x: torch.fft.fft(x).real, "no counterpart"),
        (lambda x: x[x[:, 0] > 0], "torch.where"),
    ],
)
def test_what_is_no_function_of_one_node_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        jg.from_pyg(Net(lambda x, _: function(x)), in_channels=4)


def test_the_method_where_takes_its_condition_second():
    assert_equal_with_gradients(Net(lambda x, _: x.where(x > 0, x.cos()) + x.where(condition=x < 1, other=2.0)))


def test_an_embedding_never_trains_its_padding_and_has_no_rows_past_its_end():
    def forward(x, _, table):
        return x * table((1.0 * (x[:, 0] > 0) + 1.0 * (x[:, 0] > 1e9)).long())

    module, x = Net(forward, table=nn.Embedding(2, 4, padding_idx=0)), np.column_stack([[-1, 1, 2], X[:, 1:]])
    assert_equal_with_gradients(module, x)
    out = jg.from_pyg(module, in_channels=4)(jg.as_graph(edge_index=PATH), 6e8 * x)
    np.testing.assert_array_equal(np.isnan(out).all(1), [False, False, True])


def test_rms_norm_keeps_the_epsilon_of_the_modules_precision():
    module = Net(lambda x, _, norm: norm(x), norm=nn.RMSNorm(4))
    net = jg.from_pyg(module, in_channels=4)
    assert set(net.weights) == {"parts.norm.weight"}  # Saved files hold no other array.
    found = net(jg.as_graph(edge_index=PATH), 1e-4 * X)
    np.testing.assert_allclose(found, module(torch.tensor(1e-4 * X).float(), PATH).detach(), rtol=1e-5)
