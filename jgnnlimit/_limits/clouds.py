"""What the limit needs for clouds of nearest neighbours, and the cases in which it does not describe them."""

import jax
import numpy as np

from jgnnlimit import _checks
from jgnnlimit._core.program import Program
from jgnnlimit._graphs.nearest import ShareKernel
from jgnnlimit._graphs.on_graph import run_on_graph
from jgnnlimit._limits.base import rounding
from jgnnlimit._limits.driver import Methods
from jgnnlimit._limits.points import Points, nearby_first
from jgnnlimit._limits.solution import solve
from jgnnlimit._models.distribution_base import Atomic, Distribution
from jgnnlimit._models.mixtures import Mixture
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._models.point_clouds import is_pointwise
from jgnnlimit._reductions.offers import offers
from jgnnlimit._reductions.tiles import take

_DRAWS = 4096
# More repeated draws than this share mean atoms. In float32, a few of a continuous distribution coincide too.
_MOST_REPEATED = 0.01
_TRIAL_NEIGHBORS, _TRIAL_SIZES = 4, (128, 8192)
_LEAST_FALL = 0.9  # Even in 40 dimensions, distances to neighbours shrink by this factor between those sizes.


def check_has_limit(model: RandomGraphModel) -> None:
    if is_pointwise(model) and model.noise is not None:
        raise ValueError(
            "with noise, neighbors= has no limit: a node hears only so many draws of the noise, so its output stays "
            "random however large the cloud. Let their number grow, with share= or radius="
        )
    if isinstance(model.kernel, ShareKernel) and _has_atoms(model.distribution):
        raise ValueError(
            "share= has no limit for a distribution with atoms, as ties then decide who is nearest, and no ball has "
            "exactly that mass. Use radius=, or a continuous distribution such as a Surface"
        )


def _has_atoms(distribution: Distribution) -> bool:
    if offers(distribution, Mixture):
        return any(map(_has_atoms, distribution.parts))
    if offers(distribution, Atomic) or not _checks.is_concrete(distribution):
        return offers(distribution, Atomic)
    with jax.core.eval_context():
        points = np.asarray(distribution.sample(jax.random.key(0), _DRAWS))
    return len(np.unique(points, axis=0)) < (1 - _MOST_REPEATED) * _DRAWS


def with_measured_balls(model: RandomGraphModel, methods: Methods) -> RandomGraphModel:
    """Let a `ShareKernel` find its radii from the nodes of the rule for means, so that replicates show their error."""
    if not isinstance(model.kernel, ShareKernel):
        return model
    nodes = methods["mean"].rule.nodes(model.distribution, methods["mean"].pad_to)
    points, _, masses = take(nodes, nearby_first(nodes.latents))
    return model.with_fields(kernel=model.kernel.replace(points=points, masses=masses))


def pointwise_fault(program: Program, model: RandomGraphModel, methods: Methods) -> str | None:
    """A warning if the worst node errs no less in a large cloud than in a small one.

    This looks no further than the first pooling, whose error is a single random number, and may be small by luck.
    """
    if not is_pointwise(model):
        return None
    sent_to_poolings = [step.inputs[0] for step in program.aggregations if step.operation.view == "everyone"]
    wanted = sent_to_poolings[:1] or [program.outputs[-1]]
    model = model.with_fields(neighbors=_TRIAL_NEIGHBORS)
    solution, errors = solve(program, model, methods), []
    for size in _TRIAL_SIZES:
        graph = model.sample(jax.random.key(0), size)
        nodes = Points(graph.latents)
        (outputs,), (values,) = run_on_graph(program, graph, nodes.as_inputs(), wanted), solution.outputs(nodes, wanted)
        errors.append(np.abs(np.asarray(outputs) - np.asarray(values)).max(0))
    # A channel that is mostly 0 may show no error at all in the small cloud.
    negligible = errors[0].max() / 100 + 8 * rounding(np.asarray(outputs))
    if (errors[1] <= _LEAST_FALL * errors[0] + negligible).all():
        return None
    return (
        "Larger clouds come no closer to this limit. It takes a node's neighbours to equal the node, which fails where "
        "the features jump, in a tail, or if a layer magnifies their differences, as (y - x) / |y - x| does."
    )
