"""The cheapest fan-outs at which a neighbour loader keeps the nodes' classes.

A choice's cost, in sampled edges, is known without a draw, and its agreement is not. So the search tries only choices
that are cheaper than the best so far. It starts from the smallest equal fan-outs that pass, that is, change few enough
classes. For DGL alone, it then moves one layer's fan-out, and gives the next layer the largest that still saves edges.
If that passes, the latter is lowered further. All choices use common random numbers, which steadies the search.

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
from jgnnlimit._layers.network import MPGNN, Layer
from jgnnlimit._limits.limit import Limit, limit
from jgnnlimit._models.neighbor_sampling import NeighborSampling
from jgnnlimit._progress import progress_bar
from jgnnlimit._sizing.loaders import Loader, LoaderName, loaders_for

Choice = tuple[int, ...]  # A fan-out for each layer or hop.
Decision = Callable[[Array], ArrayLike]
# A choice is tried on enough draws to see this many changes of class, which measures their share to 3%.
_CHANGES = 1000
_MOST_NODES = 100_000  # Those draws hold at most about this many nodes in all.
_MOST_DRAWS = 128  # If few of the nodes count, a try stops at so many draws, as each runs on the whole graph.
# A confirmation has at least so many draws, and so many times the draws of one try.
_LEAST_DRAWS, _LEAST_TRIES = 64, 8
# The search aims at this share of the changes allowed, which leaves room for the confirmation's interval.
_MARGIN = 0.95
_GRID_RATIO = 1.2  # The fan-outs to which a layer may move are the rounded powers of this number.
_REACH = 3  # One move changes a fan-out by at most this factor.
_SAVING = 0.95  # Only a choice that costs at most this share of the best is tried.


@dataclasses.dataclass(frozen=True, eq=False)
class Fanouts:
    """Fan-outs, and what they gave on draws that played no part in their choice.

    Attributes:
        fanouts: One for each layer that hears neighbours, the first layer's first, as DGL takes them. With
            `loader="pyg"` there is one for each hop, and the hops may be more than the layers.
        agreement: The mean share of nodes that keep the class that they have on the whole graph. If no loader was
            named, this and the next two are those of the loader that did worse.
        interval: A 95% interval for that mean.
        changed: For each node, the share of the draws in which it got another class; NaN if it was never a seed.
        edges: The mean number of sampled edges that one node's output needs.
    """

    fanouts: list[int]
    agreement: float
    interval: tuple[float, float]
    changed: np.ndarray = dataclasses.field(repr=False)
    edges: float

    @property
    def num_neighbors(self) -> list[int]:
        """The same fan-outs with the nearest hop first, as PyTorch Geometric takes them."""
        return self.fanouts[::-1]


def required_fanout(
    net: MPGNN | Layer,
    graph: object,
    features: Float[ArrayLike, "nodes width"],
    key: PRNGKeyArray,
    *,
    agreement: float = 0.99,
    loader: LoaderName | None = None,
    batch_size: int | None = None,
    nodes: ArrayLike | None = None,
    decision: Decision | None = None,
    progress: bool = True,
) -> Fanouts:
    """The fan-outs with the fewest sampled edges for a node, at which nodes keep their class.

    The fan-outs are equal, unless `loader="dgl"`. The search takes the agreement to rise with each fan-out; if it does
    not, a cheaper choice may exist.

    Args:
        net: A network, or one layer.
        graph: As `as_graph` returns or accepts it, such as PyTorch Geometric's `Data`.
        features: A row for each node.
        key: Decides the draws.
        agreement: The share of nodes that should keep their class, on average over the draws. Only fan-outs that drop
            no edge are certain to reach 1.
        loader: "pyg" for the rule of PyTorch Geometric's `NeighborLoader`, which runs all layers on one subgraph, or
            "dgl" for that of DGL's `NeighborSampler`, which samples each layer on its own. None asks for both.
        batch_size: The number of seed nodes in a shuffled batch. A network that pools over the nodes, or passes
            messages against the edges, needs it. For any other, the answer holds for batches of every size.
        nodes: A mask or the indices of the seed nodes, such as `data.test_mask`. By default all nodes count.
        decision: Maps one node's outputs to what must stay equal, in JAX. By default it is `argmax`; `lambda z: z > 0`
            serves one logit, or several labels.
        progress: Whether to show a progress bar on a terminal.

    Raises:
        ValueError: If the output is pooled over the nodes or is not finite, if the network needs a `loader` or a
            `batch_size`, or if no fan-out reaches the agreement.

    Examples:
        >>> features = np.array([[5.0, 1.1]] + 9 * [[0.0, 1.1]])  # Node 0 outvotes up to three others.
        >>> jg.required_fanout(jg.Conv(lambda z: z), 1 - np.eye(10), features, jax.random.key(0)).fanouts
        [5]
    """
    allowed = 1 - _checks.share(agreement, "agreement")
    if not _checks.is_concrete(net, features, key):
        raise TypeError("required_fanout runs on the host, outside jit, vmap and grad")
    key = _checks.one_key(key)
    if batch_size is not None:
        batch_size = _checks.integer(batch_size, "batch_size", minimum=1, maximum=2**31 - 1)
    lim = limit(net, NeighborSampling(graph), features)
    _check_network(lim, decision)
    seeds = _seed_nodes(nodes, lim.model.graph.size)
    loaders = loaders_for(lim.program, lim.model.graph, loader, batch_size)
    # A new object is traced anew, and so sees the present values of whatever the user's function closes over.
    decide = jnp.argmax if decision is None else functools.partial(decision)
    with progress_bar(None, shown=progress) as advance:
        draws = _Draws(lim, loaders, seeds, decide, key, allowed, advance)
        choice = draws.full if allowed == 0 else _cheapest(draws, _MARGIN * allowed)
        for attempt in itertools.count():
            found = draws.confirm(choice, attempt)
            if found.interval[0] >= agreement:
                break
            if choice == draws.full:
                raise ValueError(
                    f"no fan-out is sure to reach an agreement of {agreement}: all neighbours in {len(choice)} hops "
                    f"give {found.interval[0]:.4f} to {found.interval[1]:.4f}, as the network sees only its batch "
                    "where it pools over the nodes or passes messages against the edges. Try a larger batch_size"
                )
            choice = _raised(draws, choice, 1 + 0.05 * 2**attempt)  # By 5%, then 10%, 20% and so on.
    return found


def _check_network(lim: Limit, decision: Decision | None) -> None:
    program = lim.program
    if decision is None and program.widths[-1] < 2:
        raise ValueError(
            "a class is the largest of several outputs, and this network has one channel; if its sign decides, pass "
            "decision=lambda z: z > 0"
        )
    if not program.hops:
        raise ValueError("no layer of this network hears its neighbours, so there is no fan-out to choose")
    if program.outputs[-1] not in program.per_node:
        raise ValueError(
            "the network pools over the nodes, so it has one class in all; for a fan-out, use "
            "required_size(limit(net, NeighborSampling(graph), features), agreement=1)"
        )
    if not np.isfinite(lim(lim.model.graph.latents)).all():
        raise ValueError("the network gives NaN or inf on the whole graph; check the features and the weights")


def _seed_nodes(nodes: ArrayLike | None, size: int) -> np.ndarray:
    """The increasing indices of the nodes that count."""
    given = np.arange(size) if nodes is None else np.asarray(nodes)
    if given.dtype == bool and given.shape == (size,):
        given = np.flatnonzero(given)
    if not given.size:
        raise ValueError("nodes selects no node")
    if given.ndim != 1 or given.dtype.kind not in "iu" or given.min() < 0 or given.max() >= size:
        raise ValueError(f"nodes must be a boolean mask of length {size}, or a list of indices from 0 to {size - 1}")
    if len(np.unique(given)) < len(given):
        raise ValueError("nodes repeats an index; if it is a mask of 0 and 1, convert it to booleans")
    return np.sort(given)


class _Draws:
    """What a choice costs, and how many classes it changes."""

    def __init__(
        self,
        lim: Limit,
        loaders: list[Loader],
        nodes: np.ndarray,
        decision: Decision,
        key: Array,
        allowed: float,
        advance: Callable[[float, str], None],
    ) -> None:
        self.model, self.program, self.key, self.advance = lim.model, lim.program, key, advance
        self.loaders, self.nodes, self.decision = loaders, nodes, decision
        graph, loader = self.model.graph, loaders[0]
        outputs = np.asarray(lim(graph.latents))
        self.classes, self.full = jax.vmap(decision)(outputs[nodes]), (self.model.full_size,) * loader.hops
        self.may_be_unequal = not any(each.needs_equal_fanouts for each in loaders)
        wanted = _CHANGES / max(allowed, _CHANGES / _MOST_NODES)
        seeds = min(loader.batch_size or len(nodes), len(nodes))
        self.per_try = math.ceil(min(wanted / seeds, max(_MOST_DRAWS, wanted / graph.size)))
        self.adjacency = graph.replace(weights=jnp.ones_like(graph.weights)).to_scipy()
        self.degrees = np.diff(self.adjacency.indptr)
        self.cost, self.tried = functools.cache(self._cost), functools.cache(self._tried)

    def _cost(self, choice: Choice) -> float:
        """The mean number of sampled edges that one node's output needs.

        In DGL a node samples anew for each layer, and in PyTorch Geometric once. An edge needed twice counts twice.
        """
        edges = np.zeros(len(self.degrees))
        for fanout in choice:
            kept = np.minimum(self.degrees, fanout)
            chance_of_edge = kept / np.maximum(self.degrees, 1)
            own = edges if self.loaders[0].name == "dgl" else 0
            edges = own + kept + chance_of_edge * (self.adjacency @ edges)
        return float(edges[self.nodes].mean())

    def _tried(self, choice: Choice) -> float:
        """The share of classes that change under the worse loader, on the draws that all choices share."""
        self.advance(1, f"trying {list(choice)}")
        key = jax.random.fold_in(self.key, 0)
        return max(float(np.nanmean(self._changed(loader, choice, key), 1).mean()) for loader in self.loaders)

    def confirm(self, choice: Choice, attempt: int) -> Fanouts:
        """Measure a choice on fresh draws, under the loader that does worse."""
        key = jax.random.fold_in(self.key, 1 + attempt)
        return min((self._measure(loader, choice, key) for loader in self.loaders), key=lambda found: found.interval[0])

    def _measure(self, loader: Loader, choice: Choice, key: Array) -> Fanouts:
        """The agreement under one loader, with Student's interval."""
        chances = np.full(len(self.degrees), np.nan)
        if choice == self.full and loader.batch_size is None:
            chances[self.nodes] = 0
            return Fanouts(list(choice), 1.0, (1.0, 1.0), chances, self.cost(choice))
        changes, as_seed = np.zeros((2, len(self.nodes)))
        shares: list[float] = []
        for index in range(max(math.ceil(_LEAST_DRAWS / self.per_try), _LEAST_TRIES)):
            self.advance(1, f"confirming {list(choice)}, {len(shares)} draws")
            changed = self._changed(loader, choice, jax.random.fold_in(key, index))
            changes += np.nansum(changed, 0)
            as_seed += np.isfinite(changed).sum(0)
            shares.extend(np.nanmean(changed, 1))
        count, agreement = len(shares), 1 - float(np.mean(shares))
        radius = float(stdtrit(count - 1, 0.975) * np.std(shares, ddof=1) / math.sqrt(count))
        unseen = 3 / float(as_seed.sum())  # The rule of three: so rare a change may not have happened yet.
        interval = max(agreement - radius - unseen, 0.0), min(agreement + radius, 1.0)
        chances[self.nodes] = changes / np.where(as_seed > 0, as_seed, np.nan)
        return Fanouts(list(choice), agreement, interval, chances, self.cost(choice))

    def _changed(self, loader: Loader, choice: Choice, key: Array) -> np.ndarray:
        fanouts, keys = np.array(choice, "int32"), jax.random.split(key, self.per_try)
        arrays = self.program, self.model, self.nodes, self.classes, fanouts, keys
        return np.asarray(_changed_classes(loader, self.decision, *arrays), float)


