"""PyTorch's functions that are recorded through simpler ones. Each takes the tape, and then PyTorch's arguments."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.utils
from torch import Tensor

from jgnnlimit._pyg.reductions import EVERYONE
from jgnnlimit._pyg.tape import EdgeIndex, Tape

CALL_EVAL = "call module.eval() first"


def _dropout(tape: Tape, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if training and p > 0:
        tape.refuse("dropout in training mode", f"{CALL_EVAL}, and give F.dropout training=self.training")
    return input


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
        tape.refuse("batch_norm in training mode", CALL_EVAL)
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
    _dropout(tape, query, dropout, kwargs["training"])  # This only refuses the training mode.
    biases = [None] * 3 if bias is None else bias.chunk(3)
    query, key, value = (
        F.linear(z, w, b).view(-1, heads, width // heads)
        for z, w, b in zip((query, key, value), weight.chunk(3), biases, strict=True)
    )
    nodes = torch.arange(tape.nodes, device=query.device)
    with tape.paused():
        source, target = tape.know(torch.cartesian_prod(nodes, nodes).T, EdgeIndex(EVERYONE)).unbind()
        tape.know(source, EdgeIndex(EVERYONE, ("source",)))
        tape.know(target, EdgeIndex(EVERYONE, ("target",)))
    logits = ((query / math.sqrt(width // heads))[target] * key[source]).sum(-1)
    coefficients = torch_geometric.utils.softmax(logits, target, num_nodes=tape.nodes)
    out = torch_geometric.utils.scatter(coefficients.unsqueeze(-1) * value[source], target, 0, tape.nodes)
    return F.linear(out.view(shape), out_weight, out_bias), None


REWRITES: dict[str, Callable[..., Any]] = {
    "alpha_dropout": _dropout,
    "batch_norm": _batch_norm,
    "dropout": _dropout,
    "dropout1d": _dropout,
    "multi_head_attention_forward": _global_attention,
}
