"""The limit of a network, as users hold it."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from jgnnlimit import _checks
from jgnnlimit._core.program import Program
from jgnnlimit._core.traced import trace
from jgnnlimit._layers.forward import Count, Signal, count_on, trace_for_nodes
from jgnnlimit._layers.network import MPGNN, Layer
from jgnnlimit._limits.means.multiset import Multiset
from jgnnlimit._limits.means.rules import MonteCarlo, Rule
from jgnnlimit._limits.model_solver import ModelSolver
from jgnnlimit._limits.points import Points
from jgnnlimit._limits.setup import Setup
from jgnnlimit._limits.solver import Expectation, Readout, Solver, check_readout
from jgnnlimit._limits.status.causes import Status, explain
from jgnnlimit._limits.whole_graph import WholeGraphSolver, as_signal
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._models.neighbor_sampling import NeighborSampling
from jgnnlimit._models.subgraphs import WholeGraphModel
from jgnnlimit._numerics import namespace
from jgnnlimit._pytree import is_array


def limit(
    net: MPGNN | Layer,
    model: RandomGraphModel | WholeGraphModel,
    signal: Signal | Float[ArrayLike, "nodes width"],
    *,
    rule: Rule | None = None,
    resolution: int = 0,
) -> "Limit":
    r"""The continuous limit of `net` on graphs drawn from `model`, whose node i starts from `signal(X_i)`.

    Each layer's mean over neighbours becomes an integral, and its maximum an essential supremum. For a convolution:

    $$f_l(x) = \int W(x, y) \, \psi_l(f_{l-1}(y)) \, dP(y), \qquad f_0 = \text{signal}.$$

    The limit keeps the weights that it was built with, and is computed when it is first asked for. What this function
    refuses outside `jit` is NaN inside it, or has an infinite error.

    Args:
        net: A network, or one layer.
        model: Where the graphs come from.
        signal: `signal(x)`, or `signal(x, noise)` if the model has noise. For a `SubgraphModel` or
            `NeighborSampling` it may be the array of all nodes' features.
        rule: What integrates the means. By default it is chosen from the dimension, the kernel and the layers. Maxima
            are found separately, over the whole support.
        resolution: From -6 to 3. Each step takes about four times the points; negative values suit training loops.

    Raises:
        ValueError: If a function is not pure, a layer mixes the rows of different nodes, or sums do not cancel.
            Also for a bounded mean degree, whose limit is `local_limit`.

    Examples:
        >>> model = jg.RandomGraphModel(jg.GaussianKernel(), jg.Uniform(1))
        >>> lim = jg.limit(jg.NormalizedConv(lambda z: z), model, lambda x: x)
        >>> round(float(lim(jnp.array([0.5]))[0]), 5)
        0.5
    """
    return Limit(net, model, signal, rule, resolution)


class Limit(Setup):
    """The function f_L that a network converges to. Build one with `limit`.

    `lim(x)` maps latent points of shape (..., dim) to features of shape (..., d_L). If the model has noise and a
    node's output depends on its own, the call is `lim(x, noise)`. A limit is a pytree that carries its `net`, `model`
    and `signal`, and `lim.replace(net=other)` builds the other network's limit.
    """

    def __init__(self, net: MPGNN | Layer, model: Any, signal: Any, rule: Rule | None, resolution: int) -> None:
        if not (rule is None or isinstance(rule, Rule)):
            raise TypeError(f"rule must be GaussLegendre, Sobol, MonteCarlo or Quadrature, got {type(rule).__name__}")
        if _checks.integer(resolution, "resolution", minimum=-6) > 3:
            raise ValueError(f"resolution must be at most 3, which takes 64 times the points; got {resolution}")
        if isinstance(model, WholeGraphModel):
            if rule is not None:
                raise ValueError(
                    f"the limit of a {type(model).__name__} is the network on the whole graph, and takes no rule"
                )
            signal, resolution = as_signal(signal, model), 0
        elif isinstance(model, RandomGraphModel):
            model.check_has_limit()
        else:
            raise TypeError(
                "model must be a RandomGraphModel or a SubgraphModel, or come from block_model, point_cloud or "
                f"NeighborSampling; got {type(model).__name__}"
            )
        self.rule, self.resolution = rule, resolution
        super().__init__(net, model, signal)

    def __call__(
        self, x: Float[ArrayLike, "*batch dim"], noise: Float[ArrayLike, "*batch noise"] | None = None
    ) -> Float[Array, "*batch width"]:
        solver = self.solver
        (values,) = solver.outputs(self._points(x, noise, solver.depends_on_noise))
        _warn_of(solver)
        return _shaped_like(x, values)

    def outputs(
        self, x: Float[ArrayLike, "*batch dim"], noise: Float[ArrayLike, "*batch noise"] | None = None
    ) -> tuple[Float[Array, "*batch _"], ...]:
        """The limits f_0, f_1, ..., f_L of every depth, from this one limit."""
        solver = self.solver
        outputs = solver.outputs(self._points(x, noise, True), range(self.program.depth + 1))
        _warn_of(solver)
        return tuple(_shaped_like(x, values) for values in outputs)

    def error(
        self, x: Float[ArrayLike, "*batch dim"], noise: Float[ArrayLike, "*batch noise"] | None = None
    ) -> Float[Array, ""]:
        """An estimate of the largest absolute error of `lim(x)`, from its distance to independent, coarser limits.

        It is infinite if the limit cannot tell it at some x. Outside `jit`, a warning then says why.
        """
        solver = self.solver
        return _unless_unresolved(*solver.error(self._points(x, noise, solver.depends_on_noise)), np.inf)

    def readout(self, kind: Readout) -> Float[Array, " width"]:
        """The limit of the "mean" or the "max" of a graph's outputs over its nodes.

        It is NaN if it is unresolved, as is a maximum that still grows at the edge of the support. Outside `jit`, a
        warning then says why.
        """
        return _unless_unresolved(*self.solver.readout(check_readout(kind)), np.nan)

    def expect(self, fn: Callable[[Array, Array], ArrayLike]) -> Expectation:
        """The mean of `fn(x, z)`, a number or an array, over P and the noise, where z is the limit's output at x.

        For a loss at one node, this is the loss at infinite size. It works under `jit`, `vmap` and `grad`.

        Examples:
            >>> lim = jg.limit(jg.Conv(lambda z: z), jg.RandomGraphModel(lambda x, y: 1.0, jg.Uniform(1)), lambda x: x)
            >>> round(float(lim.expect(lambda x, z: 12 * (z[0] - x[0]) ** 2).value), 4)  # x has the variance 1 / 12.
            1.0
        """
        shapes = []

        def as_row(x: Array, z: Array) -> Array:
            value = _checks.floating(fn(x, z))
            shapes.append(value.shape)
            return value.reshape(1, -1)

        output = jax.ShapeDtypeStruct(self.program.widths[-1:], jnp.result_type(self.point.dtype, 1.0))
        found, status = self.solver.mean_of(trace(jax.tree_util.Partial(as_row), self.point, output))
        errors = _unless_unresolved(found.error, status, np.inf)
        return Expectation(found.value.reshape(shapes[0]), errors.reshape(shapes[0]))

    def _points(self, x: ArrayLike, noise: ArrayLike | None, needs_noise: bool) -> Points:
        if np.shape(x)[-1:] != self.point.shape or not np.size(x):
            raise ValueError(f"x must have shape (..., {self.point.shape[0]}), got {np.shape(x)}")
        if _checks.is_concrete(x):
            self.model.check_points(np.asarray(x))
        latents = _as_rows(x, self.point.dtype)
        if self.model.noise is None:
            if noise is not None:
                raise ValueError("the model has no noise, so the limit takes only x")
            return Points(latents)
        shape = (*np.shape(x)[:-1], self.model.noise.dim)
        if noise is None and not needs_noise:
            return Points(latents)
        if np.shape(noise) != shape:  # type: ignore[arg-type]
            got = "none" if noise is None else np.shape(noise)
            raise ValueError(f"a node's features depend on its own noise, so pass noise of shape {shape}; got {got}")
        return Points(latents, _as_rows(noise, self.point.dtype))

    def _trace(self, *, count: Count | None = None, size: int | None = None) -> tuple[Program, Any]:
        if isinstance(self.model, WholeGraphModel):
            graph = self.model.graph
            count = count or count_on(graph.size, graph.self_loops)
            return trace_for_nodes(self.net, self.signal, self.model.node_shapes(), graph.dtype, count), self.model
        # A user's sampler is traced for the size of the Monte Carlo rule, and an `Aggregation` for that of its sample.
        factor, distribution = 4.0**self.resolution, self.model.distribution
        rule = self.rule if isinstance(self.rule, MonteCarlo) else MonteCarlo(1 << 14)
        model = self.model.traced(size or rule.scaled(factor, distribution).count(distribution))
        shapes, neighbors = model.node_shapes(), Multiset.fitting(factor).count
        return trace_for_nodes(self.net, self.signal, shapes, shapes[0].dtype, count or (lambda view: neighbors)), model

    def _check_program(self) -> None:
        """Refuse what directed edges rule out, and warn of a layer that ignores a kernel's weights."""
        steps = [step for step in self.program.aggregations if step.operation.view != "everyone"]
        if self.model.is_directed and (reversing := [step.layer for step in steps if step.operation.reverse]):
            raise ValueError(
                f"layers[{reversing[0]}] reduces at the sources of the edges, as an out-degree does. The limit of "
                "that is not known here for nearest neighbours, whose edges are directed; use radius="
            )
        if self.program.has_eigenvectors and (self.model.is_directed or isinstance(self.model, NeighborSampling)):
            raise ValueError("Eigenvectors needs undirected graphs, and nearest or sampled neighbours are directed")
        unweighted = {step.layer for step in steps} - {step.layer for step in steps if step.operation.weighted}
        if unweighted and isinstance(self.model, RandomGraphModel) and self.model.edges is None:
            warnings.warn(
                f"layers[{min(unweighted)}] ignores the weights of the edges, and this model's graphs are complete. So "
                "it hears all nodes alike, whatever the kernel. Give the model edges=Bernoulli(), or use point_cloud.",
                stacklevel=5,
            )

    def _solver(self) -> Solver:
        if isinstance(self.model, WholeGraphModel):
            return WholeGraphSolver(self.program, self.model)
        program, usual_count = self.program, Multiset.fitting(4.0**self.resolution).count
        setup = self.with_fields()  # This copy has no solver, so no circle of references keeps the tables alive.

        def program_for(count: int) -> Program:
            is_traced = count == usual_count or not program.uses("apply")
            return program if is_traced else setup.trace_again(count=lambda view: count)[0]

        return ModelSolver(program_for, self.traced_model, self.rule, self.resolution)


def _warn_of(solver: Solver) -> None:
    for note in solver.notes if solver.is_concrete else ():
        warnings.warn(note, stacklevel=3)


def _unless_unresolved(values: Array, status: Status, otherwise: float) -> Array:
    if status is None:
        return jax.device_put(values)  # type: ignore[no-any-return]
    if _checks.is_concrete(status) and np.any(status):
        warnings.warn(explain(np.max(status)), stacklevel=3)
    return jax.device_put(namespace(values, status).where(status.any(), otherwise, values))  # type: ignore[no-any-return]


def _as_rows(values: Any, dtype: Any) -> Array:
    if not isinstance(values, jax.Array) and _checks.is_concrete(values):
        values = np.asarray(values, dtype)  # NumPy needs no compilation.
        return values.reshape(-1, values.shape[-1])
    values = jnp.asarray(values, dtype)
    return values.reshape(-1, values.shape[-1])


def _shaped_like(x: Any, values: Array) -> Array:
    """Give the rows the batch shape of x. A float32 x gets float32 values, even from a float64 limit."""
    values = values.reshape(*np.shape(x)[:-1], -1)
    return values.astype(x.dtype) if is_array(x) and x.dtype == jnp.float32 else values
