"""A small training loop on optax."""

import dataclasses
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jgnnlimit import _checks
from jgnnlimit._progress import progress_bar
from jgnnlimit._pytree import PyTree
from jgnnlimit._training import weights

_STEPS_AT_ONCE = 50  # Between updates of the progress bar and of the checkpoint.


@dataclasses.dataclass(frozen=True)
class Training:
    """The trained `net`, and the `history` of the loss, with one value for each step."""

    net: Any
    history: np.ndarray


class NonFiniteLoss(FloatingPointError):
    """Training met NaN or inf at `step`. `net` holds the last weights with a finite loss, and `history` the losses."""

    step: int
    net: Any
    history: np.ndarray


def train(
    net: PyTree,
    loss: Callable[[Any, Array], Array],
    optimizer: Any,
    key: Array,
    *,
    steps: int,
    path: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Training:
    """Minimise `loss(net, key)` with an optax `optimizer`. Step t gets `fold_in(key, t)`, so its graphs are fresh.

    `net` is a network or any pytree; its `nnx.Param`s and plain floating-point arrays are trained, in a copy. With
    `path`, a checkpoint is written to that file every 50 steps, and a later call resumes from it with the same result
    as an unbroken run. A loss or gradient that is not finite raises `NonFiniteLoss`.
    """
    import optax  # Slow to import.

    steps = _checks.integer(steps, "steps", minimum=1)
    weights.check_visible(net)
    leaves, structure = jax.tree.flatten(net)
    trained = _trainable(net)
    if not any(trained):
        raise ValueError("net has no weights to train; build psi from MLP or another flax module")

    def only_trained(arrays: list[Any]) -> PyTree:
        return jax.tree.unflatten(
            structure, [jnp.asarray(a) if on else None for a, on in zip(arrays, trained, strict=True)]
        )

    def whole(params: PyTree) -> PyTree:
        values = iter(jax.tree.leaves(params))
        return jax.tree.unflatten(
            structure, [next(values) if on else leaf for leaf, on in zip(leaves, trained, strict=True)]
        )

    def scalar_loss(params: PyTree, key: Array) -> Array:
        if jnp.shape(value := loss(whole(params), key)) != ():
            raise ValueError(f"loss must return a scalar, got shape {jnp.shape(value)}")
        return value

    if not hasattr(optimizer, "init"):
        raise TypeError(f"optimizer must come from optax, such as optax.adam(0.01), got {type(optimizer).__name__}")
    optimizer = optax.with_extra_args_support(optimizer)

    @jax.jit
    def advance(params: PyTree, state: PyTree, good: PyTree, start: int, count: int) -> tuple[Any, ...]:
        def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            done, _, params, state, good, losses = carry
            step_key = jax.random.fold_in(key, start + done)
            value, grad = jax.value_and_grad(scalar_loss)(params, step_key)
            extras = {"value": value, "grad": grad, "value_fn": lambda params: scalar_loss(params, step_key)}
            updates, new_state = optimizer.update(grad, state, params, **extras)
            new = optax.apply_updates(params, updates)
            finite = jnp.array([jnp.isfinite(a).all() for a in (value, *jax.tree.leaves((grad, new)))]).all()
            good = _select(jnp.isfinite(value), params, good)
            return (
                done + finite,
                finite,
                *_select(finite, (new, new_state), (params, state)),
                good,
                losses.at[done].set(value),
            )

        carry = jnp.int32(0), jnp.bool(True), params, state, good, jnp.zeros(_STEPS_AT_ONCE)
        return lax.while_loop(lambda carry: (carry[0] < count) & carry[1], step, carry)

    params = good = only_trained(leaves)
    state, history = optimizer.init(params), np.zeros(0)
    if path is not None:
        # A few steps from the initial weights tell this run from one with another loss, optimiser or key.
        _, _, probed, _, _, losses = advance(params, state, good, 0, 3)
        probe = np.array([*losses[:3], *(jnp.abs(leaf).mean() for leaf in jax.tree.leaves(probed))])
        if Path(path).exists():
            params, state, history = _resume(Path(path), net, state, probe, steps)
            params = good = only_trained(jax.tree.leaves(params))
    with progress_bar(steps - len(history), shown=progress) as show:
        while len(history) < steps:
            count = min(_STEPS_AT_ONCE, steps - len(history))
            done, finite, params, state, good, losses = advance(params, state, good, len(history), count)
            history = np.append(history, np.asarray(losses)[:done])
            if not finite:
                error = NonFiniteLoss(
                    f"the loss or its gradient is not finite at step {len(history)}; the last good weights are in this "
                    "error's `net`, and the checkpoint, if any, is untouched"
                )
                error.step, error.net, error.history = len(history), whole(good), history
                raise error
            if path is not None:
                run = {"state": weights.to_host(state), "history": history, "probe": probe}
                weights.write(Path(path), whole(params), training=run)
            show(count, f"loss {history[-count:].mean():.3g}")
    if all(map(np.array_equal, *map(jax.tree.leaves, (params, only_trained(leaves))))):
        warnings.warn(
            "no weight has moved; loss must use its first argument, and build any limit from it", stacklevel=2
        )
    return Training(whole(params), history)


def _trainable(net: PyTree) -> list[bool]:
    """For each leaf: whether it is a floating-point array, other than a flax variable such as a running mean."""
    nodes = jax.tree.leaves(net, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return [
        jnp.issubdtype(jnp.result_type(leaf), jnp.floating) and (node is leaf or isinstance(node, nnx.Param))
        for node in nodes
        for leaf in jax.tree.leaves(node)
    ]


def _select(condition: Array, first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)


def _resume(path: Path, net: PyTree, state: PyTree, probe: np.ndarray, steps: int) -> tuple[PyTree, PyTree, np.ndarray]:
    content = weights.read(path)
    net, run = weights.restore_network(net, content, path), content.get("training")
    if run is None:
        raise ValueError(
            f"{path} holds weights but no training run; load them with load_weights, and choose a new path"
        )
    state = weights.restore(state, run["state"], f"the optimiser state in {path}")
    if not np.allclose(run["probe"], probe, rtol=1e-4, atol=0):
        raise ValueError(f"{path} is from a run with other initial weights, loss, optimiser or key; choose a new path")
    if len(run["history"]) > steps:
        raise ValueError(f"{path} is already at step {len(run['history'])}, past steps = {steps}")
    return net, state, run["history"]
