"""Hunt for wrong numbers: random set-ups, with jumps and rare parts, against float64 NumPy.

Half of the set-ups come from `hunt_stacks.py`. In the others, the kernel, the density and the signal are products of
one function for each axis. The true limit is then a product of integrals or maxima over [0, 1], which NumPy takes
between the known break points. Nothing of the package computes it.
"""

import collections
import dataclasses
import functools
import warnings

import hunt_stacks
import jax
import jax.numpy as jnp
import numpy as np
import tyro
from jax.tree_util import Partial

import jgnnlimit as jg

# The first axis has the named factor, with a parameter t in (0, 1). The others have the first, smooth one.
KERNELS = {
    "gaussian": lambda xp, t, x, y: xp.exp(-((x - y) ** 2)),
    "narrow": lambda xp, t, x, y: xp.exp(-25 * (x - y) ** 2),
    "cauchy": lambda xp, t, x, y: 1 / (1 + 8 * t * (x - y) ** 2),
    "cusp": lambda xp, t, x, y: xp.exp(-4 * t * xp.abs(x - y)),
    "blocks": lambda xp, t, x, y: xp.where((x < t) == (y < t), 0.9, 0.1),
    "across": lambda xp, t, x, y: xp.where((x < t) == (y < t), 0.0, 0.7),
    "band": lambda xp, t, x, y: xp.where(xp.abs(x - y) < 0.1 + t / 2, 1.0, 0.0),
}
DENSITIES = {
    "uniform": lambda xp, t, y: 1 + 0 * y,
    "ramp": lambda xp, t, y: (t + y) / 2,
    "step": lambda xp, t, y: xp.where(y < t, 1.0, 0.2),
    "cluster": lambda xp, t, y: 0.01 + 0.99 * xp.exp(-(((y - t) / 0.004) ** 2)),
}
SIGNALS = {
    "wave": lambda xp, t, y: 0.6 + 0.4 * xp.sin(3 * y + 6 * t),
    "growth": lambda xp, t, y: xp.exp(4 * t * (y - 1)),
    "step": lambda xp, t, y: xp.where(y > t, 1.0, 0.1),
    "rare": lambda xp, t, y: xp.where(y > 1 - t / 20, 1.0, 0.0),
    "kink": lambda xp, t, y: xp.maximum(y - t, 0) + 0.05,
    "steep": lambda xp, t, y: 0.55 + 0.45 * xp.tanh(300 * (y - t)),
}
SMOOTH = {"gaussian", "narrow", "cauchy", "uniform", "ramp", "wave", "growth"}
LAYERS = "conv", "normalized", "attention", "symmetric", "two convs", "max"


@dataclasses.dataclass(frozen=True)
class Shape:
    """What decides the compiled code. Set-ups of one shape differ in their numbers."""

    dim: int
    kernel: str
    density: str
    signal: str
    layer: str
    bernoulli: bool
    loops: bool

    @property
    def smooth(self):
        return {self.kernel, self.density, self.signal} <= SMOOTH


def draw_shape(rng, smooth, dims=(1, 2, 2, 3, 3, 5, 8)):
    while True:
        names = [str(rng.choice(list(table))) for table in (KERNELS, DENSITIES, SIGNALS, LAYERS)]
        shape = Shape(int(rng.choice(dims)), *names, bool(rng.random() < 0.4), bool(rng.random() < 0.5))
        # The oracle's break points follow x only through one layer.
        followed = shape.layer not in ("symmetric", "two convs") or shape.kernel not in ("cusp", "band")
        if shape.smooth == smooth and followed:
            return shape


def factors(table, name, dim):
    return [table[name], *[next(iter(table.values()))] * (dim - 1)]


@functools.cache
def product(table_name, name, dim):
    parts = factors(globals()[table_name], name, dim)
    return lambda t, *points: functools.reduce(
        jnp.multiply, [f(jnp, t, *(p[k] for p in points)) for k, f in enumerate(parts)]
    )


def as_vector(function, x):
    return function(x)[None]


def attention_weight(own, other, w):
    return w * (1 + other[0])


