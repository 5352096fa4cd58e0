"""Refuse a network whose output never settles as the number of neighbours grows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit._core.program import Program
from jgnnlimit._limits import sums
from jgnnlimit._limits.counterpart import change_shrinks
from jgnnlimit._limits.driver import Methods
from jgnnlimit._limits.multiset import Multiset
from jgnnlimit._limits.points import Connectivity, Points, as_targets
from jgnnlimit._limits.solution import Solution, solve

# The test compares samples of few and of many neighbours, and draws so many samples of each size.
_FEW, _MANY, _SAMPLES = 16, 256, 4


def check_sums_cancel(solution: Solution, methods: Methods) -> None:
    """Solve the limit for graphs of another size, by the same rule. The last layer must not notice.

    Two huge sizes may also agree because both overflow, as z / |z| then is 0. Two moderate ones show that.
    """
    program, model = solution.program, solution.model
    if not program.has_sums:
        return
    points = Points(*model.draw_nodes(jax.random.key(0), 256))

    def outputs_with(**fields: float) -> list[Array]:
        other = solve(program, model, methods | {"mean": methods["mean"].with_fields(**fields)})
        return other.outputs(points, program.outputs)

    def agree(first: Array, second: Array) -> bool:
        # Where a saturated sum changes sign, the limit jumps, and a rare point may fall on that jump.
        return bool(np.asarray(sums.differs(first, second)).any(1).mean() < 0.01)

    outputs = solution.outputs(points, program.outputs)
    moderate, smaller = (outputs_with(sum_scale=2.0**-power)[-1] for power in (16, 18))  # N is 2^20 and 2^18.
    if agree(moderate, smaller) and not agree(moderate, outputs[-1]):
        raise ValueError(
            f"the sums of this network overflow {outputs[-1].dtype} before their growth cancels, or it never quite "
            "does and there is no limit; normalise after each sum, or enable jax_enable_x64"
        )
    settles = list(map(agree, outputs, outputs_with(sum_seed=1)))  # This takes a replicate's N and fluctuation.
    if not settles[-1]:
        # The features at depth l are the input of layers[l], so the last settled depth numbers the layer at fault.
        last_settled = max(depth for depth, settled in enumerate(settles) if settled or not depth)
        raise ValueError(
            f"layers[{last_settled}] has no limit: it sums over the neighbours, and its output keeps changing as the "
            "degree grows. Divide by the degree, or, if the degree of your graphs stays bounded, use local_limit"
        )


def check_settles(solution: Solution, methods: Methods, program_for: Callable[[int], Program]) -> None:
    """Refuse an `Aggregation` without a limit, by the test of `counterpart`.

    `program_for(count)` traces the network for so many neighbours.
    """
    model, steps = solution.model, [step for step in solution.program.aggregations if step.operation.kind == "apply"]
    if not steps:
        return
    points, count = Points(*model.draw_nodes(jax.random.key(0), 8)), methods["apply"].count
    nodes = methods["mean"].points(model)
    for connectivity in (Connectivity(model, step.operation) for step in steps if model.edges is not None):
        edges = connectivity.to_measure(as_targets(model, points.latents), nodes.latents, nodes.latent_masses())
        degrees = edges.sums(jnp.ones_like(nodes.latents[:, :1]))
        if ((degrees > 0) & (degrees * count < _FEW)).any():
            raise ValueError(
                f"the kernel joins fewer than {_FEW} of an Aggregation's {count} sampled neighbours; raise "
                "resolution, or move a constant factor from the kernel to Bernoulli(sparsity)"
            )

    def outputs(distinct: int, repeats: int) -> list[np.ndarray]:
        """The output of each layer, with shape (samples, points, width)."""
        program = program_for(distinct * repeats)
        samples = (Multiset(distinct * repeats, repeats=repeats, seed=seed) for seed in range(_SAMPLES))
        solutions = [solve(program, model, methods | {"apply": sample}) for sample in samples]
        return list(map(np.array, zip(*(each.outputs(points, program.outputs[1:]) for each in solutions), strict=True)))

    depths = zip(outputs(_FEW, 1), outputs(_FEW, 2), outputs(_MANY, 1), outputs(_MANY, 2), strict=True)
    for layer, (few, few_twice, many, many_twice) in enumerate(depths):
        is_tested = any(step.layer == layer for step in steps) and np.isfinite(many).all()
        if is_tested and not change_shrinks(few_twice - few, many_twice - many, many):  # type: ignore[arg-type]
            raise ValueError(
                f"layers[{layer}] has no limit: its output keeps changing with the number of neighbours, as a sum "
                "does; divide by that number"
            )