@functools.partial(jax.jit, static_argnames=("loader", "decision"))
def _changed_classes(
    loader: Loader,
    decision: Decision,
    program: Program,
    model: NeighborSampling,
    nodes: Array,
    classes: Array,
    fanouts: Array,
    keys: Array,
) -> Array:
    """For each draw and node: 1 if it gets another class or none, 0 if it keeps its class, NaN if it is no seed."""

    def one(key: Array) -> Array:
        outputs, is_seed = loader.run(program, model, nodes, fanouts, key)
        differs = jnp.not_equal(jax.vmap(decision)(outputs), classes).reshape(len(nodes), -1).any(1)
        return jnp.where(is_seed, differs | jnp.isnan(outputs).any(1), jnp.nan)

    return lax.map(one, keys)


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
    while best != before and depth > 1 and draws.may_be_unequal:
        before = best
        for layer in range(depth):
            distances = {fanout: abs(math.log(fanout / best[layer])) for fanout in grid}
            for fanout in sorted(grid, key=distances.__getitem__):
                if distances[fanout] <= math.log(_REACH):
                    best = improved(best, _with_fanout(best, layer, fanout), (layer + 1) % depth)
    return best


def _raised(draws: _Draws, choice: Choice, factor: float) -> Choice:
    """Multiply one fan-out by `factor`: the one that avoids the most changes of class per added edge.

    Fan-outs that must be equal are all raised.
    """
    most = draws.full[0]
    if not draws.may_be_unequal:
        return (min(math.ceil(factor * choice[0]), most),) * len(choice)
    raised = [
        _with_fanout(choice, layer, min(math.ceil(factor * k), most)) for layer, k in enumerate(choice) if k < most
    ]

    def gain(other: Choice) -> float:
        added = draws.cost(other) - draws.cost(choice)  # It is 0 if the nodes that count need none of the new edges.
        return (draws.tried(choice) - draws.tried(other)) / added if added else 0

    return max(raised, key=gain)
