"""How far the network on a graph is from its limit."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jgnnlimit._core.program import LATENTS, NOISE
from jgnnlimit._graphs.graphs import Graph
from jgnnlimit._graphs.on_graph import explain_nan, outputs_from_latents, with_sparsity
from jgnnlimit._limits.limit import Limit
from jgnnlimit._limits.local_limit import LocalLimit
from jgnnlimit._limits.setup import Setup
from jgnnlimit._limits.solver import Readout, check_readout, pool
from jgnnlimit._models.subgraphs import WholeGraphModel
from jgnnlimit._numerics import largest_difference


def noise_of(lim: Setup, graph: Graph) -> Array | None:
    if lim.model.noise is not None and graph.noise is None:
        raise ValueError("the model has noise, so graph must carry its own; add it by graph.replace(noise=...)")
    return None if lim.model.noise is None else graph.noise


def latents_of(lim: Setup, graph: Graph) -> Array:
    """The limit on subgraphs knows a node by its number, whatever other point the node has."""
    return graph.numbers if isinstance(lim.model, WholeGraphModel) and graph.numbers is not None else graph.latents


def outputs_on(lim: Setup, graph: Graph) -> Array:
    """The outputs of the limit's network on a graph, starting from the limit's signal."""
    if not isinstance(lim, Setup):
        raise TypeError(f"lim must be the result of limit(net, model, signal), got {type(lim).__name__}")
    if not isinstance(graph, Graph) or graph.latents is None:
        raise ValueError("graph must carry its latents: draw it with model.sample, or pass latents= to as_graph")
    if (latents := latents_of(lim, graph)).shape[1:] != lim.point.shape:
        raise ValueError(f"graph.latents must have shape (n, {lim.point.shape[0]}), got {latents.shape}")
    if jnp.issubdtype(latents.dtype, jnp.integer) and not isinstance(lim.model, WholeGraphModel):
        raise ValueError("the graph knows its nodes only by their numbers; pass their points to as_graph as latents=")
    noise, program = noise_of(lim, graph), lim.program_for(graph.size, graph.self_loops)
    graph = graph.traced().with_fields(latents=latents, noise=noise)
    if any(step.operation.reduce == "all_pairs" for step in program.aggregations):
        graph = with_sparsity(graph, lim.model.sparsity_at)
    outputs = outputs_from_latents(program, graph)
    explain_nan(outputs, program, graph, {LATENTS: graph.latents, NOISE: noise})
    return graph.filled(outputs)


def _limit_at_nodes(lim: Limit | LocalLimit, graph: Graph) -> Array:
    return graph.filled(lim(latents_of(lim, graph), noise_of(lim, graph)))


def mae(lim: Limit | LocalLimit, graph: Graph) -> Float[Array, ""]:
    r"""The paper's Maximum Absolute Error of the limit's network on `graph`.

    $$\mathrm{MAE} = \max_i \| z_i - f_L(X_i) \|_\infty$$

    It works under `jit`, `vmap` and `grad`. The graph may come from any model, and only one from `lim.model` converges
    to this limit.

    Raises:
        ValueError: If the graph carries no latents, or lacks the model's noise.

    Examples:
        >>> model = jg.block_model([[0.8, 0.1], [0.1, 0.5]])
        >>> lim = jg.limit(jg.Conv(jnp.cos), model, lambda x: x)
        >>> bool(jg.mae(lim, model.sample(jax.random.key(0), 10_000)) < 0.01)
        True
    """
    return largest_difference(outputs_on(lim, graph), _limit_at_nodes(lim, graph))


def pooled_error(lim: Limit | LocalLimit, graph: Graph, *, readout: Readout = "mean") -> Float[Array, ""]:
    """The largest absolute error of the "mean" or "max" readout of the limit's network on `graph`."""
    pooled = pool(outputs_on(lim, graph), check_readout(readout), graph.node_mask)
    return largest_difference(pooled, lim.readout(readout))


def agreement(lim: Limit | LocalLimit, graph: Graph) -> Float[Array, ""]:
    """The share of the nodes of `graph` whose largest output is in the same channel as the limit's.

    Of equal outputs the first counts, as in `argmax`. If the network pools over the nodes, the share is 0 or 1.

    Raises:
        ValueError: If the output has one channel.

    Examples:
        >>> model = jg.NeighborSampling(1 - np.eye(3))
        >>> lim = jg.limit(jg.Conv(lambda z: z), model, np.array([[1, 0], [1, 0], [1, 0.5]]))
        >>> float(jg.agreement(lim, model.sample(jax.random.key(0), 1)))
        1.0
    """
    outputs = outputs_on(lim, graph)
    check_classes(lim)
    values = _limit_at_nodes(lim, graph)
    share = (outputs.argmax(1) == values.argmax(1)).sum(where=graph.node_mask).astype(float) / graph.node_mask.sum()
    return jnp.where(jnp.isnan(outputs).any() | jnp.isnan(values).any(), jnp.nan, share)


def check_classes(lim: Setup) -> None:
    if lim.program.widths[-1] < 2:
        raise ValueError(
            "agreement compares the largest of several outputs, and this network has one channel; if its sign decides, "
            "let the last layer return the two channels [0, z]"
        )
