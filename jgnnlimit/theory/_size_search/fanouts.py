"""The cheapest fan-outs, one for each layer, that keep the nodes' classes.

A choice's cost, in sampled edges, is known without a draw, and its agreement is not. So the search tries only choices
that are cheaper than the best so far. It starts from the smallest equal fan-outs that pass, that is, change few enough
classes. It then moves one layer's fan-out, and gives the next layer the largest that still saves edges. If that passes,
the latter is lowered further. All choices use common random numbers, which makes their differences less noisy.

The winner has had some luck with those numbers. It is therefore confirmed on fresh draws, and raised until it passes.
"""

import bisect
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Float, PRNGKeyArray
from scipy.special import stdtrit

from jgnnlimit import _checks
from jgnnlimit._core.program import Program
from jgnnlimit._graphs.on_graph import outputs_from_latents
from jgnnlimit._layers.network import MPGNN, Layer
from jgnnlimit._limits.api import check_classes, limit
from jgnnlimit._limits.base import Limit
from jgnnlimit._models.neighbor_sampling import NeighborSampling
from jgnnlimit._progress import progress_bar

Choice = tuple[int, ...]  # A fan-out for each layer.
# A choice is tried on enough draws to see this many changes of class, which measures their share to 3%.
_CHANGES = 1000
_MOST_NODES = 100_000  # Those draws hold at most about this many nodes in all.
# A confirmation has at least so many draws, and so many times the draws of one try.
_LEAST_DRAWS, _LEAST_BATCHES = 64, 8
# The search aims at this share of the changes allowed, which leaves room for the confirmation's interval.
_MARGIN = 0.95
_GRID_RATIO = 1.2  # The fan-outs to which a layer may move are the rounded powers of this number.
_REACH = 3  # One move changes a fan-out by at most this factor.
_SAVING = 0.95  # Only a choice that costs at most this share of the best is tried.


@dataclasses.dataclass(frozen=True, eq=False)
class Fanouts:
    """Fan-outs, and what they gave on draws that played no part in their choice.

    Attributes:
        fanouts: One for each layer that hears neighbours, the first layer's first, as DGL takes them.
        agreement: The mean share of nodes that keep the class that they have on the whole graph.
        interval: A 95% interval for that mean.
        changed: For each node, the share of the draws in which it got another class.
        edges: The mean number of sampled edges that one node's output needs.
    """

    fanouts: list[int]
    agreement: float
    interval: tuple[float, float]
    changed: np.ndarray = dataclasses.field(repr=False)
    edges: float

    @property
    def num_neighbors(self) -> list[int]:
        """The same fan-outs with the nearest hop first, as PyTorch Geometric takes them.

        Its `NeighborLoader` runs all layers on one sampled subgraph, which at small fan-outs gives a lower agreement.
        """
        return self.fanouts[::-1]


def required_fanout(
    net: MPGNN | Layer,
    graph: object,
    features: Float[ArrayLike, "nodes width"],
    key: PRNGKeyArray,
    *,
    agreement: float = 0.99,
    progress: bool = True,
) -> Fanouts:
    """The fan-outs with the fewest sampled edges for a node, at which nodes keep their class.

    Each layer samples on its own, as in `NeighborSampling.sample` with a list. A node's class is its largest output.
    The search takes the agreement to rise with each fan-out; if it does not, a cheaper choice may exist.

    Args:
        net: A network, or one layer.
        graph: As `as_graph` returns or accepts it, such as PyTorch Geometric's `Data`.
        features: A row for each node.
        key: Decides the draws.
        agreement: The share of nodes that should keep their class, on average over the draws. Only fan-outs that drop
            no edge are certain to reach 1.
        progress: Whether to show a progress bar on a terminal.

    Raises:
        ValueError: If the output has one channel, is pooled over the nodes, or is not finite.

    Examples:
        >>> features = np.array([[5.0, 1.1]] + 9 * [[0.0, 1.1]])  # Node 0 outvotes up to three others.
        >>> jg.required_fanout(jg.Conv(lambda z: z), 1 - np.eye(10), features, jax.random.key(0)).fanouts
        [5]
    """
    allowed = 1 - _checks.share(agreement, "agreement")
    if not _checks.is_concrete(net, features, key):
        raise TypeError("required_fanout runs on the host, outside jit, vmap and grad")
    key = _checks.one_key(key)
    with progress_bar(None, shown=progress) as advance:
        draws = _Draws(limit(net, NeighborSampling(graph), features), key, allowed, advance)
        choice = draws.full if allowed == 0 else _cheapest(draws, _MARGIN * allowed)
        for attempt in itertools.count():
            found = draws.confirm(choice, attempt)
            if found.interval[0] >= agreement:
                break
            choice = _raised(draws, choice, 1 + 0.05 * 2**attempt)  # By 5%, then 10%, 20% and so on.
    return found


