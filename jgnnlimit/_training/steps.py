"""The compiled loop over an optimiser's steps."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgnnlimit._pytree import PyTree

if TYPE_CHECKING:
    import optax

STEPS_AT_ONCE = 50  # The progress bar and the checkpoint are updated after this many steps.
Loss = Callable[[PyTree, Array], Array]
Optimizer: TypeAlias = "optax.GradientTransformation | optax.MultiSteps"


class TrainState(NamedTuple):
    params: PyTree
    opt_state: PyTree
    last_finite: PyTree  # The last parameters with a finite loss.


def with_extra_arguments(optimizer: Optimizer) -> Optimizer:
    """Let `update` take the loss's value and function, which line searches and `reduce_on_plateau` need."""
    import optax  # Slow to import.

    if not hasattr(optimizer, "init"):
        raise TypeError(f"optimizer must come from optax, such as optax.adam(0.01), got {type(optimizer).__name__}")
    # optax goes by the type, which does not tell that MultiSteps passes such arguments on.
    if any(part.kind is part.VAR_KEYWORD for part in inspect.signature(optimizer.update).parameters.values()):
        return optimizer
    return optax.with_extra_args_support(optimizer)


def _step(loss: Loss, optimizer: Optimizer, key: Array, state: TrainState) -> tuple[TrainState, Array, Array, Array]:
    """The next state, the loss, whether the step was taken, and whether the optimiser skipped it."""
    import optax

    params, opt_state, last_finite = state
    value, grad = jax.value_and_grad(loss)(params, key)
    updates, new_opt_state = optimizer.update(
        grad, opt_state, params, value=value, grad=grad, value_fn=lambda params: loss(params, key)
    )
    new = optax.apply_updates(params, updates)
    # An optimiser such as apply_if_finite answers a bad gradient by staying where it is.
    skipped = ~_holds_for_all(jnp.isfinite, grad) & _holds_for_all(jnp.equal, new, params)
    taken = _holds_for_all(jnp.isfinite, new) & (jnp.isfinite(value) | skipped)
    last_finite = select(jnp.isfinite(value), params, last_finite)
    params, opt_state = select(taken, (new, new_opt_state), (params, opt_state))
    return TrainState(params, opt_state, last_finite), value.astype(float), taken, skipped


def take_steps(
    loss: Loss, optimizer: Optimizer, key: Array, state: TrainState, start: int, count: int, length: int = STEPS_AT_ONCE
) -> tuple[TrainState, Array, Array, Array]:
    """Take `count` steps from step `start`, or as many as come before one that fails.

    Return the state, and for each step what `_step` tells of it, padded to `length`. The loop has that fixed length
    so that it has a reverse derivative, which stores one state for each step.
    """

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(carry: tuple[TrainState, Array], index: Array) -> tuple[tuple[TrainState, Array], list[Array]]:
        state, goes_on = carry
        state, *results = lax.cond(
            goes_on & (index < count),
            lambda: _step(loss, optimizer, jax.random.fold_in(key, start + index), state),
            lambda: (state, jnp.zeros(()), False, False),
        )
        return (state, results[1]), results

    (state, _), (losses, taken, skipped) = lax.scan(step, (state, jnp.bool(True)), jnp.arange(length))
    return state, losses, taken, skipped


def dry_run(optimizer: Optimizer, params: PyTree, opt_state: PyTree, start: int, count: int) -> tuple[PyTree, Array]:
    """Run the optimiser alone on made-up gradients, and return its state and the size of each step's update.

    These sizes tell two optimisers apart at any step at which they differ, without the cost of the real loss.
    """
    flat = jax.tree.leaves(params)

    def step(done: Array, carry: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        opt_state, sizes = carry
        time = (start + done).astype("float32")

        def quadratic(point: PyTree) -> Array:
            value = 1 / jnp.maximum(time, 64)  # The value is flat and then falls, for schedules that watch it.
            for moved, centre in zip(jax.tree.leaves(point), flat, strict=True):
                # Slopes of many sizes meet any clipping. They share a sign, so that rounding is not magnified.
                slope = 30 ** jnp.sin(time) * (2 + jnp.sin(time + jnp.arange(centre.size) % 7)).reshape(centre.shape)
                value += jnp.sum(slope * (moved - centre) * (1 + (moved - centre))) / centre.size**0.5
            return value.astype(flat[0].dtype)

        value, grad = jax.value_and_grad(quadratic)(params)
        updates, new_opt_state = optimizer.update(grad, opt_state, params, value=value, grad=grad, value_fn=quadratic)
        size = sum(jnp.abs(update).sum(dtype=float) / max(update.size, 1) for update in jax.tree.leaves(updates))
        new_opt_state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), new_opt_state, opt_state)
        return new_opt_state, sizes.at[done].set(size)

    return lax.fori_loop(0, count, step, (opt_state, jnp.zeros(STEPS_AT_ONCE)))


def _holds_for_all(test: Callable[..., Array], *trees: PyTree) -> Array:
    return jnp.array([passed.all() for passed in jax.tree.leaves(jax.tree.map(test, *trees))]).all()


def select(condition: Array, first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)
