"""What a layer sees of a graph or of a limit. Every method is a formula in one operation, `AggregationOp`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jgnnlimit import _checks
from jgnnlimit._core.aggregation import AggregationOp, EdgeView, Reduction
from jgnnlimit._core.traced import ZERO_GUARD, Code, to_jaxpr
from jgnnlimit._jaxpr import computing
from jgnnlimit._numerics import divide
from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions.edges import PairFunction, with_ones

Message = Callable[[Array], Array]
ViewName = Literal["everyone", "loops", "no_loops", "all_pairs"]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Neighborhood:
    """The neighbours of all nodes at once: the other nodes on a graph, the measure P in the limit.

    Every method returns one row for each node, and 0 for a node without neighbours. `psi` maps one feature vector to
    one message, and `fn(z_i, z_j, w_ij)` maps one edge to a vector. A NaN in a message makes that whole channel NaN.
    """

    _history: Sequence[Array]  # The features after 0, 1, ... layers.
    _latents: Array | None
    _aggregate: Callable[..., Array]  # Takes an AggregationOp and its operands.
    _weight_dtype: Any
    _count: Callable[[EdgeView | None], int]  # How many neighbours `apply` is handed under a view.
    _psi_at_target: bool = False  # Whether psi is evaluated on each edge, where it may read the target's values.
    _view: EdgeView | None = None
    _weighted: bool = True
    _all_pairs: bool = False
    _reverse: bool = False

    @property
    def own(self) -> Float[Array, "nodes width"]:
        """The nodes' own features z_i."""
        return self._history[-1]

    @property
    def latents(self) -> Float[Array, "nodes dim"]:
        """The nodes' own latent points X_i. To read those of the neighbours, pass them to `with_features`."""
        if self._latents is None or not jnp.issubdtype(self._latents.dtype, jnp.floating):
            raise ValueError(
                "this layer reads the nodes' positions, and the graph has none; pass latents= to as_graph or "
                "DenseGraph. Models of one large graph, such as SubgraphModel, need the positions among the features"
            )
        return self._latents

    def with_features(self, features: Float[Array, "nodes width"]) -> "Neighborhood":
        """The same edges between nodes that hold these features, so that `psi` and `fn` see them as z_i and z_j."""
        if jnp.ndim(features) != 2 or len(features) != len(self.own):
            raise ValueError(f"features must have shape (nodes, width), got {jnp.shape(features)}")
        return dataclasses.replace(self, _history=(*self._history[:-1], _checks.floating(features)))

    def earlier(self, depth: int) -> Float[Array, "nodes width"]:
        """The nodes' own features after `depth` layers: 0 is the input, and -1 is `own`."""
        if not -len(self._history) <= depth < len(self._history):
            raise ValueError(f"this layer can read the depths 0 to {len(self._history) - 1}, not {depth}")
        return self._history[depth]

    def view(self, name: ViewName) -> "Neighborhood":
        """The same nodes under other edges; see `View`."""
        if check_view(name) == "all_pairs":
            return dataclasses.replace(self, _all_pairs=self._view != "everyone")
        return self._under(name)  # type: ignore[arg-type]

    def mean(self, psi: Message) -> Float[Array, "nodes width"]:
        """mean_j w_ij ψ(z_j)."""
        return self._of_messages("all_pairs" if self._all_pairs else "mean", psi)

    def max(self, psi: Message) -> Float[Array, "nodes width"]:
        """max_j w_ij ψ(z_j), channel by channel."""
        return self._of_messages("max", psi)

    def sum(self, psi: Message) -> Float[Array, "nodes width"]:
        """Σ_j w_ij ψ(z_j). It grows with the degree, so a network has a limit only if that growth cancels."""
        return self._of_messages("sum", psi)

    def average(self, psi: Message) -> Float[Array, "nodes width"]:
        """Σ_j w_ij ψ(z_j) / Σ_j w_ij."""
        sums = self._of_messages("relative_sum", psi, with_weight=True)
        with jax.named_scope(ZERO_GUARD):
            return divide(sums[:, :-1], sums[:, -1:])

    def symmetric_average(self, psi: Message) -> Float[Array, "nodes width"]:
        """Σ_j w_ij ψ(z_j) / sqrt(d_i d_j), with d_i = Σ_j w_ij."""
        degrees = self._reduce("relative_sum", jnp.ones((len(self.own), 1), self.own.dtype))
        with jax.named_scope(ZERO_GUARD):
            inverse_roots = jnp.where(degrees == 0, 0, 1 / jnp.sqrt(jnp.where(degrees == 0, 1, degrees)))
        return inverse_roots * self._reduce("relative_sum", inverse_roots * self._send(psi))

    def pair_mean(self, fn: PairFunction, *, own: PyTree = None) -> Array:
        """mean_j fn(z_i, z_j, w_ij). `own`, any arrays with one row for each node, takes the place of z_i."""
        return self._reduce("mean", self.own, as_vector(fn, "fn"), own)

    def pair_max(self, fn: PairFunction, *, own: PyTree = None) -> Array:
        """max_j fn(z_i, z_j, w_ij), channel by channel. `own` is as in `pair_mean`."""
        return self._reduce("max", self.own, as_vector(fn, "fn"), own)

    def pair_sum(self, fn: PairFunction, *, own: PyTree = None) -> Array:
        """Σ_j fn(z_i, z_j, w_ij). `own` is as in `pair_mean`."""
        return self._reduce("sum", self.own, as_vector(fn, "fn"), own)

    def attend(
        self,
        psi: Message,
        *,
        c: PairFunction | None = None,
        logits: PairFunction | None = None,
        query: Message | None = None,
        key: Message | None = None,
    ) -> Array:
        """Σ_j a_ij ψ(z_j) / Σ_j a_ij, with a = c · exp(logits). With H heads, each weighs one of H parts of ψ.

        If they are given, `query(z_i)` and `key(z_j)` take the place of z_i and z_j in `c` and `logits`. They are
        computed once for each node, and not for each edge.
        """
        if c is None and logits is None:
            raise ValueError("attend needs c, logits or both")
        messages = self._send(psi)

        def scores(*edge: Array) -> tuple[Array | None, ...]:
            terms = [None if f is None else as_vector(f, name)(*edge) for name, f in (("c", c), ("logits", logits))]
            (heads,) = jnp.broadcast_shapes(*(term.shape for term in jax.tree.leaves(terms)))
            if messages.shape[1] % heads:
                raise ValueError(
                    f"c or logits must return a scalar, or one value for each head; its {heads} values do not divide "
                    f"psi's width, {messages.shape[1]}"
                )
            return tuple(terms)

        queries = self.own if query is None else _checks.on_rows(query, self.own, "query")
        keys = self.own if key is None else _checks.on_rows(key, self.own, "key")
        return self.with_features(keys)._reduce("softmax", jnp.hstack([keys, messages]), scores, own=queries)

    def apply(self, function: Callable[..., Array], *, masked: bool = False) -> Array:
        """function(z_i, neighbours' features, weights) on whole neighbourhoods; see `Aggregation`."""
        vector, count = as_vector(function, "F"), self._count(self._view)
        shapes = [((count, self.own.shape[1]), self.own.dtype), ((count,), self._weight_dtype)]
        if masked:
            shapes.append(((count,), bool))

        def message(own: Array, features: Array, weights: Array, *mask: Array) -> Array:
            return vector(own, features, weights, **({"mask": mask[0]} if masked else {}))

        return self._reduce("apply", self.own, message, neighbor=[jax.ShapeDtypeStruct(*part) for part in shapes])

    def eigenvectors(self, k: int, *, normalized: bool) -> Array:
        """The leading eigenvectors of the weights; see `Eigenvectors`."""
        if self._view == "everyone":
            raise ValueError('under the view "everyone" all weights are 1, so no eigenvector tells the nodes apart')
        scale = jnp.ones_like(self.own[:, :1])
        if normalized:  # The row of an isolated node is 0 under any scale.
            degrees = self._reduce("relative_sum", scale)
            with jax.named_scope(ZERO_GUARD):
                scale = 1 / jnp.sqrt(jnp.where(degrees == 0, 1, degrees))
        sent = jnp.hstack([scale, jax.lax.stop_gradient(self.own[:, :1])]).astype(self._weight_dtype)
        aggregation = AggregationOp("eigenvectors", k, sent.dtype, self._view, self._weighted)
        return scale * self._aggregate(aggregation, sent)

    def largest_sent(self, psi: Message) -> Array:
        """The largest message of any node, without a gradient: only a scale that keeps powers from overflowing."""
        return jax.lax.stop_gradient(self._reduce("largest", self._send(psi))[0])

    def largest_of_pairs(self, fn: PairFunction) -> Array:
        """Roughly `pair_max(fn)`, without a gradient: only a shift that keeps exponentials from overflowing."""
        return jax.lax.stop_gradient(self._reduce("largest", self.own, as_vector(fn, "fn")))

    def reversed(self) -> "Neighborhood":
        """The same edges the other way round, so that each node hears those that it sends to."""
        return dataclasses.replace(self, _reverse=not self._reverse)

    def unweighted(self) -> "Neighborhood":
        """The same neighbours, each with weight 1."""
        return dataclasses.replace(self, _weighted=False)

    def with_unit_loops(self) -> "Neighborhood":
        """The view "loops", in which an added loop has weight 1 on a weighted graph too."""
        return self._under("unit_loops")

    def _under(self, view: EdgeView) -> "Neighborhood":
        """These nodes under `view`, with its weights. Once the view is "everyone", no later one changes it."""
        if "everyone" in (view, self._view):
            return dataclasses.replace(self, _view="everyone", _weighted=True, _all_pairs=False)
        return dataclasses.replace(self, _view=view, _weighted=True)

    def _send(self, psi: Message) -> Array:
        return _checks.on_rows(psi, self.own, "psi")

    def _of_messages(self, reduce: Reduction, psi: Message, *, with_weight: bool = False) -> Array:
        """Reduce w_ij ψ(z_j), and if asked w_ij itself as a last channel."""
        extended = with_ones if with_weight else jnp.asarray
        if self._psi_at_target and not self._all_pairs:
            pairs = {"max": self.pair_max, "sum": self.pair_sum}.get(reduce, self.pair_mean)
            return pairs(lambda _, other, weight: weight * extended(_checks.floating(psi(other))))
        return self._reduce(reduce, extended(self._send(psi)))

    def _reduce(
        self,
        reduce: Reduction,
        sent: Array,
        fn: Callable[..., PyTree] | None = None,
        own: PyTree = None,
        neighbor: Sequence[jax.ShapeDtypeStruct] | None = None,
    ) -> Array:
        """Aggregate `fn(own_i, *neighbor)`, which by default is `fn(z_i, z_j, w_ij)`; without `fn`, w_ij sent_j."""
        if self._all_pairs and reduce not in ("all_pairs", "relative_sum"):
            raise ValueError(
                'the view "all_pairs" has weights 1 / α, so it serves only mean, average and symmetric_average'
            )
        dtype = jnp.promote_types(sent.dtype, self._weight_dtype)
        aggregation = AggregationOp(reduce, sent.shape[1], dtype, self._view, self._weighted, reverse=self._reverse)
        if fn is None:
            return self._for_each_node(self._aggregate(aggregation, sent))
        own = jax.tree.map(jnp.asarray, self.own if own is None else own)
        neighbor = neighbor or [_one_row(self.own), jax.ShapeDtypeStruct((), self._weight_dtype)]
        code, operands, is_own = trace_message(fn, own, neighbor)
        if reduce == "softmax":  # `attend` sends the keys, which are `self.own` here, and then the messages.
            aggregation = dataclasses.replace(aggregation, width=sent.shape[1] - self.own.shape[1])
        else:
            result: Any = code.jaxpr.outvars[0].aval
            dtype = jnp.promote_types(result.dtype, self._weight_dtype)
            aggregation = dataclasses.replace(aggregation, width=result.shape[0], dtype=dtype)
        aggregation = dataclasses.replace(aggregation, message=code, own=is_own)
        return self._for_each_node(self._aggregate(aggregation, sent, *operands))

    def _for_each_node(self, result: Array) -> Array:
        """Repeat a pooled result, which has a single row, for each node."""
        return jnp.broadcast_to(result, (len(self.own), result.shape[1]))


