"""From a PyTorch Geometric model to a network."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jgnnlimit import _checks
from jgnnlimit._layers.network import MPGNN
from jgnnlimit._pyg.network import ConvertedNetwork
from jgnnlimit._pyg.plan import Plan, plan

if TYPE_CHECKING:
    import torch

    from jgnnlimit._pyg.running import Recording


def from_pyg(
    module: "torch.nn.Module",
    *,
    in_channels: int | None = None,
    inputs: Sequence[str] | None = None,
    edge_attr: Callable[[Array, Array], Array] | None = None,
    pos_channels: int | None = None,
) -> MPGNN:
    """Convert a PyTorch Geometric model, or one layer, so that `net(graph, x)` equals `module(x, edge_index)`.

    A copy of the module runs while its operations are recorded. They must be the same on a small graph and a large one,
    and values and gradients are checked against the module on a third. After global pooling, every row of the output
    holds the graph's output. Sums and degrees are converted too; `limit` decides whether they have a limit.

    Args:
        module: In eval mode.
        in_channels: The width of the features. By default it is found from the shapes of the weights.
        inputs: What you pass to `forward`, or what its `Data` holds: any of "x", "edge_index", "edge_weight",
            "edge_attr", "batch", "pos" and "adj_t". `pos` is the graph's latent points. By default the module gets its
            required arguments and `edge_weight`, and it is an error if another choice would change the result.
        edge_attr: `edge_attr(source, target)`, a JAX function of the latent points at the two ends of one edge.
            Without it, an "edge_attr" in `inputs` holds the graph's weights.
        pos_channels: The dimension of the latent points. By default the network takes those of 1, 2 and 3 that fit.

    Returns:
        A network with its own copy of the weights, in `net.weights` under their names in PyTorch. Parameters are
        `nnx.Param`s; running statistics, other buffers and the frozen part of a module are not trained.

    Raises:
        ValueError: Naming the operation and its place, if it is not covered, or the `inputs` to choose from.

    Examples:
        >>> from torch_geometric.nn import GCN
        >>> net = jg.from_pyg(GCN(2, 16, num_layers=2).eval())
        >>> net(jg.DenseGraph(np.ones((5, 5))), np.ones((5, 2))).shape
        (5, 16)
    """
    try:
        import torch

        from jgnnlimit._pyg import calls, checks, modules, running
    except ModuleNotFoundError as error:
        raise ImportError("from_pyg needs PyTorch Geometric: pip install torch torch-geometric") from error

    if in_channels is not None:
        in_channels = _checks.integer(in_channels, "in_channels", minimum=1)
    if pos_channels is not None:
        pos_channels = _checks.integer(pos_channels, "pos_channels", minimum=1)
    if inputs is not None and not (isinstance(inputs, list | tuple) and inputs):
        raise ValueError(f'inputs must be a list of names, such as ["x", "edge_index"], got {inputs!r}')
    if not (edge_attr is None or callable(edge_attr)):
        raise TypeError(f"edge_attr must be a function of two latent points, got {type(edge_attr).__name__}")
    modules.check_supported(module)

    with torch.inference_mode(False):
        module, function = modules.plain_copy(module), edge_attr and _as_leaf(edge_attr)
        tried = [calls.named_call(module, inputs)] if inputs else calls.likely_calls(module, bool(function))
        if function and "edge_attr" not in tried[0].inputs:
            raise ValueError(f"edge_attr= is given, but forward is passed only {', '.join(tried[0].inputs)}")
        invocations = [running.Invocation(module, call, function, bool(inputs)) for call in tried]
        recordings = running.record(invocations, in_channels, pos_channels)
        net = _network(module, recordings)
        graph = checks.check_equal(net, recordings[0])
        if not inputs:
            checks.check_call_is_clear(recordings[0].invocation, graph)
    return net


def _as_leaf(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """Wrap a callable that may be a pytree, so that it stays one leaf among an instruction's arguments."""
    return lambda source, target: jnp.asarray(function(source, target))


def _network(module: "torch.nn.Module", recordings: Sequence["Recording"]) -> ConvertedNetwork:
    """The network for these recordings, of which there is one for each dimension of the positions."""
    arrays: dict[str, np.ndarray] = {}
    plans: list[Plan] = []
    for _, _, tape, output in recordings:
        found = plan(tape.program, output, tape.features)
        # The plans for other dimensions share the first one's layers and constants, or are left out.
        same_arrays = all(np.array_equal(arrays[name], tape.arrays[name]) for name in arrays.keys() & tape.arrays)
        if not plans or (same_arrays and len(found.rounds) == len(plans[0].rounds)):
            plans.append(found)
            arrays |= tape.arrays
    # A module that is frozen as a whole was only made ready for inference, so it stays trainable.
    frozen = {name for name, weight in module.named_parameters() if not weight.requires_grad}
    trained = recordings[0].tape.parameters - frozen or recordings[0].tape.parameters
    kinds = dict.fromkeys(trained, nnx.Param)
    # Integers and truth values become floats, as `jax.grad` takes no other leaves.
    floats = jnp.result_type(float, *arrays.values())
    weights = {
        name: kinds.get(name, nnx.Variable)(jnp.asarray(array, None if array.dtype.kind == "f" else floats))
        for name, array in arrays.items()
    }
    return ConvertedNetwork(plans, weights)
