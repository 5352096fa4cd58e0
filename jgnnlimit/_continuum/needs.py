"""Find out which reductions a layer uses, by tracing it once."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jgnnlimit import _checks
from jgnnlimit._layers.network import MPGNN, apply_layer
from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions.edges import PairFunction
from jgnnlimit._reductions.neighborhood import Message, Neighborhood, as_vector
from jgnnlimit._reductions.tiles import take

MEANS = frozenset({"mean", "pair_mean", "degrees"})
MAXIMA = frozenset({"max", "pair_max"})


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Needs:
    uses: frozenset[str]  # Of MEANS, MAXIMA, "apply" and "own".
    maxima: int  # How many channels are maxima.


class _Probe(Neighborhood):
    def __init__(self, features: Array) -> None:
        self._others, self.maxima = features, 0
        self.uses: set[str] = set()

    @property
    def own(self) -> Array:
        self.uses.add("own")
        return self._others

    def _record(self, use: str, out: Array) -> Array:
        self.uses.add(use)
        self.maxima += out.shape[1] if use in MAXIMA else 0
        return out

    def _pairs(self, fn: PairFunction, own: PyTree) -> Array:
        own = take(self.own if own is None else own, jnp.int32(0))
        return jnp.tile(as_vector(fn, "fn")(own, self._others[0], self._others[0, 0]), (len(self._others), 1))

    def mean(self, psi: Message) -> Array:
        return self._record("mean", _checks.on_rows(psi, self._others, "psi"))

    average = mean

    def symmetric_average(self, psi: Message) -> Array:
        return self._record("degrees", self.mean(psi))

    def max(self, psi: Message) -> Array:
        return self._record("max", _checks.on_rows(psi, self._others, "psi"))

    def pair_mean(self, fn: PairFunction, *, own: PyTree = None) -> Array:
        return self._record("pair_mean", self._pairs(fn, own))

    def pair_max(self, fn: PairFunction, *, own: PyTree = None) -> Array:
        return self._record("pair_max", self._pairs(fn, own))

    def attend(self, psi: Message, *, c: PairFunction | None = None, logits: PairFunction | None = None) -> Array:
        return self._record("pair_mean", _checks.on_rows(psi, self.own, "psi"))

    def apply(self, function: Callable[..., Array], *, masked: bool = False) -> Array:
        weights = self._others[:, 0]
        options = {"mask": weights > 0} if masked else {}
        return self._record(
            "apply", jax.vmap(lambda z: as_vector(function, "F")(z, self.own, weights, **options))(self.own)
        )


def needs_of(net: MPGNN, signal: Any, point: jax.ShapeDtypeStruct) -> tuple[Needs, ...]:
    def trace(net: MPGNN, signal: Any, points: Array) -> tuple[Needs, ...]:
        z, needs = _checks.on_rows(signal, points, "signal"), []
        for index in range(len(net.layers)):
            probe = _Probe(z)
            z = apply_layer(net, index, probe)
            needs.append(Needs(frozenset(probe.uses), probe.maxima))
        return tuple(needs)

    return jax.eval_shape(trace, net, signal, jax.ShapeDtypeStruct((7, *point.shape), point.dtype))


def uses(needs: tuple[Needs, ...], kinds: frozenset[str] | set[str]) -> bool:
    return any(layer.uses & kinds for layer in needs)
