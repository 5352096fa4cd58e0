"""The copy of a module that is run, and the few of PyG's modules that are recorded through an equal formula."""

import copy
import functools
import inspect
import types
from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric import utils

from jgnnlimit._pyg.instructions import Ref
from jgnnlimit._pyg.tape import Tape, tensors_in

# Modules that cannot be converted, with the reason that the error gives.
_REFUSED: dict[type | tuple[type, ...], str] = {
    (pyg.DynamicEdgeConv, pyg.GravNetConv): "it builds its own graph from the features, which no random graph model "
    "describes. Use a layer that takes edge_index, such as EdgeConv, on a point_cloud",
    (pyg.TopKPooling, pyg.SAGPooling, pyg.ASAPooling, pyg.EdgePooling): "it makes a smaller graph. Convert the layers "
    "before it, or pool over all nodes",
    (pyg.QuantileAggregation, pyg.LSTMAggregation, pyg.GRUAggregation, pyg.SortAggregation, pyg.MLPAggregation): "it "
    "needs a node's neighbours all at once, in some order. Use sums, means or maxima, or write a jg.Aggregation",
    pyg.HypergraphConv: "its edges join sets of nodes. Use a layer on the graph that joins the nodes of each set",
    pyg.WLConv: "it numbers the neighbourhoods in the order in which it meets them. Use WLConvContinuous",
    pyg.LINKX: "it has weights for each node of one graph, which mean nothing on another. Use a layer such as GCNConv",
}


def name_of(path: str, part: torch.nn.Module) -> str:
    return f"{path} ({type(part).__name__})" if path else type(part).__name__


def check_supported(module: torch.nn.Module) -> None:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    for path, part in module.named_modules():
        name = name_of(path, part)
        if isinstance(part, torch.jit.ScriptModule):
            raise ValueError(f"cannot convert {name}; pass the module as it was before torch.jit")
        for kinds, why in _REFUSED.items():
            if isinstance(part, kinds):
                raise ValueError(f"cannot convert {name}: {why}")
        if isinstance(part, pyg.GPSConv) and part.attn_type != "multihead":
            raise ValueError(f'cannot convert attn_type="{part.attn_type}" in {name}; use "multihead"')
    for path, weight in module.named_parameters():
        if torch.nn.parameter.is_lazy(weight):
            raise ValueError(f"{path} has no shape yet; run the module once before converting it")
        if weight.dtype not in (torch.float32, torch.float64):
            raise ValueError(f"{path} is {weight.dtype}; call module.float() first")


def plain_copy(module: torch.nn.Module) -> torch.nn.Module:
    """A copy that is not compiled, and has forgotten the graph that it was trained on."""
    caches = [value for part in module.modules() for name, value in vars(part).items() if name.startswith("_cached_")]
    kept = tensors_in([list(vars(part).values()) for part in module.modules()])
    # `deepcopy` fails on the results of a computation and on sparse caches, so its memo gives it stand-ins for them.
    replaced = {id(tensor): tensor.detach() for tensor in kept if not tensor.is_leaf}
    replaced |= {id(tensor): tensor for tensor in tensors_in(caches)}
    module = _uncompiled(copy.deepcopy(module, replaced))
    for part in module.modules():
        if isinstance(part, pyg.MessagePassing):
            vars(part).update({name: None for name in vars(part) if name.startswith("_cached_")})
            part.cached = False
    return module


def _uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    module = dict(module.named_children()).get("_orig_mod", module)  # torch.compile keeps the original there.
    for name, child in list(module.named_modules(remove_duplicate=False)):
        if name and "." not in name:  # These are the children. `named_children` would list a shared one only once.
            setattr(module, name, _uncompiled(child))
    if hasattr(type(module).forward, "get_compiler_config"):  # The method itself is decorated with torch.compile.
        module.forward = types.MethodType(inspect.unwrap(type(module).forward), module)
    return module


def simplify(tape: Tape, part: torch.nn.Module) -> None:
    """Switch some of PyG's modules to an equal formula that converts better.

    PyG writes some means as a sum divided by a count, and only a mean has an exact limit. ChebConv takes a maximum
    whose value is known, which the limit would have to search for.
    """
    if type(part) is pyg.MultiAggregation:
        part.fused_aggr = None
    elif type(part) is pyg.LayerNorm and part.mode == "graph":
        part.forward = functools.partial(_graph_layer_norm, part)
    elif type(part) is pyg.InstanceNorm:
        part.forward = functools.partial(_instance_norm, part)
    elif isinstance(part, pyg.GroupAddRev):
        part.disable = True  # It would free the memory of its input.
    elif type(part) is pyg.MFConv:
        part.forward = functools.partial(_by_degree, part)
    elif type(part) is pyg.ChebConv and part.normalization is not None:
        part.__norm__ = functools.partial(_normalised_laplacian, tape, part.__norm__)


def _graph_layer_norm(norm: pyg.LayerNorm, x: Tensor, batch: Tensor | None = None, batch_size: object = None) -> Tensor:
    x = x - x.mean()
    variance = x.square().mean()
    out = x / (variance.sqrt() + norm.eps if batch is None else (variance + norm.eps).sqrt())
    return out if norm.weight is None else out * norm.weight + norm.bias


def _instance_norm(norm: pyg.InstanceNorm, x: Tensor, batch: Tensor | None = None, batch_size: object = None) -> Tensor:
    statistics = norm.running_mean, norm.running_var
    return torch.nn.functional.batch_norm(x, *statistics, norm.weight, norm.bias, norm.training, eps=norm.eps)


def _by_degree(conv: pyg.MFConv, x: Tensor, edge_index: Tensor, size: object = None) -> Tensor:
    """MFConv selects the nodes of each degree. Here all nodes compute every case, and keep theirs."""
    degree = utils.degree(edge_index[int(conv.flow == "source_to_target")], len(x), x.dtype)[:, None]
    total = conv.propagate(edge_index, x=(x, x), size=size)
    cases = [of_others(total) + of_own(x) for of_others, of_own in zip(conv.lins_l, conv.lins_r, strict=True)]
    out = cases.pop()  # The last case serves all higher degrees too.
    for count, case in enumerate(cases):
        out = torch.where(degree == count, case, out)
    return out


def _normalised_laplacian(tape: Tape, norm: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """By default `lambda_max` is twice the Laplacian's largest entry, which is 1 as no graph has negative weights."""
    call = inspect.signature(norm).bind(*args, **kwargs).arguments
    weight = tape.meaning(call["edge_weight"])
    is_graphs_own = call["edge_weight"] is None or (isinstance(weight, Ref) and tape[weight].operation == "edge_weight")
    if is_graphs_own and call.get("lambda_max") is None:
        call["lambda_max"] = 2.0
    return norm(**call)