def build(shape, t, size):
    """The limit, for the parameters t of the kernel, the density and the signal, and messages `size` · z."""
    t, dim = jnp.asarray(t, float), shape.dim
    kernel = jg.GaussianKernel() if shape.kernel == "gaussian" else Partial(product("KERNELS", shape.kernel, dim), t[0])
    points = jg.Uniform(dim)
    if shape.density != "uniform":
        points = jg.Density(points, Partial(product("DENSITIES", shape.density, dim), t[1]), bound=1)
    model = jg.RandomGraphModel(
        kernel, points, self_loops=shape.loops, edges=jg.Bernoulli() if shape.bernoulli else None
    )
    psi = Partial(jnp.multiply, jnp.asarray(size, float))
    layers = {
        "conv": [jg.Conv(psi)],
        "normalized": [jg.NormalizedConv(psi)],
        "attention": [jg.Attention(psi, attention_weight)],
        "symmetric": [jg.SymmetricConv(psi)],
        "two convs": [jg.Conv(psi), jg.Conv(jnp.positive)],
        "max": [jg.MaxConv(psi)],
    }[shape.layer]
    return jg.limit(jg.MPGNN(layers), model, Partial(as_vector, Partial(product("SIGNALS", shape.signal, dim), t[2])))


def true_limit(shape, t, size, x):
    """At one point x."""
    axes = zip(
        *(
            factors(*named, shape.dim)
            for named in ((KERNELS, shape.kernel), (DENSITIES, shape.density), (SIGNALS, shape.signal))
        ),
        x,
        strict=True,
    )
    terms = np.prod([_one_axis(shape, t, size, *axis) for axis in axes], 0)
    if shape.layer == "attention":
        return size * (terms[1] + terms[2]) / (terms[0] + terms[1])
    if shape.layer == "max":
        loop = [size * terms[1]] * (shape.bernoulli and shape.loops)
        return max([size * terms[0], *loop])
    return size * terms[0]


def _one_axis(shape, t, size, kernel, density, signal, x):
    breaks = np.array([*t, 1 - t[2] / 20, x, x - 0.1 - t[0] / 2, x + 0.1 + t[0] / 2])
    if shape.layer == "max":
        y = np.clip(np.concatenate([np.linspace(0, 1, 200_001), breaks - 1e-12, breaks + 1e-12]), 0, 1)
        w, g = kernel(np, t[0], x, y), signal(np, t[2], y)
        offers = g[w > 0] if shape.bernoulli else w * g
        return [offers.max() if size > 0 else offers.min(), signal(np, t[2], x)]
    ends = np.unique(np.clip(np.append(np.linspace(0, 1, 301), breaks), 0, 1))
    nodes, weights = np.polynomial.legendre.leggauss(5)
    y = (ends[:-1, None] + np.diff(ends)[:, None] * (nodes + 1) / 2).ravel()
    mass = (np.diff(ends)[:, None] * weights).ravel() * density(np, t[1], y)
    mass, g = mass / mass.sum(), signal(np, t[2], y)
    row = kernel(np, t[0], x, y) * mass
    if shape.layer == "attention":
        return [row.sum(), row @ g, row @ g**2]
    if shape.layer in ("symmetric", "two convs"):
        matrix = kernel(np, t[0], y[:, None], y) * mass
        if shape.layer == "symmetric":
            return [row @ (g / np.sqrt(matrix.sum(1))) / np.sqrt(row.sum())]
        g = matrix @ g / (matrix.sum(1) if shape.bernoulli else 1)
    return [row @ g / (row.sum() if shape.bernoulli or shape.layer == "normalized" else 1)]


def on_graph(shape, t, size, graph):
    """The network on a graph, from its latents, and from its mask if the edges were drawn."""
    x = np.asarray(graph.latents, float)
    z = np.prod([f(np, t[2], x[:, k]) for k, f in enumerate(factors(SIGNALS, shape.signal, shape.dim))], 0)
    if shape.bernoulli:
        w = mask = np.asarray(graph.to_dense().mask, float)
    else:
        pairs = [f(np, t[0], x[:, k, None], x[:, k]) for k, f in enumerate(factors(KERNELS, shape.kernel, shape.dim))]
        mask = 1 - np.eye(len(x)) * (not shape.loops)
        w = mask * functools.reduce(np.multiply, pairs)

    def ratio(top, bottom):
        return top / np.where(bottom == 0, 1, bottom)

    if shape.layer == "max":
        return np.where(mask.any(1), np.where(mask > 0, w * size * z, -np.inf).max(1), 0)
    if shape.layer == "symmetric":
        return size * ratio(w @ ratio(z, np.sqrt(w.sum(1))), np.sqrt(w.sum(1)))
    if shape.layer in ("normalized", "attention"):
        w = w * (1 + z * (shape.layer == "attention"))
        return size * ratio(w @ z, w.sum(1))
    for _ in range(1 + (shape.layer == "two convs")):
        z = ratio(w @ z, mask.sum(1))
    return size * z


