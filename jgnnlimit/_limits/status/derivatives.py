"""Refuse a derivative of the limit that the sum over fixed nodes would get wrong.

If a parameter moves a jump of an integrand, the integral's first derivative has a term on that jump, which no node
sees. A kink does the same to the second derivative, and so does a maximiser that moves. Each such place is an obstacle.
One pass over the traced program finds which inputs can move each obstacle, and which obstacles lie under an integral.
The limit's value is then multiplied by a 1 for each, which counts how often those inputs are differentiated.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jgnnlimit import _checks
from jgnnlimit._core import smoothness
from jgnnlimit._core.program import FEATURES, LATENTS, NOISE, Program, Step
from jgnnlimit._core.smoothness import JUMP, KINK
from jgnnlimit._core.traced import Code, Traced, trace
from jgnnlimit._distributions.base import Atomic, Cube, Distribution
from jgnnlimit._distributions.mixtures import Mixture
from jgnnlimit._graphs.kernels import kernel_code
from jgnnlimit._jaxpr import interpret
from jgnnlimit._limits.points import Connectivity, Points
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._reductions.offers import Positive, offers

_ADVICE = {
    "jump": "Smooth it, as a sigmoid does a threshold and GaussianKernel a radius, or take finite differences",
    "kink": "Use a smooth function, such as softplus or tanh, or take finite differences of the gradient",
    "supremum": "Take finite differences of the gradient, or use PowerMean",
    "sample": "Write the layer with means, or take finite differences of the limit",
}


@dataclasses.dataclass(frozen=True)
class _Obstacle:
    """`order()` derivatives in the `inputs` are right. That takes a trial, which the first `least` are spared."""

    where: str
    inputs: frozenset[int]
    least: float
    order: Callable[[], float]
    kind: str | None = None  # By default it is a jump or a kink.

    def check(self, times: int) -> None:
        if times <= self.least or times <= (order := self.order()):
            return
        kind = self.kind or ("jump" if order == JUMP else "kink")
        raise ValueError(
            f"this derivative of the limit, of order {times}, would be wrong: it moves a {kind} in {self.where}, and "
            f"the term from that is not computed. {_ADVICE[kind]}"
        )


def _fixed(where: str, inputs: frozenset[int], order: int, kind: str) -> _Obstacle:
    return _Obstacle(where, inputs, order, lambda: order, kind)


class _Flow(NamedTuple):
    """What is known of a value. Inputs are numbered by their place in `_Analysis.inputs`."""

    inputs: frozenset[int] = frozenset()  # Those whose derivative reaches it.
    varies: bool = False  # Whether it depends on a continuous point.
    ahead: frozenset[_Obstacle] = frozenset()  # Obstacles at the node itself, which count once it is integrated over.
    obstacles: frozenset[_Obstacle] = frozenset()

    def integrated(self, fixed: frozenset[int] = frozenset()) -> "_Flow":
        """The integral over the node, which the inputs in `fixed` do not move."""
        moved = (dataclasses.replace(obstacle, inputs=obstacle.inputs - fixed) for obstacle in self.ahead)
        return _Flow(self.inputs - fixed, self.varies, frozenset(), self.obstacles.union(moved))


def _joint(values: Iterable[Any]) -> _Flow:
    inputs, varies, ahead, obstacles = zip(
        _Flow(), *(value for value in values if isinstance(value, _Flow)), strict=True
    )
    return _Flow(frozenset().union(*inputs), any(varies), frozenset().union(*ahead), frozenset().union(*obstacles))


def _through(code: Code, arguments: Sequence[_Flow], where: str) -> list[_Flow]:
    """The flows of a function's outputs."""
    positions, varying = itertools.count(), tuple(argument.varies for argument in arguments)

    def apply(equation: JaxprEqn, inputs: list[Any]) -> list[_Flow]:
        flow, names = _joint(inputs), tuple(smoothness.branches(equation))
        position = next(positions) if names else None
        if equation.primitive.name == "stop_gradient":
            flow = _Flow(varies=flow.varies)
        elif names and flow.varies and flow.inputs:
            order = functools.partial(smoothness.order, code, position, names, varying)
            obstacle = _Obstacle(f"{where} (at `{names[0]}`)", flow.inputs, smoothness.least_order(code, names), order)
            flow = flow._replace(ahead=flow.ahead | {obstacle})
        return [flow] * len(equation.outvars)

    return [_joint([output]) for output in interpret(code.jaxpr, arguments, apply)]


