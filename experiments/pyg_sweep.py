"""Convert every layer and ready model of PyTorch Geometric, and compare values and gradients with PyG's in float64.

Each class is built with small widths and random weights. It is called in the first of a few ways that runs, and
compared on a directed graph with loops and an isolated node, and on an undirected one. `--limits` measures how
PyG's own outputs approach the limits of converted layers. Needs torch and torch-geometric.
"""

import collections
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
import tyro
from scipy.spatial import cKDTree
from torch import Tensor, nn
from torch_geometric import nn as gnn
from torch_geometric import utils

import jgnnlimit as jg

WIDTH, DIM, NODES = 4, 3, 30


def mlp(width: int, out: int = WIDTH) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 5), nn.Tanh(), nn.Linear(5, out))


def offset(source: Any, target: Any) -> Any:
    return source - target


PNA = {
    "aggregators": ["mean", "min", "max", "std"],
    "scalers": ["identity", "amplification", "attenuation"],
    "deg": torch.tensor([1, 4, 9, 2]),
}
# Required arguments, by name.
ARGUMENTS = dict.fromkeys(["in_channels", "hidden_channels", "out_channels", "channels"], WIDTH) | PNA
ARGUMENTS |= dict.fromkeys(["num_layers", "num_relations", "kernel_size", "filter_size", "depth", "num_timesteps"], 2)
ARGUMENTS |= {"K": 3, "k": 3, "alpha": 0.3, "dim": DIM, "edge_dim": DIM, "first_aggr": True, "num_nodes": NODES}
ARGUMENTS |= {"metadata": (["a"], [("a", "to", "a")]), "space_dimensions": 2, "propagate_dimensions": 2}
ARGUMENTS |= dict.fromkeys(["num_node_types", "num_edge_types", "edge_type_emb_dim", "edge_attr_emb_dim"], 2)


def encoder() -> nn.Module:
    return gnn.GCN(WIDTH, WIDTH, 2)