def _one_row(rows: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype)


def trace_message(
    fn: Callable[..., PyTree], own: PyTree, neighbor: Sequence[jax.ShapeDtypeStruct]
) -> tuple[Code, list[Array], tuple[bool, ...]]:
    """The code of a message, the operands that it really reads, and which of those are parts of `own`."""
    closed, structure = to_jaxpr(lambda neighbor, own: fn(own, *neighbor), neighbor, jax.tree.map(_one_row, own))
    jaxpr = closed.jaxpr
    of_neighbor, of_node = jaxpr.invars[: len(neighbor)], jaxpr.invars[len(neighbor) :]
    values = dict(zip([*jaxpr.constvars, *of_node], [*closed.consts, *jax.tree.leaves(own)], strict=True))
    equations, read = computing(jaxpr.eqns, jaxpr.outvars, {*values, *of_neighbor})
    read = [variable for variable in read if variable in values]
    code = Code(jaxpr.replace(constvars=[], invars=[*of_neighbor, *read], eqns=equations), structure)
    return code, [values[variable] for variable in read], tuple(variable in of_node for variable in read)


def check_view(name: ViewName) -> ViewName:
    if name not in get_args(ViewName):
        raise ValueError(f"a view is one of {', '.join(map(repr, get_args(ViewName)))}, got {name!r}")
    return name


def as_vector(function: Callable[..., Any], name: str) -> Callable[..., Array]:
    def vector(*args: Any, **kwargs: Any) -> Array:
        out = jnp.atleast_1d(_checks.floating(function(*args, **kwargs)))
        if out.ndim != 1:
            raise ValueError(f"{name} must return a scalar or a vector, got shape {out.shape}")
        return out

    return vector