class _Analysis:
    """Follows the inputs that may be differentiated, which are the tracers, through a program on a model."""

    def __init__(self, program: Program, model: RandomGraphModel, points: Points | None, *, is_local: bool) -> None:
        self.inputs: list[Any] = []
        self.model, self.is_local = model, is_local
        self.latents, self.masses = self._of_distribution(model.distribution, "P")
        noise, noise_masses = (
            (_Flow(), _Flow()) if model.noise is None else self._of_distribution(model.noise, "the noise")
        )
        self.masses = _joint([self.masses, noise_masses])
        self.x, own_noise = (self._input(None if points is None else points[part]) for part in (0, 1))
        self.of_target = self.x.inputs | own_noise.inputs
        self.kernel = list(map(self._input, jax.tree.leaves(model.kernel)))
        self.flows = dict(enumerate(map(self._input, [*program.constants, *program.parameters]), FEATURES + 1))
        self.flows |= {LATENTS: _joint([self.latents, self.x]), NOISE: _joint([noise, own_noise])}
        for step in program.steps:
            read = [self.flows[index] for index in step.inputs]
            where = f"layers[{step.layer}]" if step.layer >= 0 else "the signal"
            if isinstance(step.operation, Code):
                self.flows[step.output] = _through(step.operation, read, where)[0]
            else:
                self.flows[step.output] = self._aggregated(step, read, where)

    def _input(self, value: Any) -> _Flow:
        if _checks.is_concrete(value) or not jnp.issubdtype(value.dtype, jnp.floating):
            return _Flow()
        self.inputs.append(value)
        return _Flow(frozenset({len(self.inputs) - 1}))

    def of_function(self, function: Traced, arguments: Sequence[_Flow], where: str) -> list[_Flow]:
        return _through(
            function.code, [*map(self._input, [*function.constants, *function.parameters]), *arguments], where
        )

    def _of_distribution(self, distribution: Distribution, where: str) -> tuple[_Flow, _Flow]:
        """The flows of a point that stands for the distribution, and of its mass."""
        if offers(distribution, Atomic):
            return self._input(distribution.points), self._input(distribution.masses)
        if offers(distribution, Mixture):
            points, masses = zip(*(self._of_distribution(part, where) for part in distribution.parts), strict=True)
            return _joint(points), _joint([*masses, self._input(distribution.masses)])
        anywhere = _Flow(varies=True)
        if _checks.is_concrete(distribution):
            return anywhere, _Flow()
        if offers(distribution, Cube):
            placed = jax.tree_util.Partial(lambda cube, unit: (cube.place(unit), cube.density(unit)), distribution)
            points, masses = self.of_function(trace(placed, jnp.zeros((1, distribution.cube_dim))), [anywhere], where)
            return points, masses
        # A sampler that chooses among draws, by a coin or by rejection, has no masses to carry the derivative.
        inputs = _joint(map(self._input, jax.tree.leaves(distribution))).inputs
        is_choosing = "stop_gradient" in distribution.draw.code.operations  # type: ignore[attr-defined]
        (points,) = self.of_function(distribution.draw, [anywhere], f"the sampler of {where}")  # type: ignore[attr-defined]
        choices = {_fixed(f"the sampler of {where}", inputs, JUMP, "jump")} if is_choosing else set()
        return points._replace(obstacles=points.obstacles.union(choices)), _Flow()

    def _aggregated(self, step: Step, read: list[_Flow], where: str) -> _Flow:
        aggregation, connectivity = step.operation, Connectivity(self.model, step.operation)
        sent, *operands = read
        if aggregation.reduce == "largest":
            return _Flow(varies=sent.varies and not aggregation.is_pooling)
        own = _joint(operands)
        if connectivity.is_pointwise:  # A node hears its own message, so nothing is integrated.
            return _joint(
                read
                if aggregation.message is None
                else _through(aggregation.message, [sent, _Flow(), *operands], where)
            )
        weight = kernel = _Flow()
        if connectivity.weights != "everyone" and not self.is_local:
            kernel = self._of_kernel(where)
            weight = kernel if connectivity.weights == "kernel" else weight
        parts = [sent.integrated(self.of_target), kernel.integrated(), self.masses.integrated()]
        if aggregation.message is not None:
            mask = [_Flow()] * (len(aggregation.message.jaxpr.invars) - len(operands) - 2)
            arguments = [each._replace(ahead=frozenset()) for each in (parts[0], weight, *mask, *operands)]
            parts.append(_joint(_through(aggregation.message, arguments, where)).integrated())
        result = _joint(parts)
        extra = self._beyond_means(step, where, result, kernel, sent.varies or kernel.varies)
        varies = (
            own.varies or (result.varies and self.is_local) or kernel.varies or (connectivity.has_loop and sent.varies)
        )
        at_node = _joint([own, sent if connectivity.has_loop and aggregation.kind != "mean" else None])
        return _joint([result._replace(obstacles=result.obstacles.union(extra)), at_node])._replace(varies=varies)

    def _of_kernel(self, where: str) -> _Flow:
        source, where = self.latents._replace(ahead=frozenset()), f"the kernel under {where}"
        # With `share=`, the masses move the radius.
        target = _joint([source, self.x, self.masses if self.model.is_directed else None])
        code = kernel_code(self.model.kernel, self.model.distribution.dim)
        return _joint([*_through(code, [*self.kernel, target, source], where), self.latents.integrated()])

    def _beyond_means(self, step: Step, where: str, result: _Flow, kernel: _Flow, varies: bool) -> list[_Obstacle]:
        """The obstacles of a maximum, or of a function of a sample of neighbours."""
        aggregation, is_drawn = step.operation, self.model.edges is not None
        if aggregation.kind == "apply":  # Its sample has no masses, and a quantile of it follows a single point.
            is_quantile = varies and bool({"sort", "top_k"} & aggregation.message.operations)
            inputs = result.inputs if is_quantile else self.masses.inputs | (kernel.inputs if is_drawn else frozenset())
            return [_fixed(f"the Aggregation of {where}", inputs, JUMP, "sample")]
        if aggregation.kind != "max" or not varies:
            return []
        if self.is_local:
            return [_fixed(f"the maximum of {where}", result.inputs, KINK, "kink")]
        # Where W or a density reaches 0, the set over which the supremum is taken ends.
        ends = [*self.masses.ahead, *(kernel.ahead if is_drawn and not offers(self.model.kernel, Positive) else ())]
        edges = [_fixed(f"the neighbours of {where}", obstacle.inputs, JUMP, "jump") for obstacle in ends]
        return [_fixed(where, result.inputs, KINK, "supremum"), *edges]

    def guarded(self, values: Array, flow: _Flow) -> Array:
        for obstacle in flow.obstacles:
            if inputs := [self.inputs[index] for index in sorted(obstacle.inputs)]:
                values = values * _one_p.bind(*inputs, obstacle=obstacle, times=0).astype(values.dtype)
        return values