class Variational(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mean, self.spread = encoder(), encoder()

    def forward(self, x: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        return self.mean(x, edge_index), self.spread(x, edge_index)


class NodeModel(gnn.SAGEConv):
    def forward(self, x: Tensor, edge_index: Tensor, *_: object) -> Tensor:
        return super().forward(x, edge_index)


BUILDERS: dict[str, Callable[[], nn.Module]] = {
    "ARGA": lambda: gnn.ARGA(encoder(), mlp(WIDTH)),
    "ARGVA": lambda: gnn.ARGVA(Variational(), mlp(WIDTH)),
    "ARMAConv": lambda: gnn.ARMAConv(WIDTH, WIDTH, num_stacks=2, num_layers=2),
    "ClusterGCNConv": lambda: gnn.ClusterGCNConv(WIDTH, WIDTH, diag_lambda=0.5),
    "DNAConv": lambda: gnn.DNAConv(WIDTH, heads=2, groups=2),
    "DeepGCNLayer": lambda: gnn.DeepGCNLayer(gnn.GENConv(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU()),
    "DeepGraphInfomax": lambda: gnn.DeepGraphInfomax(WIDTH, encoder(), lambda z, *_: z.mean(0), lambda x, e: (-x, e)),
    "DirGNNConv": lambda: gnn.DirGNNConv(gnn.GCNConv(WIDTH, WIDTH)),
    "DynamicEdgeConv": lambda: gnn.DynamicEdgeConv(mlp(2 * WIDTH), k=3),
    "FusedGATConv": lambda: gnn.FusedGATConv(WIDTH, WIDTH, add_self_loops=False),
    "EGConv": lambda: gnn.EGConv(WIDTH, WIDTH, ["symnorm", "max"], num_heads=2),
    "EdgeConv": lambda: gnn.EdgeConv(mlp(2 * WIDTH)),
    "GAE": lambda: gnn.GAE(encoder()),
    "GINConv": lambda: gnn.GINConv(mlp(WIDTH), train_eps=True),
    "GINEConv": lambda: gnn.GINEConv(mlp(WIDTH), edge_dim=DIM),
    "GPSConv": lambda: gnn.GPSConv(WIDTH, gnn.GINConv(mlp(WIDTH)), heads=2),
    "GroupAddRev": lambda: gnn.GroupAddRev(gnn.SAGEConv(2, 2), num_groups=2),
    "HeteroConv": lambda: gnn.HeteroConv({("a", "to", "a"): gnn.SAGEConv(WIDTH, WIDTH)}),
    "MLP": lambda: gnn.MLP([WIDTH, 5, WIDTH]),
    "MetaLayer": lambda: gnn.MetaLayer(node_model=NodeModel(WIDTH, WIDTH)),
    "NNConv": lambda: gnn.NNConv(WIDTH, WIDTH, mlp(DIM, WIDTH**2)),
    "PNA": lambda: gnn.PNA(WIDTH, WIDTH, 2, **PNA),
    "PPFConv": lambda: gnn.PPFConv(mlp(WIDTH + 4)),
    "PointGNNConv": lambda: gnn.PointGNNConv(mlp(WIDTH, DIM), mlp(WIDTH + DIM), mlp(WIDTH)),
    "PointNetConv": lambda: gnn.PointNetConv(mlp(WIDTH + DIM), mlp(WIDTH)),
    "VGAE": lambda: gnn.VGAE(Variational()),
}
# For classes whose input or output is not a plain matrix, what a user's own module would do with them.
USES: dict[str, Callable[..., Tensor]] = {
    "ARGVA": lambda part, x, edges, pos: part.encode(x, edges),
    "DNAConv": lambda part, x, edges, pos: part(torch.stack([x, x.tanh()], 1), edges),
    "DeepGraphInfomax": lambda part, x, edges, pos: part(x, edges)[0],
    "FAConv": lambda part, x, edges, pos: part(x.tanh(), x, edges),
    "GCN2Conv": lambda part, x, edges, pos: part(x.tanh(), x, edges),
    "MLP": lambda part, x, edges, pos: part(x),
    "MetaLayer": lambda part, x, edges, pos: part(x, edges)[0],
    "PPFConv": lambda part, x, edges, pos: part(x, pos, nn.functional.normalize(x[:, :3]), edges),
    "VGAE": lambda part, x, edges, pos: part.encode(x, edges),
    "WLConv": lambda part, x, edges, pos: part(x.argmax(1), edges),
}
CALLS = [
    ["x", "edge_index"],
    ["x", "edge_index", "batch"],
    ["x", "pos", "edge_index"],
    ["x", "edge_index", "edge_attr"],
    ["x", "edge_index", "edge_attr", "batch"],
]


class Used(nn.Module):
    def __init__(self, part: nn.Module, use: Callable[..., Tensor]) -> None:
        super().__init__()
        self.part, self.use = part, use

    def forward(self, x: Tensor, edge_index: Tensor, pos: Tensor | None = None) -> Tensor:
        return self.use(self.part, x, edge_index, pos)


def build(kind: type) -> nn.Module:
    name, parameters = kind.__name__, list(inspect.signature(kind.__init__).parameters.values())[1:]
    required = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    module = BUILDERS[name]() if name in BUILDERS else kind(**{key: ARGUMENTS[key] for key in required})
    module = (Used(module, USES[name]) if name in USES else module).double().eval()
    for key, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if "running_var" in key or "avg_deg" in key else -1, 1)
    return module


def tensors(x: np.ndarray, pos: np.ndarray, edges: np.ndarray) -> dict[str, Tensor]:
    arrays = {"x": x, "pos": pos, "edge_index": edges, "edge_attr": offset(*pos[edges]), "batch": np.zeros(len(x), int)}
    return {name: torch.tensor(array) for name, array in arrays.items()}


def called(module: nn.Module, inputs: list[str], data: dict[str, Tensor]) -> Tensor:
    by_name = set(inputs[1:]) <= inspect.signature(module.forward).parameters.keys()
    positional = inputs[:1] if by_name else inputs
    return module(*map(data.get, positional), **{name: data[name] for name in inputs[len(positional) :]})


def in_pyg(module: nn.Module, inputs: list[str], data: dict[str, Tensor]) -> np.ndarray:
    with torch.no_grad():
        return called(module, inputs, data).numpy()


def gradients_in_pyg(module: nn.Module, inputs: list[str], data: dict[str, Tensor]) -> dict[str, Any]:
    """The gradients of the sum of the outputs' sines, in the features and in each parameter."""
    leaves = {"x": data["x"].requires_grad_(), **dict(module.named_parameters())}
    module.zero_grad()
    loss = called(module, inputs, data | {"x": data["x"].clone()}).sin().sum()
    if loss.requires_grad:  # LabelPropagation runs under no_grad.
        loss.backward()
    return {name: 0 if leaf.grad is None else leaf.grad.numpy() for name, leaf in leaves.items()}


def with_gradients(net: Any, graph: Any, x: np.ndarray, rows: int) -> tuple[Any, dict[str, Any]]:
    """Our outputs, and the same gradients. `rows` is the number of PyG's outputs, which is 1 after pooling."""

    def loss(net: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        out = net(graph, x)
        return jax.numpy.sin(out[:rows]).sum(), out

    (of_net, of_x), out = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(net, x)
    return out, {"x": of_x, **{name: weight[...] for name, weight in of_net.weights.items()}}


def converted(module: nn.Module, inputs: list[str], width: int) -> jg.MPGNN:
    return jg.from_pyg(module, in_channels=width, inputs=inputs, edge_attr=offset if "edge_attr" in inputs else None)


def verdict(kind: type, rng: np.random.Generator) -> tuple[str, str]:
    """The outcome, and the call or the reason."""
    x, pos, directed = rng.normal(size=(NODES, WIDTH)), rng.random((NODES, DIM)), rng.random((NODES, NODES)) < 0.15
    directed[3], directed[:, 3], directed[5, 5], directed[0, -1], directed[-1, 1] = False, False, True, True, True
    graphs = [np.argwhere(matrix).T for matrix in (directed, np.triu(directed, 1) | np.triu(directed, 1).T)]
    try:
        module = build(kind)
    except ImportError as error:
        return "not installed", str(error)
    except KeyError:  # ARGUMENTS serves all classes that take features and edges.
        return "other inputs", f"forward({', '.join(list(inspect.signature(kind.forward).parameters)[1:])})"
    for inputs in CALLS:
        try:
            expected = [in_pyg(module, inputs, tensors(x, pos, edges)) for edges in graphs]
            break
        except Exception:
            continue
    else:
        try:
            jg.from_pyg(module)
        except ValueError as error:
            return "other inputs", str(error)
        return "WRONG", "it is converted, although it does not run"
    try:
        net = converted(module, inputs, WIDTH)
    except ValueError as error:
        return "refused", f"({', '.join(inputs)}) {error}"
    options: dict[str, Any] = {"size": NODES, "latents": pos, "self_loops": "keep", "directed": "keep"}
    gaps, gradient_gaps = [], []
    for edges, right in zip(graphs, expected, strict=True):
        out, ours = with_gradients(net, jg.as_graph(edge_index=edges, **options), x, len(right))
        gaps.append(np.abs(out - right).max())
        theirs = gradients_in_pyg(module, inputs, tensors(x, pos, edges))
        gradient_gaps += [np.abs(ours.get(name, 0) - theirs[name]).max() for name in theirs]
    gap, gradient_gap = np.max(gaps), np.max(gradient_gaps)
    outcome = "equal" if gap <= 1e-9 and gradient_gap <= 1e-9 else "WRONG"
    return outcome, f"({', '.join(inputs)}) {gap:.0e}, gradients {gradient_gap:.0e}"


def sweep(seed: int, only: tuple[str, ...]) -> None:
    for package in gnn.conv, gnn.models:
        outcomes = collections.Counter[str]()
        for name in sorted(set(package.__all__) - {"MessagePassing"}):
            if inspect.isclass(kind := getattr(package, name)) and (name in only or not only):
                torch.manual_seed(seed)
                outcome, detail = verdict(kind, np.random.default_rng(seed))
                outcomes[outcome] += 1
                print(f"{name:24}{outcome:14}{detail}", flush=True)
        print(package.__name__, dict(outcomes))


class NormalisedByHand(gnn.MessagePassing):
    """The GCN of PyG's tutorial."""

    def __init__(self) -> None:
        super().__init__(aggr="add")
        self.lin = nn.Linear(2, 2)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        edge_index, _ = utils.add_self_loops(edge_index, num_nodes=x.size(0))
        row, col = edge_index
        scale = utils.degree(col, x.size(0), dtype=x.dtype).pow(-0.5)
        scale[scale == float("inf")] = 0
        return self.propagate(edge_index, x=self.lin(x), norm=scale[row] * scale[col])

    def message(self, x_j: Tensor, norm: Tensor) -> Tensor:
        return norm.view(-1, 1) * x_j


LIMITS: dict[str, tuple[Callable[[], nn.Module], list[str]]] = {
    "ChebConv": (lambda: gnn.ChebConv(2, 2, 3), CALLS[0]),
    "GCN by hand": (NormalisedByHand, CALLS[0]),
    "ClusterGCNConv": (lambda: gnn.ClusterGCNConv(2, 2, 0.5), CALLS[0]),
    "EdgeConv": (lambda: gnn.EdgeConv(mlp(4, 2)), CALLS[0]),
    "PointNetConv": (lambda: gnn.PointNetConv(mlp(4, 2)), CALLS[2]),
    "PointTransformerConv": (lambda: gnn.PointTransformerConv(2, 2, mlp(2, 2)), CALLS[2]),
    "NNConv": (lambda: gnn.NNConv(2, 2, mlp(2, 4), aggr="mean"), CALLS[3]),
    "GATConv": (lambda: gnn.GATConv(2, 2, edge_dim=2), CALLS[3]),
    "TransformerConv": (lambda: gnn.TransformerConv(2, 2, edge_dim=2), CALLS[3]),
}


def approach(
    seed: int, only: tuple[str, ...], radius: float = 0.25, sizes: tuple[int, ...] = (250, 1000, 4000)
) -> None:
    """The root mean square distance at 250 nodes of each of three clouds in the unit square."""
    model, rng = jg.point_cloud(jg.Uniform(2), radius=radius), np.random.default_rng(seed)
    for name in only or LIMITS:
        torch.manual_seed(seed)
        module, inputs = LIMITS[name][0]().double().eval(), LIMITS[name][1]
        lim = jg.limit(converted(module, inputs, 2), model, lambda x: jax.numpy.sin(3 * x))
        distances = []
        for pos in (rng.random((size, 2)) for size in sizes for _ in range(3)):
            pairs = cKDTree(pos).query_pairs(radius, output_type="ndarray")
            outputs = in_pyg(module, inputs, tensors(np.sin(3 * pos), pos, np.vstack([pairs, pairs[:, ::-1]]).T))
            distances.append(np.mean((outputs[:250] - lim(pos[:250])) ** 2))
        print(f"{name:24}", *(f"{d:.4f}" for d in np.reshape(distances, (-1, 3)).mean(1) ** 0.5), flush=True)


def main(*, limits: bool = False, seed: int = 0, only: tuple[str, ...] = ()) -> None:
    jax.config.update("jax_enable_x64", True)
    torch.set_default_dtype(torch.float64)  # Some layers count in the default type, whatever that of their weights.
    (approach if limits else sweep)(seed, only)


if __name__ == "__main__":
    tyro.cli(main)