class _Draws:
    """What a choice costs, and how many classes it changes."""

    def __init__(self, lim: Limit, key: Array, allowed: float, advance: Callable[[float, str], None]) -> None:
        self.model, self.program, self.key, self.advance = lim.model, lim.program, key, advance
        check_classes(lim)
        if not self.program.hops:
            raise ValueError("no layer of this network hears its neighbours, so there is no fan-out to choose")
        if self.program.outputs[-1] not in self.program.per_node:
            raise ValueError(
                "the network pools over the nodes, so it has one class in all; for a fan-out, use "
                "required_size(limit(net, NeighborSampling(graph), features), agreement=1)"
            )
        graph = self.model.graph
        outputs = np.asarray(lim(graph.latents))
        if not np.isfinite(outputs).all():
            raise ValueError("the network gives NaN or inf on the whole graph; check the features and the weights")
        self.classes, self.full = outputs.argmax(1), (self.model.full_size,) * len(self.program.hops)
        self.batch = math.ceil(_CHANGES / max(allowed, _CHANGES / _MOST_NODES) / graph.size)  # The draws of one try.
        self.adjacency = graph.replace(weights=jnp.ones_like(graph.weights)).to_scipy()
        self.degrees = np.diff(self.adjacency.indptr)
        self.cost, self.tried = functools.cache(self._cost), functools.cache(self._tried)

    def _cost(self, choice: Choice) -> float:
        """The mean number of sampled edges that one node's output needs.

        A node needs the layer below at itself and at each sampled neighbour. An edge that is needed twice counts twice.
        """
        edges = np.zeros(len(self.degrees))
        for fanout in choice:
            kept = np.minimum(self.degrees, fanout)
            chance_of_edge = kept / np.maximum(self.degrees, 1)
            edges = edges + kept + chance_of_edge * (self.adjacency @ edges)
        return float(edges.mean())

    def _tried(self, choice: Choice) -> float:
        """The share of classes that change, on the draws that all choices share."""
        self.advance(1, f"trying {list(choice)}")
        return float(self._changed(choice, jax.random.fold_in(self.key, 0)).mean())

    def confirm(self, choice: Choice, attempt: int) -> Fanouts:
        """Measure a choice on fresh draws, with Student's interval for its agreement."""
        changed = np.zeros(len(self.classes))
        if choice == self.full:
            return Fanouts(list(choice), 1.0, (1.0, 1.0), changed, self.cost(choice))
        shares: list[float] = []
        for index in range(max(math.ceil(_LEAST_DRAWS / self.batch), _LEAST_BATCHES)):
            self.advance(1, f"confirming {list(choice)}, {len(shares)} draws")
            batch = self._changed(choice, jax.random.fold_in(jax.random.fold_in(self.key, 1 + attempt), index))
            changed += batch.sum(0)
            shares.extend(batch.mean(1))
        count, agreement = len(shares), 1 - float(np.mean(shares))
        radius = float(stdtrit(count - 1, 0.975) * np.std(shares, ddof=1) / math.sqrt(count))
        unseen = 3 / (count * len(changed))  # The rule of three: so rare a change may not have happened yet.
        interval = max(agreement - radius - unseen, 0.0), min(agreement + radius, 1.0)
        return Fanouts(list(choice), agreement, interval, changed / count, self.cost(choice))

    def _changed(self, choice: Choice, key: Array) -> np.ndarray:
        fanouts = np.array(choice, "int32")
        return np.asarray(_changed_classes(self.program, self.model, self.classes, fanouts, key, self.batch))


