"""A training run's file, and how it is told from another run's.

Functions cannot be compared, so a run is known by numbers that it gives: the sizes of its initial weights, and its
first three losses, which tell apart losses and keys. The weights after those steps would not serve: where a gradient is
only rounding, Adam takes a whole step in a direction that differs between machines. Two optimisers may differ only at
a later step, as under a schedule. So the optimiser also makes a dry run on made-up gradients, for as many steps as were
saved, and the sizes of its updates are compared.
"""

import functools
from pathlib import Path

import jax
import numpy as np
from jax import Array

from jgnnlimit._pytree import PyTree
from jgnnlimit._training import leaves, weights
from jgnnlimit._training.steps import STEPS_AT_ONCE, Optimizer, TrainState, dry_run


class Checkpoint:
    """The file of the run that starts from `net` in the state `start`, and that begins with `first_losses`."""

    def __init__(self, path: Path, net: PyTree, optimizer: Optimizer, start: TrainState, first_losses: Array) -> None:
        self.path, self.net, self.start = path, net, start
        self._first_losses = np.asarray(first_losses, float)
        self._initial = np.array([np.abs(np.asarray(array, float)).sum() for array in jax.tree.leaves(start.params)])
        self._dry_run = jax.jit(functools.partial(dry_run, optimizer))
        self._opt_state, self._sizes = start.opt_state, np.zeros(0)

    def _update_sizes(self, steps: int) -> np.ndarray:
        """Return the sizes of the dry run's first updates. It goes on from where the last call left it."""
        while (count := min(STEPS_AT_ONCE, steps - len(self._sizes))) > 0:
            self._opt_state, sizes = self._dry_run(self.start.params, self._opt_state, len(self._sizes), count)
            self._sizes = np.append(self._sizes, np.asarray(sizes)[:count])
        return self._sizes[:steps]

    def save(self, state: TrainState, history: np.ndarray) -> None:
        run = {"state": weights.to_host(state.opt_state), "history": history, "initial": self._initial}
        run |= {"probe": self._first_losses, "rehearsal": self._update_sizes(len(history))}
        weights.write(self.path, leaves.with_parameters(self.net, state.params), training=run)

    def resume(self, steps: int) -> tuple[TrainState, np.ndarray]:
        """Where the saved run stands, and its losses. Without a file, that is the start."""
        path = self.path
        if not path.exists():
            return self.start, np.zeros(0)
        content = weights.read(path)
        params, run = leaves.parameters(weights.restore_network(self.net, content, path)), content.get("training")
        if run is None:
            raise ValueError(
                f"{path} holds weights but no training run; load them with load_weights, and choose a new path"
            )
        opt_state = weights.restore(self.start.opt_state, run["state"], f"the optimiser state in {path}")
        # Formats 1 and 2 have no "initial", and further numbers after the losses.
        same_start = _agree(run.get("initial", self._initial), self._initial).all()
        if not (same_start and _agree(run["probe"][:3], self._first_losses).all()):
            raise ValueError(
                f"{path} is from a run with other initial weights, loss, optimiser or key; choose a new path"
            )
        if len(run["history"]) > steps:
            raise ValueError(f"{path} is already at step {len(run['history'])}, past steps = {steps}")
        sizes = run.get("rehearsal", np.zeros(0))  # Format 1 has none.
        if not (same := _agree(sizes, self._update_sizes(len(sizes)))).all():
            raise ValueError(
                f"{path} is from a run with another optimiser or schedule, which differs from this one at step "
                f"{same.argmin()}; choose a new path, and start from load_weights to keep what was learned"
            )
        return TrainState(params, opt_state, last_finite=params), run["history"]


def _agree(saved: np.ndarray, fresh: np.ndarray) -> np.ndarray:
    """Whether two numbers are equal but for rounding, which differs between machines."""
    return np.isclose(saved, fresh, rtol=1e-4, atol=1e-30, equal_nan=True)
