"""The hunt's second family: stacked layers, with noise, tails, mixtures, small balls and sharp attention.

The signal reads only the first coordinate, and the layers are normalised, so the other coordinates integrate out. The
true limit is then a chain of convolutions and maxima on one axis, which NumPy takes on a fine lattice.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy.ndimage import maximum_filter1d

import jgnnlimit as jg

STEP = 2.0**-13
ACCURACY = 2e-5  # Of the lattice, relative to the largest output.
SPREAD, CLUSTER = 0.125, (0.75, 0.75 + 2.0**-6)  # The normal's deviation, and where the mixture's rare part lies.
SIGNALS = {
    "wave": lambda xp, t, y: 0.6 + 0.4 * xp.sin(3 * y + 6 * t),
    "linear": lambda xp, t, y: t + y,
    "step": lambda xp, t, y: xp.where(y > t, 1.0, 0.1),
    "bump": lambda xp, t, y: 0.1 + xp.exp(-(((y - t) / 0.03) ** 2)),
}


@dataclasses.dataclass(frozen=True)
class Stack:
    """What decides the compiled code. The kernel is a ball of radius `reach`, or a Gaussian of that scale."""

    dim: int
    is_ball: bool
    reach: float
    points: str
    noise: str | None
    signal: str
    layers: tuple[str, ...]

    @property
    def smooth(self):
        is_wide = not self.is_ball and self.reach >= 0.25
        has_limit = "max" not in self.layers or (self.points != "normal" and self.noise != "normal")
        return is_wide and has_limit and self.signal in ("wave", "linear") and "sharp" not in self.layers


def draw_shape(rng, smooth, dims=(1, 2, 2, 3, 4)):
    while True:
        dim, depth = int(rng.choice(dims)), int(rng.choice([1, 1, 2, 2, 3]))
        stack = Stack(
            dim,
            bool(rng.random() < 0.5),
            float(rng.choice([2.0**-6, 2.0**-5, 2.0**-4, 2.0**-3, 0.25, 1.0])),
            str(rng.choice(["uniform", "uniform", "normal", "mixture"])),
            [None, None, "normal", "uniform"][rng.integers(4)],
            str(rng.choice(list(SIGNALS))),
            tuple(str(rng.choice(["mean", "mean", "attention", "sharp", "max"])) for _ in range(depth)),
        )
        # The other coordinates integrate out of a ball only where P is flat along them.
        is_flat = dim == 1 or (stack.points != "normal" and stack.reach * depth <= 0.25)
        # A local kernel has so many points that attention between all of them takes minutes.
        is_slow = (stack.is_ball or stack.reach < 0.25) and dim > 1 and {"attention", "sharp"} & {*stack.layers[:-1]}
        if stack.smooth == smooth and (is_flat or not stack.is_ball) and not is_slow:
            return stack


def _signal(name, t, noisiness, x, noise=None):
    return (SIGNALS[name](jnp, t, x[0]) + (0 if noise is None else noisiness * noise[0]))[None]


SIGNAL_FUNCTIONS = {name: Partial(lambda *arguments, name=name: _signal(name, *arguments)) for name in SIGNALS}


def _logits(sharpness, own, other, w):
    return sharpness * other[0] + jnp.log(w)


def _psi(stack, xp):
    return xp.positive if stack.signal == "linear" else xp.tanh


def build(stack, t, noisiness, sharpness):
    rest = stack.dim - 1
    points = {
        "uniform": jg.Uniform(stack.dim),
        "normal": jg.Normal(stack.dim, mean=0.5, scale=SPREAD),
        "mixture": jg.Mixture(
            [jg.Box([low] + [0] * rest, [high] + [1] * rest) for low, high in ((0, 0.5), CLUSTER)], [0.97, 0.03]
        ),
    }[stack.points]
    model = jg.RandomGraphModel(
        (jg.RadiusKernel if stack.is_ball else jg.GaussianKernel)(stack.reach),
        points,
        noise={None: None, "normal": jg.Normal(1), "uniform": jg.Uniform(1)}[stack.noise],
        edges=jg.Bernoulli() if stack.is_ball else None,
    )
    psi = _psi(stack, jnp)
    layers = {
        "mean": jg.NormalizedConv(psi),
        "attention": jg.Attention(psi, logits=Partial(_logits, jnp.ones(()))),
        "sharp": jg.Attention(psi, logits=Partial(_logits, jnp.asarray(sharpness))),
        "max": jg.MaxConv(psi),
    }
    signal = Partial(SIGNAL_FUNCTIONS[stack.signal], jnp.asarray(t), jnp.asarray(noisiness))
    return jg.limit(jg.MPGNN([layers[name] for name in stack.layers]), model, signal)


def lattice(stack):
    """Points of the first axis, and their masses under the trapezoid rule."""
    if stack.points == "normal":
        y = np.arange(-1, 2 + STEP, STEP)
        return y, np.exp(-(((y - 0.5) / SPREAD) ** 2) / 2)
    y = np.arange(0, 1 + STEP, STEP)
    parts = [(0, 1, 1)] if stack.points == "uniform" else [(0, 0.5, 0.97), (*CLUSTER, 0.03)]
    return y, sum((np.sign(y - low) + np.sign(high - y)) * mass / (high - low) for low, high, mass in parts)


def _profile(stack, length):
    """The kernel with the other coordinates integrated out, up to a factor."""
    cells = round(stack.reach / STEP)
    widest = min(cells * (1 if stack.is_ball else 12), length - 1)
    u = np.arange(-widest, widest + 1) / cells
    if not stack.is_ball:
        return np.exp(-(u**2))
    return (1 - u**2) ** ((stack.dim - 1) / 2) / (1 + (np.abs(u) == 1))


def true_limit(stack, t, noisiness, sharpness):
    """On the lattice. It is infinite where a maximum is."""
    (y, masses), psi = lattice(stack), _psi(stack, np)
    profile, z, shares = _profile(stack, len(y)), SIGNALS[stack.signal](np, t, y)[:, None], np.ones(1)
    if stack.noise == "normal":  # A softmax moves its weight up to sharpness · noisiness.
        noise = np.arange(-8, 8 + sharpness * noisiness * (stack.layers[0] == "sharp"), 0.25)
        z, shares = z + noisiness * noise, np.exp(-(noise**2) / 2)
    elif stack.noise == "uniform":
        noise, shares = np.polynomial.legendre.leggauss(60)
        z = z + noisiness * (noise + 1) / 2

    def smoothed(values):
        return np.convolve(masses * values, profile)[len(profile) // 2 :][: len(y)]

    for depth, name in enumerate(stack.layers):
        if name == "max":
            most = {None: 0, "normal": np.inf, "uniform": noisiness}[stack.noise]
            best = psi(z[:, 0] if depth else SIGNALS[stack.signal](np, t, y) + most)
            z = _maxima(stack, profile, np.where(masses > 0, best, -np.inf))
        else:
            logits = {"mean": 0, "attention": 1, "sharp": sharpness}[name] * z
            weights = np.exp(logits - logits.max()) * shares
            z = smoothed((weights * psi(z)).sum(1)) / np.maximum(smoothed(weights.sum(1)), 1e-300)
        if np.isposinf(z).any():
            return np.full(len(y), np.inf)
        z, shares = np.where(masses > 0, z, 0)[:, None], np.ones(1)
    return z[:, 0]


def _maxima(stack, profile, offers):
    if stack.is_ball:
        return maximum_filter1d(offers, len(profile), mode="constant", cval=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(offers.clip(0), len(profile) // 2), len(profile))
    return np.array([(window * profile).max() for window in windows])


def draw_case(stack, rng):
    """The arguments at which to try a limit, its true values there, their accuracy, and the numbers drawn."""
    t = (np.round(rng.uniform(0.05, 0.95) / STEP) + 0.5) * STEP  # A step lies midway between two lattice points.
    numbers = float(t), float(np.float32(10 ** rng.uniform(-1.5, 0))), float(np.float32(10 ** rng.uniform(0.7, 1.7)))
    numbers = (numbers[0], min(numbers[1], 10 / numbers[2]), numbers[2])
    y, masses = lattice(stack)
    index = rng.choice(len(y), 4, p=masses / masses.sum())
    x = np.column_stack([y[index], rng.uniform(0.3, 0.7, (4, stack.dim - 1))]).astype("float32")
    truth = true_limit(stack, *numbers)[index]
    arguments = (x,) if stack.noise is None else (x, np.zeros((4, 1), "float32"))
    return arguments, truth, ACCURACY * np.abs(np.nan_to_num(truth, posinf=0)).max(), numbers