@functools.partial(jax.jit, static_argnames="draws")
def _changed_classes(
    program: Program, model: NeighborSampling, classes: Array, fanouts: Array, key: Array, draws: int
) -> Array:
    """Whether each node gets another class, or none, in each draw."""

    def one(key: Array) -> Array:
        outputs = outputs_from_latents(program, model.draw_layers(key, fanouts))
        return (outputs.argmax(1) != classes) | jnp.isnan(outputs).any(1)

    return lax.map(one, jax.random.split(key, draws))


def _with_fanout(choice: Choice, layer: int, fanout: int) -> Choice:
    return (*choice[:layer], fanout, *choice[layer + 1 :])


def _least(holds: Callable[[int], bool], most: int) -> int:
    """The smallest fan-out below `most` from which on a condition holds, or else `most`.

    It doubles and then bisects, so a small answer takes few tries.
    """
    high = next((2**power for power in range((most - 1).bit_length()) if holds(2**power)), most)
    low = 1 + 2 ** (high - 1).bit_length() // 2  # One above the last power of two that failed, or 1 if none did.
    return low + bisect.bisect_left(range(low, high), True, key=holds)


def _cheapest(draws: _Draws, allowed: float) -> Choice:
    """The cheapest choice found at which at most the share `allowed` of the classes change."""
    depth, most, failed = len(draws.full), draws.full[0], list[Choice]()
    grid = {min(round(_GRID_RATIO**power), most) for power in range(math.ceil(math.log(most, _GRID_RATIO)) + 1)}

    def passes(choice: Choice) -> bool:
        """A choice that is nowhere above a failed one is not worth a try."""
        if any(all(map(operator.le, choice, other)) for other in failed):
            return False
        if choice != draws.full and draws.tried(choice) > allowed:
            failed.append(choice)
            return False
        return True

    def improved(best: Choice, moved: Choice, layer: int) -> Choice:
        """Lower this layer's fan-out in `moved` for as long as that gives a cheaper choice that passes."""
        bound = _SAVING * draws.cost(best)
        fanout = _least(lambda k: draws.cost(_with_fanout(moved, layer, k)) > bound, most + 1) - 1
        cheaper = _with_fanout(moved, layer, fanout)
        return improved(cheaper, moved, layer) if fanout and passes(cheaper) else best

    best, before = (_least(lambda k: passes((k,) * depth), most),) * depth, None
    while best != before and depth > 1:
        before = best
        for layer in range(depth):
            distances = {fanout: abs(math.log(fanout / best[layer])) for fanout in grid}
            for fanout in sorted(grid, key=distances.__getitem__):
                if distances[fanout] <= math.log(_REACH):
                    best = improved(best, _with_fanout(best, layer, fanout), (layer + 1) % depth)
    return best


def _raised(draws: _Draws, choice: Choice, factor: float) -> Choice:
    """Multiply one fan-out by `factor`: the one that avoids the most changes of class per added edge."""
    most = draws.full[0]
    raised = [
        _with_fanout(choice, layer, min(math.ceil(factor * k), most)) for layer, k in enumerate(choice) if k < most
    ]

    def gain(other: Choice) -> float:
        return (draws.tried(choice) - draws.tried(other)) / (draws.cost(other) - draws.cost(choice))

    return max(raised, key=gain)
