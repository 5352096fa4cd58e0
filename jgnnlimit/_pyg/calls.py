"""How a user calls `forward`, and the example graphs that fill its arguments."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, Data

INPUTS = "x", "edge_index", "edge_weight", "edge_attr", "batch", "pos", "adj_t"
LARGE = 128  # From this many nodes on, an example is a ring with two edges from each node, to keep it sparse.


class Widths(NamedTuple):
    """The widths of the inputs that a module is tried with."""

    x: int
    pos: int = 1
    edge_attr: tuple[int, ...] = ()  # The shape for one edge.


class Example(NamedTuple):
    """A small graph with random inputs, on which a module is run."""

    x: np.ndarray
    pos: np.ndarray
    edge_index: np.ndarray
    edge_weight: np.ndarray
    edge_attr: np.ndarray


def example(nodes: int, widths: Widths) -> Example:
    """A directed graph with two self loops, whose node 0 is isolated. Each entry of `edge_attr` is the weight."""
    rng = np.random.default_rng(nodes)
    if nodes < LARGE:
        adjacency = rng.random((nodes, nodes)) < 0.3
        np.fill_diagonal(adjacency, np.isin(np.arange(nodes), (1, 2)))
        adjacency[0] = adjacency[:, 0] = False
        adjacency[1, -1] = adjacency[-1, 2] = True  # PyG may take the number of nodes from the largest index in a row.
        edges = np.argwhere(adjacency).T
    else:
        loops, ring = [1, 2], np.arange(1, nodes)
        edges = np.stack([np.r_[loops, ring, ring], np.r_[loops, np.roll(ring, 1), np.roll(ring, 2)]])
    x, weights = rng.normal(size=(nodes, widths.x)), rng.uniform(0.2, 1, edges.shape[1])
    edge_attr = np.multiply.outer(weights, np.ones(widths.edge_attr))
    return Example(x, rng.random((nodes, widths.pos)), edges, weights, edge_attr)


def tensors_of(graph: Example, names: Sequence[str], like: Tensor) -> dict[str, Tensor]:
    """The inputs of these names, with the type and the device of `like`."""
    tensors = {name: torch.tensor(np.array(values)).to(like) for name, values in graph._asdict().items()}
    tensors["edge_index"] = torch.tensor(graph.edge_index, device=like.device).contiguous()
    tensors["batch"] = torch.zeros(len(graph.x), dtype=torch.long, device=like.device)
    if "adj_t" in names:
        entries = tensors["edge_index"].flip(0), tensors["edge_weight"], (len(graph.x),) * 2
        tensors["adj_t"] = torch.sparse_coo_tensor(*entries, check_invariants=False).coalesce().to_sparse_csr()
    return {name: tensors[name] for name in names}


@dataclasses.dataclass(frozen=True)
class Call:
    """`passed` says which of INPUTS goes to each parameter of `forward`, or to each attribute of its `Data`."""

    passed: Mapping[str, str]
    required: tuple[str, ...]  # The parameters that are given by position. Those that are not passed get None.
    optional: tuple[str, ...]
    takes_data: bool = False
    takes_keywords: bool = False

    @property
    def inputs(self) -> list[str]:
        return list(self.passed.values())

    def passing(self, parameter: str, name: str | None) -> "Call":
        """The same call, but this parameter gets the input `name`. If `name` is None, the parameter is left out."""
        passed = {**self.passed, parameter: name}
        return dataclasses.replace(self, passed={key: value for key, value in passed.items() if value is not None})

    def arguments(self, tensors: Mapping[str, Tensor]) -> tuple[list[Any], dict[str, Any]]:
        values = {parameter: tensors[name] for parameter, name in self.passed.items()}
        if not self.takes_data:
            return [values.pop(parameter, None) for parameter in self.required], values
        # A `Batch` of one graph also has `ptr` and `num_graphs`, which a module that reads `batch` may expect.
        data = Batch.from_data_list([Data(num_nodes=len(values["batch"]))]) if "batch" in values else Data()
        data.update(values)
        return [data], {}


def signature_of(module: torch.nn.Module) -> Call:
    """The call that passes nothing yet."""
    parameters = inspect.signature(module.forward).parameters
    named = [p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    optional = [p.name for p in named if p.default is not p.empty]
    if isinstance(module, pyg.Sequential):
        required, optional = list(module.signature.param_dict), []
    elif not named:
        required = ["x", "edge_index"]
    takes_tensors = {"edge_index", "adj_t"} & {*optional} or {"x", "h", "input", "features", "pos"} & {*required}
    # A single argument that is named like no tensor is taken to be a `Data`.
    if len(required) == 1 and not takes_tensors:
        return Call({}, (), INPUTS, takes_data=True)
    takes_keywords = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return Call({}, tuple(required), tuple(optional), takes_keywords=takes_keywords)


def named_call(module: torch.nn.Module, inputs: Sequence[str]) -> Call:
    """An input goes to the parameter of its name, or else to the one at its index, unless that names another input."""
    call = signature_of(module)
    parameters = [*call.required, *call.optional]
    for index, name in enumerate(inputs):
        if name not in INPUTS:
            raise ValueError(f"inputs may hold {', '.join(INPUTS)}, got {name!r}")
        at_index = parameters[index] if index < len(parameters) else None
        if name in parameters and name not in call.passed:
            call = call.passing(name, name)
        # The first two parameters take any input: PyG's layers, for one, take an adj_t as their edge_index.
        elif at_index and (at_index not in INPUTS or (index < 2 and at_index not in inputs)):
            call = call.passing(at_index, name)
        elif call.takes_keywords:
            call = call.passing(name, name)
        else:
            raise ValueError(f"inputs holds {name!r}, but forward takes {', '.join(parameters)}")
    if missing := [parameter for parameter in call.required if parameter not in (*call.passed, *INPUTS)]:
        raise ValueError(f"inputs holds nothing for the argument {missing[0]} of forward")
    return call


def likely_calls(module: torch.nn.Module, has_edge_attr: bool) -> list[Call]:
    """What to try without `inputs`: the required arguments and `edge_weight`, and if that fails, `pos` or `adj_t`."""
    call = signature_of(module)
    edges = "adj_t" if "adj_t" in call.required else "edge_index"
    positional = ["x", edges, "edge_attr"] if has_edge_attr else ["x", edges]
    unplaced = [name for name in positional if name not in call.required]  # These go to parameters of other names.
    for parameter in call.required:
        if parameter in INPUTS:
            call = call.passing(parameter, parameter)
        elif unplaced:
            call = call.passing(parameter, unplaced.pop(0))
        else:
            raise ValueError(
                f"cannot tell what the argument {parameter} of forward is. Say so in inputs=, from "
                f"{', '.join(INPUTS)}; for anything else, wrap the module in one that computes it from those"
            )
    usual = ["x", "edge_index", "edge_weight"]
    if has_edge_attr or call.takes_data:
        usual.append("edge_attr")
    if call.takes_data:
        usual.append("batch")
    for name in usual:
        if name in call.optional and name not in call.inputs:
            call = call.passing(name, name)
    if has_edge_attr and "edge_attr" not in call.inputs and call.takes_keywords:
        call = call.passing("edge_attr", "edge_attr")
    return [call, *(call.passing(name, name) for name in ("pos", "adj_t") if name in call.optional)]
