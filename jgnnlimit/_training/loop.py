"""A small training loop on optax."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Generic

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit import _checks
from jgnnlimit._distributions.distributions import Discrete
from jgnnlimit._distributions.mixtures import Mixture
from jgnnlimit._files import sole_writer
from jgnnlimit._graphs.kernels import BlockKernel
from jgnnlimit._layers.functions import outermost
from jgnnlimit._progress import progress_bar
from jgnnlimit._pytree import PyTree
from jgnnlimit._training import weights
from jgnnlimit._training.checkpoint import Checkpoint
from jgnnlimit._training.leaves import Net, parameters, with_parameters
from jgnnlimit._training.steps import STEPS_AT_ONCE, Optimizer, TrainState, select, take_steps, with_extra_arguments


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Training(Generic[Net]):
    """The trained `net`, and the `history` of the loss, with one value for each step."""

    net: Net
    history: np.ndarray


class NonFiniteLoss(FloatingPointError):
    """Training met NaN or inf at `step`. `net` holds the last weights with a finite loss, and `history` the losses."""

    step: int
    net: PyTree
    history: np.ndarray


def train(
    net: Net,
    loss: Callable[[Net, Array], Array],
    optimizer: Optimizer,
    key: Array,
    *,
    steps: int,
    path: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Training[Net]:
    """Minimise `loss(net, key)` with an optax optimiser, in a compiled loop.

    It also runs under `jax.jit`, `jax.vmap` and `jax.grad`. A run that meets NaN then cannot raise: it keeps its last
    good weights, and its history is NaN from that step on.

    Args:
        net: A network, or any pytree. Its `nnx.Param`s and plain floating-point arrays are trained, in a copy, except
            for linen's `batch_stats`. A flax variable that appears twice stays one variable.
        loss: A function of the network and a key, with a scalar value.
        optimizer: Any optax optimiser.
        key: Step t gets `fold_in(key, t)`, so a loss that samples a graph gets a new one at each step.
        steps: The number of steps, including those in a checkpoint.
        path: A file for a checkpoint, written every 50 steps. A later call resumes from it, with the same result as
            an unbroken run.
        progress: Whether to show a bar on a terminal.

    Raises:
        NonFiniteLoss: If a loss or gradient is not finite, unless the optimiser skips such steps, as
            `optax.apply_if_finite` does.
        ValueError: If `net` hides weights in a closure or holds probabilities, as a block model does, or if the
            checkpoint is damaged or from another run.
        BlockingIOError: If another run is writing to `path`.

    Examples:
        >>> import optax
        >>> result = jg.train(jnp.zeros(()), lambda x, key: (x - 3) ** 2, optax.sgd(0.5), jax.random.key(0), steps=2)
        >>> float(result.net), result.history.tolist()
        (3.0, [9.0, 0.0])
    """
    steps = _checks.integer(steps, "steps", minimum=1)
    weights.check_visible(net)  # The weights of a module inside a closure would silently stay untrained.
    _check_unconstrained(net)
    initial = parameters(net)
    if not jax.tree.leaves(initial):
        raise ValueError("net has no weights to train; build psi from MLP or another flax module")

    def scalar_loss(params: PyTree, key: Array) -> Array:
        if jnp.shape(value := loss(with_parameters(net, params), key)) != ():
            raise ValueError(f"loss must return a scalar, got shape {jnp.shape(value)}")
        return value

    optimizer = with_extra_arguments(optimizer)
    compiled_steps = jax.jit(functools.partial(take_steps, scalar_loss, optimizer, key))
    state = TrainState(initial, optimizer.init(initial), last_finite=initial)
    history, checkpoint = np.zeros(0), None
    # `compiled_steps(state, start, count)` takes `count` steps. A run of none shows whether this call is under a
    # trace, even if the only tracer is a value that the loss closes over.
    if not _checks.is_concrete(compiled_steps(state, 0, 0)):
        if path is not None:
            raise ValueError("under vmap or jit, or in a derivative, train cannot write a checkpoint; leave out path")
        state, losses, taken, _ = take_steps(scalar_loss, optimizer, key, state, 0, steps, steps)
        params = select(taken[-1], state.params, state.last_finite)
        return Training(with_parameters(net, params), jnp.where(taken, losses, jnp.nan))  # type: ignore[arg-type]
    with contextlib.ExitStack() as stack:
        if path is not None:
            # The first three steps are the fingerprint by which a checkpoint of another run is refused.
            checkpoint = Checkpoint(Path(path), net, optimizer, state, compiled_steps(state, 0, 3)[1][:3])
            stack.enter_context(sole_writer(Path(path)))
            state, history = checkpoint.resume(steps)
        skipped = np.count_nonzero(~np.isfinite(history))  # A checkpoint keeps the losses, and not the gradients.
        advance_bar = stack.enter_context(progress_bar(steps - len(history), shown=progress))
        while len(history) < steps:
            count = min(STEPS_AT_ONCE, steps - len(history))
            state, losses, taken, were_skipped = compiled_steps(state, len(history), count)
            skipped += np.count_nonzero(were_skipped)
            history = np.append(history, np.asarray(losses)[np.asarray(taken)])
            if np.count_nonzero(taken) < count:
                raise _failure(with_parameters(net, state.last_finite), history)
            if checkpoint is not None:
                checkpoint.save(state, history)
            advance_bar(count, f"loss {history[-count:].mean():.3g}")
    if skipped:
        warnings.warn(f"the optimiser skipped {skipped} of {steps} steps, whose gradient was not finite", stacklevel=2)
    elif all(map(np.array_equal, jax.tree.leaves(state.params), jax.tree.leaves(initial))):
        warnings.warn(
            "no weight has moved; loss must use its first argument, and build any limit from it", stacklevel=2
        )
    return Training(with_parameters(net, state.params), history)


def _check_unconstrained(net: PyTree) -> None:
    """Refuse the parts of a model whose arrays a step of the optimiser would make invalid."""
    if found := outermost([net], BlockKernel | Discrete | Mixture):
        raise ValueError(
            f"net holds a {type(found[0]).__name__}, and training would not keep its probabilities valid, nor a block "
            "model symmetric. Train free arrays, and build the model from them inside the loss, as in "
            "block_model(jax.nn.sigmoid(a + a.T), jax.nn.softmax(b))"
        )


def _failure(net: PyTree, history: np.ndarray) -> NonFiniteLoss:
    error = NonFiniteLoss(
        f"the loss or its gradient is not finite at step {len(history)}; the last good weights are in this "
        "error's `net`, and the checkpoint, if any, is untouched"
    )
    error.step, error.net, error.history = len(history), net, history
    return error
