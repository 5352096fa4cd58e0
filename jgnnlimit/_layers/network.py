"""Networks: layers in sequence."""

import itertools
from collections.abc import Callable, Sequence

from flax import nnx
from jax import Array
from jaxtyping import ArrayLike, Float

from jgnnlimit import _checks
from jgnnlimit._core.neighborhood import Neighborhood
from jgnnlimit._core.program import FEATURES, LATENTS
from jgnnlimit._core.tracing import NoFixedSteps
from jgnnlimit._graphs.graphs import Graph
from jgnnlimit._graphs.on_graph import explain_nan, run_on_graph
from jgnnlimit._layers.forward import run_on_padded, run_without_tracing, trace_for_graph
from jgnnlimit._layers.functions import attach, outermost


class Layer(nnx.Module):
    """The base class of layers. A subclass stores its modules as attributes and defines `aggregate`."""

    def aggregate(self, neighbors: Neighborhood) -> Float[Array, "nodes width"]:
        """Return the new features of all nodes, of shape (nodes, width).

        Row i may depend only on row i of the arrays that `neighbors` gives, or the layer has no limit.
        """
        raise NotImplementedError(f"{type(self).__name__} must define aggregate(self, neighbors)")

    def __call__(self, graph: Graph, features: Float[ArrayLike, "n in"]) -> Float[Array, "n out"]:
        return MPGNN([self])(graph, features)

    def runs_user_code(self) -> bool:
        """Whether `aggregate` is the user's own, and so must be tested for mixing the rows of different nodes."""
        return not type(self).aggregate.__module__.startswith("jgnnlimit.")

    def _widths(self) -> tuple[int, ...] | None:
        """The widths of the features from input to output, or None if they are unknown before the first call."""
        return None


# This ends the errors of a user who lists an activation or a Linear as a layer, as in torch.nn.Sequential.
_NODE_WISE = "for an activation or a readout at each node, use Update(layer, activation=...)"


class _FunctionLayer(Layer):
    """A plain function of a `Neighborhood`, as a layer. `name` is what error messages call it."""

    def __init__(self, function: Callable[[Neighborhood], Array], name: str) -> None:
        self.function = attach(function, name)

    def runs_user_code(self) -> bool:
        return True

    def aggregate(self, neighbors: Neighborhood) -> Array:
        try:
            return self.function(neighbors)
        except TypeError as error:
            raise TypeError(f"{error}\nA function that serves as a layer gets a Neighborhood; {_NODE_WISE}") from error


LayerLike = Layer | Callable[[Neighborhood], Array]


def as_layer(layer: LayerLike, name: str) -> Layer:
    if isinstance(layer, nnx.Module) and not isinstance(layer, Layer):
        raise TypeError(f"{name} must be a layer, such as Conv(psi), got {type(layer).__name__}; {_NODE_WISE}")
    if not isinstance(layer, Layer):
        return _FunctionLayer(layer, name)
    _check_call(layer, Layer)
    return layer


def _check_call(module: nnx.Module, base: type) -> None:
    if type(module).__call__ is not base.__call__:
        raise TypeError(
            f"{type(module).__name__} overrides __call__, which would be skipped: networks and limits run each layer's "
            f"aggregate. Put what __call__ adds into a layer; {_NODE_WISE}"
        )


class MPGNN(nnx.Module):
    """A message-passing network: `net(graph, features)` maps features of shape (n, d_0) to (n, d_L).

    It is a flax module, and so a pytree: pass it to `jit`, `vmap` and `grad` like an array.

    Args:
        layers: Each is a `Layer`, or a function of a `Neighborhood`. A layer listed twice has tied weights.

    Raises:
        ValueError: If the widths do not chain, or two different layers share a module.

    Examples:
        >>> rngs = nnx.Rngs(0)
        >>> net = jg.MPGNN([jg.Conv(jg.MLP((2, 8), rngs=rngs)), jg.MaxConv(jg.MLP((8, 3), rngs=rngs))])
        >>> graph = jg.RandomGraphModel(jg.GaussianKernel(), jg.Uniform(2)).sample(jax.random.key(0), 50)
        >>> net(graph, graph.latents).shape
        (50, 3)
    """

    def __init__(self, layers: Sequence[LayerLike]) -> None:
        if callable(layers) or not (layers := list(layers)):
            raise ValueError("layers must be a list of at least one layer")
        distinct = list({id(layer): layer for layer in layers}.values())
        # JAX would turn a layer that is stored twice into two untied copies. So each is stored once, and `order` gives
        # the index in `stored` of the layer at each depth.
        self.order = tuple([id(layer) for layer in distinct].index(id(layer)) for layer in layers)
        self.stored = nnx.List([as_layer(layer, "each of layers") for layer in distinct])
        variables = list(map(id, outermost(self, nnx.Variable)))
        if len(set(variables)) < len(variables):
            raise ValueError(
                "one module appears in two places, and JAX would untie its weights; list the same layer object twice "
                "to tie them, or use nnx.clone for an independent copy"
            )
        for index, (first, second) in enumerate(itertools.pairwise(layer._widths() for layer in self.layers)):
            if first and second and first[-1] != second[0]:
                raise ValueError(
                    f"widths do not chain: layers[{index}] returns {first[-1]}, layers[{index + 1}] expects {second[0]}"
                )

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers, in order."""
        return tuple(self.stored[index] for index in self.order)

    def __call__(self, graph: Graph, features: Float[ArrayLike, "n in"]) -> Float[Array, "n out"]:
        return self._run(graph, features, every_depth=False)[-1]

    def outputs(self, graph: Graph, features: Float[ArrayLike, "n in"]) -> tuple[Float[Array, "n _"], ...]:
        """The features after 0, 1, ..., L layers, from one forward pass."""
        return self._run(graph, features, every_depth=True)

    def _run(self, graph: Graph, features: ArrayLike, *, every_depth: bool) -> tuple[Array, ...]:
        if not isinstance(graph, Graph):
            raise TypeError(
                f"graph must be a LatentGraph, DenseGraph or SparseGraph, got {type(graph).__name__}; call "
                "net(graph, features), with a graph from model.sample or as_graph"
            )
        z = _checks.matrix(features, "features", "(n, width)")
        if len(z) != graph.size:
            raise ValueError(f"features must have {graph.size} rows, one for each node, got shape {z.shape}")
        # The kernel and the layers are traced at each call, so that compiled code never holds a stale closure. The
        # `program` lists the layers' steps, and its outputs are the features at each depth.
        graph = graph.traced()
        if graph.count is not None:
            return tuple(run_on_padded(self, graph, z))
        try:
            program = trace_for_graph(self, graph, z)
        except NoFixedSteps:
            # A layer aggregates inside a while_loop or a derivative. It can run eagerly, but compiles at each call.
            return tuple(run_without_tracing(self, graph, z))
        inputs = {LATENTS: graph.latents, FEATURES: z}
        outputs = run_on_graph(program, graph, inputs, program.outputs if every_depth else program.outputs[-1:])
        explain_nan(outputs[-1], program, graph, inputs)
        return tuple(outputs)


def as_network(net: MPGNN | Layer) -> MPGNN:
    if isinstance(net, Layer):
        return MPGNN([net])
    if not isinstance(net, MPGNN):
        raise TypeError(
            f"net must be an MPGNN or a layer, got {type(net).__name__}; convert a PyTorch module with from_pyg"
        )
    _check_call(net, MPGNN)
    return net
