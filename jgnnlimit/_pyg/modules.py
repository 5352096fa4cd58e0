"""The copy of a module that is run, and the few modules that are recorded through an equal formula."""

import copy
import functools
import inspect
import math
import types
from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric import utils

from jgnnlimit._pyg.instructions import Ref
from jgnnlimit._pyg.reductions import EVERYONE
from jgnnlimit._pyg.tape import EdgeIndex, Tape, tensors_in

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


def _batch_norm(
    tape: Tape,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training and running_mean is not None:
        tape.refuse("batch_norm in training mode", "call module.eval() first")
    if input.dim() != 2:  # The channels go last, and the statistics are over all other axes.
        input = input.transpose(1, -1)
    others = tuple(range(input.dim() - 1))
    centred = input - (input.mean(others) if running_mean is None else running_mean)
    out = centred / ((centred.square().mean(others) if running_var is None else running_var) + eps).sqrt()
    out = out if weight is None else out * weight
    out = out if bias is None else out + bias
    return out if out.dim() == 2 else out.transpose(1, -1)


def _global_attention(tape: Tape, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """MultiheadAttention, with the nodes as its sequence."""
    query, key, value, width, heads, weight, bias, bias_k, _, add_zero_attn, dropout, out_weight, out_bias = args
    mask, shape, one_sequence = kwargs["key_padding_mask"], query.shape, [(tape.nodes,), (tape.nodes, 1)]
    unsupported = {
        "add_bias_kv": bias_k is not None,
        "add_zero_attn": add_zero_attn,
        "attn_mask": kwargs["attn_mask"] is not None,
        "kdim or vdim": kwargs.get("use_separate_proj_weight"),
        "key_padding_mask": mask is not None and mask.any(),
        "a sequence other than the nodes": any(z.shape[:-1] not in one_sequence for z in (query, key, value)),
    }
    for option in filter(unsupported.get, unsupported):
        tape.refuse(
            f"MultiheadAttention with {option}", "only plain attention among all nodes is covered; write it out"
        )
    if kwargs["training"] and dropout:
        tape.refuse("dropout in MultiheadAttention", "call module.eval() first")
    biases = [None] * 3 if bias is None else bias.chunk(3)
    query, key, value = (
        torch.nn.functional.linear(z, w, b).view(-1, heads, width // heads)
        for z, w, b in zip((query, key, value), weight.chunk(3), biases, strict=True)
    )
    nodes = torch.arange(tape.nodes, device=query.device)
    with tape.paused():
        source, target = tape.know(torch.cartesian_prod(nodes, nodes).T, EdgeIndex(EVERYONE)).unbind()
        tape.know(source, EdgeIndex(EVERYONE, ("source",)))
        tape.know(target, EdgeIndex(EVERYONE, ("target",)))
    logits = ((query / math.sqrt(width // heads))[target] * key[source]).sum(-1)
    coefficients = utils.softmax(logits, target, num_nodes=tape.nodes)
    out = utils.scatter(coefficients.unsqueeze(-1) * value[source], target, 0, tape.nodes)
    return torch.nn.functional.linear(out.view(shape), out_weight, out_bias), None


# PyTorch's functions that are recorded through simpler ones. Each takes the tape, and then PyTorch's arguments.
REWRITES: dict[str, Any] = {"batch_norm": _batch_norm, "multi_head_attention_forward": _global_attention}