def at_points(
    values: Sequence[Array], program: Program, model: RandomGraphModel, points: Points, depths: Sequence[int]
) -> list[Array]:
    """The limit's features at these points and depths, which now refuse any derivative that would be wrong."""
    if _checks.is_concrete(program, model, points):
        return list(values)
    analysis = _Analysis(program, model, points, is_local=False)
    flows = (analysis.flows[program.outputs[depth]] for depth in depths)
    return [analysis.guarded(each, flow) for each, flow in zip(values, flows, strict=True)]


def of_supremum(values: Array, program: Program, model: RandomGraphModel) -> Array:
    """The same for the maximum of the last layer over the support."""
    if _checks.is_concrete(program, model):
        return values
    analysis = _Analysis(program, model, None, is_local=False)
    flow = _joint([analysis.flows[program.outputs[-1]], analysis.latents]).integrated()
    ends = [_fixed("the support", obstacle.inputs, JUMP, "jump") for obstacle in analysis.masses.ahead]
    moving = [_fixed("the readout", flow.inputs, KINK, "supremum")] * flow.varies
    return analysis.guarded(values, _Flow(obstacles=flow.obstacles.union(ends, moving)))


def of_expectation(values: Array, program: Program, model: RandomGraphModel, function: Traced) -> Array:
    """The same for the mean of `function(x, z)` under a local limit."""
    if _checks.is_concrete(program, function):
        return values
    analysis = _Analysis(program, model, None, is_local=True)
    flows = analysis.of_function(function, [analysis.latents, analysis.flows[program.outputs[-1]]], "the function")
    return analysis.guarded(values, _joint(flows).integrated())


def _count_derivative(inputs: Sequence[Any], tangents: Sequence[Any], *, obstacle: _Obstacle, times: int) -> Any:
    """JAX calls this only if an input has a tangent. An outer derivative then finds the raised count."""
    obstacle.check(times + 1)
    one = _one_p.bind(*inputs, obstacle=obstacle, times=times + 1)
    return one, ad.Zero(jax.typeof(one))


# It is a primitive, because `scan` drops a custom derivative rule after one use.
_one_p = Primitive("one")
_one_p.def_impl(lambda *inputs, **params: jnp.ones((), "float32"))
_one_p.def_abstract_eval(lambda *inputs, **params: jax.core.ShapedArray((), np.dtype("float32")))
mlir.register_lowering(_one_p, mlir.lower_fun(_one_p.impl, multiple_results=False))
ad.primitive_jvps[_one_p] = _count_derivative
batching.primitive_batchers[_one_p] = lambda inputs, axes, **params: (_one_p.bind(*inputs, **params), None)