def path_error(shape, t, size, lim, n):
    """The largest error, relative to each node's own output, over the forms of one graph of n nodes."""
    graph = lim.model.sample(jax.random.key(n), n)
    forms = [graph, graph.to_dense()] + [jg.as_graph(graph.to_scipy(), self_loops="keep")] * shape.bernoulli
    z, expected = jax.vmap(lim.signal)(graph.latents), on_graph(shape, t, size, graph)
    scale = np.maximum(np.abs(expected), 1e-30)
    return max(float((np.abs(np.asarray(lim.net(form, z))[:, 0] - expected) / scale).max()) for form in forms)


def draw_case(shape, rng):
    """The arguments at which to try a limit, its true values there, their accuracy, and the numbers drawn."""
    t = rng.uniform(0.05, 0.95, 3).astype("float32").astype(float)
    size = float(np.float32(rng.choice([-1, 1]) * 10 ** rng.uniform(-6, 3)))
    x = rng.random((4, shape.dim), "float32")
    truth = np.array([true_limit(shape, t, size, point) for point in x.astype(float)])
    return (x,), truth, 0.0, (t, size)


@functools.cache
def under_jit(builder, shape):
    """Build the limit from traced numbers, and return its values and its error."""

    @jax.jit
    def answer(numbers, arguments):
        lim = builder(shape, *numbers)
        return lim(*arguments), lim.error(*arguments)

    return answer


def trial(shape, rng, nodes=0, jit=False):
    """One set-up: the true error at four points, its estimate, and the error of the paths."""
    is_product = isinstance(shape, Shape)
    builder = build if is_product else hunt_stacks.build
    arguments, truth, accuracy, numbers = (draw_case if is_product else hunt_stacks.draw_case)(shape, rng)
    with warnings.catch_warnings(action="ignore"):  # Only an infinite error counts.
        lim = builder(shape, *numbers)
        values, estimate = (
            under_jit(builder, shape)(numbers, arguments) if jit else (lim(*arguments), lim.error(*arguments))
        )
    values = np.asarray(values)[:, 0]
    return {
        "error": max(float(np.abs(values - truth).max()) - accuracy, 0),
        "estimate": float(estimate),
        "rounding": max(4 * np.finfo(values.dtype).eps * np.abs(truth).max(), accuracy),
        "paths": path_error(shape, *numbers, lim, nodes) if nodes and is_product else 0.0,
        "numbers": numbers,
    }


def main(shapes: int = 52, draws: int = 10, seed: int = 0, jit: bool = False, only: tuple[int, ...] = ()):
    """Try `draws` set-ups of each of `shapes`, half of them smooth. Print each failure, then the counts.

    With `jit`, each limit is built inside `jax.jit`. `only` picks shapes by their number.
    """
    counts = collections.Counter()
    for index in only or range(shapes):
        rng = np.random.default_rng([seed, index])
        shape = (draw_shape if index % 4 < 2 else hunt_stacks.draw_shape)(rng, smooth=index % 2 == 0)
        for draw in range(draws):
            nodes = 0 if draw or jit else 4500 if getattr(shape, "kernel", "") == "gaussian" else 200
            found = trial(shape, rng, nodes, jit)
            is_infinite = found["estimate"] == np.inf
            too_large = 10 * max(found["error"], found["rounding"]) < found["estimate"] < np.inf
            faults = {
                "silently wrong": not is_infinite and not found["error"] <= 3 * found["estimate"],
                "wrong on a graph": not found["paths"] < 1e-4,
                "smooth, with an infinite error": shape.smooth and is_infinite,
                "smooth, with an estimate over 10 times too large": shape.smooth and too_large,
            }
            kinds = ["set-ups", *["smooth"] * shape.smooth, *["infinite error"] * is_infinite]
            counts.update([*kinds, *(name for name in faults if faults[name])])
            if any(faults.values()):
                print(index, *(name for name in faults if faults[name]), shape, found, flush=True)
        if index % 8 == 7:
            print("so far:", dict(counts), flush=True)
            under_jit.cache_clear()
            jax.clear_caches()
    print(dict(counts))


if __name__ == "__main__":
    tyro.cli(main)
