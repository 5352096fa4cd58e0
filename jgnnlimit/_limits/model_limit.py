"""The limit on a random graph model (W, P)."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jgnnlimit import _checks
from jgnnlimit._core.program import Program
from jgnnlimit._graphs.kernels import BlockKernel
from jgnnlimit._layers.forward import Count, Signal, trace_for_nodes
from jgnnlimit._layers.network import MPGNN, Layer, as_network
from jgnnlimit._limits import check_sample, clouds, diagnosis, driver, sums, unresolved
from jgnnlimit._limits.base import Limit, Readout
from jgnnlimit._limits.check_sample import Findings
from jgnnlimit._limits.local_limit import check_degree_grows
from jgnnlimit._limits.mismatch import check_edges_suit
from jgnnlimit._limits.multiset import Multiset
from jgnnlimit._limits.points import Points
from jgnnlimit._limits.rules import MonteCarlo, Rule
from jgnnlimit._limits.second_derivative import warning_of_second_derivative
from jgnnlimit._limits.settling import check_settles, check_sums_cancel
from jgnnlimit._limits.solution import Solution, solve
from jgnnlimit._limits.support import may_be_unbounded, search_dim
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._pytree import as_pytree, copied


class ModelLimit(Limit):
    """The limit on a `RandomGraphModel`. It chooses its methods, solves the layers, and checks the result.

    Its replicates, its refinements and the limits that stop short of the support's edge are copies of it, which differ
    in the private fields below.
    """

    model: RandomGraphModel
    findings = Findings()
    _refinements = 0  # How many steps of `resolution` came from `refined`.
    _replicate: int | None = None  # Which of the replicates this is.
    _margin = 0.0  # How far its searches stay from the edge of the support.

    def __init__(
        self, net: MPGNN | Layer, model: RandomGraphModel, signal: Signal, rule: Rule | None, resolution: int
    ) -> None:
        if not isinstance(model, RandomGraphModel):
            raise TypeError(
                "model must be a RandomGraphModel or a SubgraphModel, or come from block_model, point_cloud or "
                f"NeighborSampling; got {type(model).__name__}"
            )
        clouds.check_has_limit(model)
        check_degree_grows(model)
        self.net, self.model, self.signal = copied((as_network(net), model, as_pytree(signal, "signal")))
        self.rule, self.resolution = rule, resolution
        self._take_snapshot()
        check_edges_suit(self.program, self.model)
        latents, _ = self.traced_model.node_shapes()
        self.point = jax.ShapeDtypeStruct(latents.shape[1:], latents.dtype)
        solution = self._remembered("solution", self._solve, even_traced=True)
        if _checks.is_concrete(self):
            with jax.core.eval_context():
                check_sums_cancel(solution, self.methods)
                check_settles(solution, self.methods, lambda count: self._trace(count=lambda view: count)[0])
                self.findings = check_sample.examine(solution, self.methods)
                self.findings = dataclasses.replace(self.findings, notes=self.notes + diagnosis.notes(self))
            for note in self.notes:
                warnings.warn(note, stacklevel=3)

    @property
    def methods(self) -> driver.Methods:
        program, model = self._traced()
        methods = driver.choose(
            model, program, self.rule, self.resolution, self._refinements, self.findings.misses_part
        )
        if self._margin:
            methods["max"] = methods["max"].within(self._margin)
        return methods if self._replicate is None else driver.replicates(methods, model, program)[self._replicate]

    @property
    def solution(self) -> Solution:
        return self._remembered("solution", self._solve)

    @property
    def depends_on_noise(self) -> bool:
        return self.model.noise is not None and self.program.outputs[-1] in self.solution.noisy

    @property
    def notes(self) -> tuple[str, ...]:
        return self.findings.notes

    @property
    def is_slow(self) -> bool:
        layers = {step.layer for step in self.program.aggregations if step.operation.kind == "max"}
        return self.methods["max"].is_slow or (len(layers) > 1 and self.solution.nesting > 1)

    def model_for(self, size: int) -> RandomGraphModel:
        return self.trace_again(size=size)[1] if search_dim(self.model) is None else self.traced_model

    def replicates(self) -> Sequence[Self]:
        def copies() -> list[Self]:
            count = len(driver.replicates(self.methods, self.traced_model, self.program))
            return [self.with_fields(_replicate=index) for index in range(count)]

        return self._remembered("replicates", copies)

    def estimate(self, values: ArrayLike, others: Sequence[ArrayLike]) -> Array:
        return driver.error(self.methods, self.traced_model, self.program, values, others)

    @property
    def checks(self) -> unresolved.Checks:
        """The tables that find the targets at which the replicates would not show the error."""
        return self._remembered("checks", lambda: unresolved.make_checks(self.solution, self.methods))

    def short_of_edge(self) -> list[Self]:
        """This limit with its searches stopped far from the edge of the support, and near to it, if that may matter."""
        if not may_be_unbounded(self.traced_model, self.program) or self.methods["max"].within(0) is None:
            return []
        eps = float(np.finfo(jnp.result_type(float)).eps)
        return self._remembered("short_of_edge", lambda: [self.with_fields(_margin=eps**k) for k in (1 / 3, 2 / 3)])

    def causes(self, points: Points) -> Any:
        return diagnosis.causes(self, points)

    def pooled(self, kind: Readout) -> Array:
        if kind == "mean":
            return _weighted_mean(*self.outputs_at_nodes())
        highest = [
            lim.methods["max"].highest(self.traced_model, Partial(_last_output, lim.solution))[None]
            for lim in (*self.short_of_edge(), self)
        ]
        grows = len(highest) > 1 and diagnosis.grows_at_edge(*highest)
        return warning_of_second_derivative(jnp.where(grows, jnp.nan, highest[-1])[0], self.traced_model)

    def pooled_cause(self, kind: Readout) -> int:
        return diagnosis.readout_cause(self, kind)

    def outputs_at_nodes(self) -> tuple[Points, Array]:
        """The nodes of the rule for means, and the last layer's features there."""
        nodes = self.methods["mean"].points(self.traced_model)
        return nodes, self.solution.outputs(nodes, self.program.outputs[-1:], nesting=2)[0]

    def refined(self, budget: float) -> Self | None:
        finer = self.with_fields(resolution=self.resolution + 1, _refinements=self._refinements + 1)
        before, after = (driver.work(lim.methods, self.traced_model, self.program) for lim in (self, finer))
        if not before < after <= budget:
            return None
        if self.findings.misses_part and not check_sample.examine(finer.solution, finer.methods).misses_part:
            return finer.with_fields(findings=dataclasses.replace(self.findings, misses_part=False))
        return finer

    def _points(self, x: ArrayLike, noise: ArrayLike | None, needs_noise: bool) -> Points:
        if isinstance(self.model.kernel, BlockKernel) and _checks.is_concrete(x) and np.size(x):
            blocks, numbers = len(self.model.kernel.table), np.asarray(x)
            if not 0 <= numbers.min() <= numbers.max() < blocks:
                raise ValueError(f"x must hold the numbers of blocks, from 0 to {blocks - 1}")
        return super()._points(x, noise, needs_noise)

    def _trace(self, *, count: Count | None = None, size: int | None = None) -> tuple[Program, Any]:
        # A user's sampler is traced for the size of the Monte Carlo rule, and an `Aggregation` for that of its sample.
        factor = 4.0 ** (self.resolution - self._refinements)
        rule = self.rule if isinstance(self.rule, MonteCarlo) else MonteCarlo(1 << 14)
        model = self.model.traced(size or rule.scaled(factor, self.model.distribution).count(self.model.distribution))
        shapes, neighbors = model.node_shapes(), Multiset.fitting(factor).count
        return trace_for_nodes(self.net, self.signal, shapes, shapes[0].dtype, count or (lambda view: neighbors)), model

    def _solve(self) -> Solution:
        program, methods = self.program, self.methods
        if self._refinements and program.uses("apply"):
            program, _ = self.trace_again(count=lambda view: methods["apply"].count)
        return solve(program, clouds.with_measured_balls(self.traced_model, methods), methods)

    def _where_to_compare(self, points: Points) -> Points:
        return self.methods["max"].where_to_compare(self.traced_model, points) if self.program.uses("max") else points

    def _outputs(self, points: Points, wanted: Sequence[int], quickly: bool = False) -> Sequence[Array]:
        solution = self.solution
        outputs = solution.outputs(points, wanted, nesting=min(solution.nesting - 1, 1) if quickly else 3)
        if not solution.program.has_sums or len(wanted) == 1:
            return outputs
        # The features between a sum and the layer that cancels its growth have no limit.
        others = self.replicates()[0].solution.outputs(points, wanted)
        return [jnp.where(sums.differs(*both), jnp.nan, both[0]) for both in zip(outputs, others, strict=True)]


def _last_output(solution: Solution, points: Points, exactly: bool, climbing: bool = False) -> Array:
    solution = solution.for_a_climb() if climbing else solution
    return solution.outputs(points, solution.program.outputs[-1:], nesting=3 if exactly else 0)[0]


@jax.jit
def _weighted_mean(nodes: Points, values: Array) -> Array:
    masses = nodes.masses if len(values) == len(nodes.masses) else nodes.latent_masses()
    return (masses[:, None] * values).sum(0)
