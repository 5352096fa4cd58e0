"""Choose the methods for a limit, refine them, and combine their errors: for `limit`, the study and the theory."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit import _checks
from jgnnlimit._core.aggregation import Kind
from jgnnlimit._core.program import Program
from jgnnlimit._graphs.nearest import ShareKernel
from jgnnlimit._limits.base import rounding
from jgnnlimit._limits.integration import Integration
from jgnnlimit._limits.multiset import Multiset
from jgnnlimit._limits.rules import Rule
from jgnnlimit._limits.suprema import SUPREMA
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._reductions.tiles import largest_difference

Methods = dict[Kind, Any]  # One Method for each kind of aggregation. A readout may use one that no layer does.
_TYPICAL_TARGETS = 4096  # At how many points a limit is assumed to be evaluated.


def choose(
    model: RandomGraphModel, program: Program, rule: Rule | None, resolution: int, refinements: int, misses_part: bool
) -> Methods:
    """The methods at `resolution`, of whose steps the last `refinements` were asked for by a study or a search."""
    means = Integration.fitting(model, program, rule, 4.0 ** (resolution - refinements))
    means = means.replace(misses_part=misses_part)
    uses_rule = program.uses("mean") or isinstance(model.kernel, ShareKernel)  # Its radii come from the rule.
    for _ in range(refinements if uses_rule else 0):
        means = means.refined(model, program, keep_kind=rule is not None)
    maxima = next(filter(None, (method.fitting(model, program, 4.0**resolution) for method in SUPREMA)))
    return {"mean": means, "max": maxima, "apply": Multiset.fitting(4.0**resolution)}


def replicates(methods: Methods, model: RandomGraphModel, program: Program) -> list[Methods]:
    """Each replicate varies all methods at once, so the limit is solved only as often as one of them asks."""
    each = {kind: method.replicates(model, program) for kind, method in methods.items()}
    count = max((len(others) for kind, others in each.items() if program.uses(kind)), default=0)
    choices = {kind: each[kind] or [method] for kind, method in methods.items()}  # An exact method stays as it is.
    return [{kind: others[k % len(others)] for kind, others in choices.items()} for k in range(count)]


def error(methods: Methods, model: RandomGraphModel, program: Program, values: Any, others: Sequence[Any]) -> Array:
    """The limit's error, from its `values` and the replicates' `others`.

    The distances do not tell which method caused them, so each method reads them all, and the largest error counts.
    """
    if _checks.is_concrete(values, others):  # NumPy needs no compilation.
        values = np.asarray(values)
        distances: Any = np.array([np.abs(np.asarray(other) - values).max() for other in others])
    else:
        distances = jnp.array([largest_difference(other, values) for other in others])
    used = [method for kind, method in methods.items() if program.uses(kind) and method.replicates(model, program)]
    errors = [method.error(distances, rounding(values), model, program) for method in used if others]
    xp = distances.__array_namespace__()
    return jax.device_put(xp.asarray([*errors, rounding(values)], values.dtype).max())


def work(methods: Methods, model: RandomGraphModel, program: Program) -> float:
    """Roughly how many pairs one layer visits, while the limit is built and then evaluated."""
    used = {kind: method for kind, method in methods.items() if program.uses(kind)}
    # A method's points are targets for the layers below it. Means in the first layer alone add no such targets.
    targets = sum(
        method.size(model) for kind, method in used.items() if kind != "mean" or program.uses(kind, slice(1, None))
    )
    return sum(method.cost(model, program, _TYPICAL_TARGETS + targets) for method in used.values())
