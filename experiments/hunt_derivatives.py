"""Hunt for wrong derivatives: random set-ups in d = 1, under random nestings of JAX's transformations.

The reference is a difference quotient of float64 NumPy, which uses nothing of the package. In the limit it integrates
and maximises between the break points, and these move with the parameters. So it also sees what a moving jump adds.
"""

import collections
import dataclasses
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import tyro
from jax.tree_util import Partial

import jgnnlimit as jg

# The range of each parameter. "law" belongs to P in the limit, and to the stored weights on a graph.
RANGES = {
    "weight": (0.7, 1.5),
    "bias": (-0.8, -0.3),
    "signal": (0.2, 0.6),
    "scale": (0.25, 0.6),
    "x": (0.2, 0.7),
    "law": (0.3, 0.7),
    "noise": (0.2, 0.5),
}
KERNELS = {
    "gaussian": lambda s, x, y: np.exp(-(((x - y) / s) ** 2)),
    "cauchy": lambda s, x, y: 1 / (1 + ((x - y) / s) ** 2),
    "laplace": lambda s, x, y: np.exp(-np.abs(x - y) / s),
    "ball": lambda s, x, y: 1.0 * (np.abs(x - y) <= s),
}
SIGNALS = {"wave": lambda xp, t, y: xp.sin(2 * y + t), "step": lambda xp, t, y: xp.where(y > t, 0.9, 0.1) + 0.3 * y}
ACTIVATIONS = {  # Each in JAX and in NumPy.
    "tanh": (jnp.tanh, np.tanh),
    "softplus": (jax.nn.softplus, lambda z: np.logaddexp(z, 0)),
    "relu": (jax.nn.relu, lambda z: np.maximum(z, 0)),
    "leaky_relu": (jax.nn.leaky_relu, lambda z: np.maximum(z, 0.01 * z)),
    "elu": (jax.nn.elu, lambda z: np.where(z > 0, z, np.expm1(z))),
}
MEANS, MAXIMA = ("conv", "normalized", "attention", "moment", "power", "pair mean"), ("max", "pair max")
GRAPHS = "latents", "matrix", "mask", "zeros", "list"
LAWS = "uniform", "stretched", "tilted", "normal", "mixture", "atoms"
POINTS = np.array([0.03, 0.19, 0.42, 0.58, 0.77, 0.96])  # The nodes of a graph, or the atoms of P.
JOINED = np.abs(POINTS[:, None] - POINTS) < 0.5
# Each of these turns a function of two numbers into an equal one.
WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda u, v: jax.vmap(f)(jnp.stack([u + 0.01, u]), jnp.stack([v, v]))[1],
    "scan": lambda f: lambda u, v: jax.lax.scan(lambda _, uv: (None, f(*uv)), None, (u[None], v[None]))[1][0],
}


@dataclasses.dataclass(frozen=True)
class Case:
    where: str  # One of GRAPHS, or of LAWS for a limit.
    layer: str
    kernel: str
    signal: str
    activation: str
    deep: bool  # Whether a Conv(tanh) comes first.
    noisy: bool
    parameters: tuple[str, ...]  # The derivative is taken in each of these.
    nesting: tuple[str, ...]  # From the inside out.
    values: dict[str, float]

    @property
    def is_smooth(self):
        """Whether the derivative must be given, and not refused."""
        if self.where in (*GRAPHS, "atoms") or self.parameters in (("weight",), ("bias",)):
            return True
        if self.kernel == "ball" or self.signal == "step":
            return False
        has_kink = self.kernel == "laplace" or self.activation not in ("tanh", "softplus")
        return len(self.parameters) == 1 or not (has_kink or self.layer in MAXIMA)


def draw_case(rng, in_limit):
    def pick(options):
        return options[rng.integers(len(options))]

    where, kernel = pick(LAWS if in_limit else GRAPHS), pick(["gaussian", *KERNELS])
    signal, activation = pick(["wave", "wave", *SIGNALS]), pick(["tanh", "softplus", *ACTIVATIONS])
    # Weights of 0 tie in a maximum, which then has no derivative. Under a normal P, a supremum may not be attained.
    layer = pick(MEANS if where in ("zeros", "normal") else MEANS + MAXIMA)
    is_plain = layer in MEANS[:4] and activation in ("tanh", "softplus") and where != "atoms"
    noisy = in_limit and is_plain and rng.random() < 0.3
    deep = not noisy and (not in_limit or kernel in ("gaussian", "cauchy")) and rng.random() < 0.3
    unused = {"noise": not noisy, "law": where in ("latents", "uniform")}
    names = [name for name in RANGES if not unused.get(name)]
    first, order = pick(names), pick(["first", "first", "second", "mixed"])
    parameters = {"first": (first,), "second": (first, first), "mixed": (first, pick(names))}[order]
    nesting = ["hessian"] if order == "second" else [pick(["grad", "jacfwd"]) for _ in parameters]
    for _ in range(rng.integers(4)):
        nesting.insert(rng.integers(len(nesting) + 1), pick(list(WRAPPERS)))
    nesting += ["jit"] * (rng.random() < 0.85)  # An eager call compiles many small programs, which is slower.
    values = {name: round(rng.uniform(*bounds), 3) for name, bounds in RANGES.items()}
    return Case(where, layer, kernel, signal, activation, bool(deep), bool(noisy), parameters, tuple(nesting), values)


def moved(case, *steps):
    """The parameters, after a step in each that the derivative is taken in."""
    values = dict(case.values)
    for name, step in zip(case.parameters, steps, strict=False):
        values[name] = values[name] + step
    return values


def stored_weights(case, p, weights):
    """The weights of a stored graph. "law" adds to all of them, even to those that are 0."""
    return 0.9 * weights * (JOINED if case.where == "zeros" else 1) + (p["law"] - case.values["law"])


def package_value(case, p):
    def psi(weight, bias, z):
        return ACTIVATIONS[case.activation][0](weight * z + bias) + 2 * (case.layer == "power")

    def signal(shift, y, noise=0):
        return SIGNALS[case.signal](jnp, shift, y) + noise

    message = Partial(psi, p["weight"], p["bias"])
    on_pair = Partial(lambda message, own, other: message(other) + 0.3 * own * other, message)
    layer = {
        "conv": lambda: jg.Conv(message),
        "normalized": lambda: jg.NormalizedConv(message),
        "attention": lambda: jg.Attention(message, lambda own, other, w: w * jnp.exp(other[0])),
        "moment": lambda: jg.CentralMoment(message),
        "power": lambda: jg.PowerMean(message, power=3),
        "max": lambda: jg.MaxConv(message),
        "pair mean": lambda: jg.PairConv(on_pair),
        "pair max": lambda: jg.PairConv(on_pair, reduce="max"),
    }[case.layer]()
    if case.layer == "attention" and case.signal == "wave":  # The same weights, by way of a softmax.
        layer = Partial(lambda psi, nb: nb.attend(psi, c=lambda z, y, w: w, logits=lambda z, y, w: y[0]), message)
    net = jg.MPGNN([jg.Conv(jnp.tanh)] * case.deep + [layer])
    built_in = {"gaussian": jg.GaussianKernel, "laplace": jg.LaplaceKernel, "ball": jg.RadiusKernel}.get(case.kernel)
    kernel = built_in(p["scale"]) if built_in else Partial(lambda *pair: KERNELS["cauchy"](*pair)[0], p["scale"])
    if case.where in GRAPHS:
        latents = (0.5 + p["x"]) * jnp.asarray(POINTS)[:, None]
        return (net(package_graph(case, p, kernel, latents), signal(p["signal"], latents)) ** 2).sum()
    noise = jg.Normal(1, scale=p["noise"]) if case.noisy else None
    model = jg.RandomGraphModel(kernel, package_law(case.where, p["law"]), noise=noise)
    at = [jnp.array([p["x"]])] + [jnp.zeros(1)] * case.noisy
    return jg.limit(net, model, Partial(signal, p["signal"]))(*at)[0] ** 2


def package_graph(case, p, kernel, latents):
    if case.where == "latents":
        return jg.LatentGraph(kernel, latents)
    weights = stored_weights(case, p, kernel_matrix(kernel, latents))
    if case.where != "list":
        return jg.DenseGraph(weights, mask=JOINED if case.where == "mask" else None)
    edges = np.argwhere(JOINED & ~np.eye(len(POINTS), dtype=bool)).T
    with jax.core.eval_context():
        graph = jg.as_graph(edge_index=edges)
    return graph.replace(weights=weights[graph.receivers, graph.senders])


def kernel_matrix(kernel, latents):
    return jax.vmap(lambda x: jax.vmap(lambda y: kernel(x, y))(latents))(latents)


def package_law(name, q):
    return {
        "uniform": lambda: jg.Uniform(1),
        "stretched": lambda: jg.PushForward(jg.Uniform(1), Partial(jnp.multiply, 0.7 + q)),
        "tilted": lambda: jg.Density(jg.Uniform(1), Partial(lambda q, y: 1 + 2 * q * y[0], q), bound=3),
        "normal": lambda: jg.Normal(1, mean=q, scale=q / 2),
        "mixture": lambda: jg.Mixture([jg.Box([0], [0.5]), jg.Box([0.5], [1])], jnp.array([q, 1 - q])),
        "atoms": lambda: jg.Discrete(POINTS[:, None], 1 + 4 * q * jnp.asarray(POINTS)),
    }[name]()


def numpy_offers(case, p, own, z):
    """The messages from the features z."""
    messages = ACTIVATIONS[case.activation][1](p["weight"] * z + p["bias"]) + 2 * (case.layer == "power")
    return messages + 0.3 * own * z * case.layer.startswith("pair")


def numpy_layer(case, p, own, z, w, mass):
    """The layer at one node, whose neighbours have these features, weights and masses."""
    messages = numpy_offers(case, p, own, z)
    if case.layer in MAXIMA:
        return (w * messages)[mass > 0].max()
    if case.layer in ("conv", "pair mean"):
        return (mass * w * messages).sum() / mass.sum()
    shares = mass * w * (np.exp(z) if case.layer == "attention" else 1)
    shares = shares / shares.sum()
    if case.layer == "power":
        return (shares * messages**3).sum() ** (1 / 3)
    mean = (shares * messages).sum()
    return (shares * (messages - mean) ** 2).sum() if case.layer == "moment" else mean


def numpy_on_graph(case, p):
    y = (0.5 + p["x"]) * POINTS
    w = KERNELS[case.kernel](p["scale"], y[:, None], y)
    w = w if case.where == "latents" else stored_weights(case, p, w)
    mass = (1 - np.eye(len(y))) * (JOINED if case.where in ("mask", "list") else 1)
    z = SIGNALS[case.signal](np, p["signal"], y)
    z = (mass * w) @ np.tanh(z) / mass.sum(1) if case.deep else z
    return sum(numpy_layer(case, p, z[i], z, w[i], mass[i]) ** 2 for i in range(len(y)))


def numpy_rule(case, p, breaks):
    """The ends of the pieces between the break points, and Gauss points on these pieces with their masses."""
    q = p["law"]
    if case.where == "atoms":
        return None, POINTS, 1 + 4 * q * POINTS
    low, high = {"stretched": (0, 0.7 + q), "normal": (-3.5 * q, 5.5 * q)}.get(case.where, (0, 1))
    ends = np.unique(np.clip([low, 0.5, high, *breaks], low, high))
    nodes, masses = np.polynomial.legendre.leggauss(48)
    half = np.diff(ends)[:, None] / 2
    y, masses = (ends[:-1, None] + half * (1 + nodes)).ravel(), (half * masses).ravel()
    density = {"tilted": 1 + 2 * q * y, "normal": np.exp(-2 * (y / q - 1) ** 2), "mixture": np.where(y < 0.5, q, 1 - q)}
    return ends, y, masses * density.get(case.where, 1)


def numpy_in_limit(case, p):
    x, scale, kernel = p["x"], p["scale"], KERNELS[case.kernel]
    _, inner, inner_masses = numpy_rule(case, p, [p["signal"]])

    def features(y):
        if not case.deep:
            return SIGNALS[case.signal](np, p["signal"], y)
        sent = inner_masses * np.tanh(SIGNALS[case.signal](np, p["signal"], inner))
        return kernel(scale, np.asarray(y)[..., None], inner) @ sent / inner_masses.sum()

    def argument(y):
        return p["weight"] * features(y) + p["bias"]

    grid = np.linspace(-2.5, 4, 651)
    crossings = np.flatnonzero(np.diff(argument(grid) > 0))
    kinks = [scipy.optimize.brentq(argument, *grid[k : k + 2], xtol=1e-15) for k in crossings]
    ends, y, masses = numpy_rule(case, p, [x - scale, x, x + scale, p["signal"], *kinks])
    if case.layer in MAXIMA and ends is not None:

        def offers(y):
            return kernel(scale, x, y) * numpy_offers(case, p, features(x), features(y))

        return max(maximum(offers, low + 1e-14, high - 1e-14) for low, high in itertools.pairwise(ends)) ** 2
    noise, chances = np.polynomial.hermite_e.hermegauss(40 if case.noisy else 1)
    z, w = features(y)[:, None] + p["noise"] * noise, kernel(scale, x, y)[:, None]
    return numpy_layer(case, p, features(x), z, w, masses[:, None] * chances) ** 2


def maximum(function, low, high):
    for _ in range(7):
        grid = np.linspace(low, high, 65)
        best = function(grid).argmax()
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, 64)]
    return function(grid)[best]


def true_derivative(case):
    """A central difference quotient, or None if two step sizes disagree, as they do next to a kink."""
    value, order = numpy_on_graph if case.where in GRAPHS else numpy_in_limit, len(case.parameters)

    def quotient(step):
        signs = np.array(list(itertools.product([1, -1], repeat=order)))
        return sum(sign.prod() * value(case, moved(case, *step * sign)) for sign in signs) / (2 * step) ** order

    with np.errstate(all="ignore"):
        coarse, fine = quotient(2e-4), quotient(1e-4)
    return (4 * fine - coarse) / 3 if abs(coarse - fine) < 1e-5 * (0.1 + abs(fine)) else None


def package_derivative(case):
    def function(u, v):
        return package_value(case, moved(case, u, v))

    arguments = itertools.count()
    for name in case.nesting:
        function = WRAPPERS[name](function) if name in WRAPPERS else getattr(jax, name)(function, next(arguments))
    with warnings.catch_warnings(action="ignore"), jax.enable_x64():  # A warning excuses no wrong number.
        return float(function(jnp.zeros(()), jnp.zeros(())))


def trial(seed, index):
    """The verdict on one case, the case, and what was found. Cases of odd index are limits."""
    rng = np.random.default_rng([seed, index])
    while (truth := true_derivative(case := draw_case(rng, in_limit=index % 2 == 1))) is None:
        pass
    refused = "refused though smooth" if case.is_smooth else "refused"
    try:
        found = package_derivative(case)
    except ValueError as error:
        return refused, case, str(error)
    # A rule of fixed size integrates a derivative less well than the value, as a kink becomes a jump in it.
    tolerance = 1e-4 if case.where in (*GRAPHS, "atoms") else 3e-2
    verdict = "right" if abs(found - truth) <= tolerance * abs(truth) + 1e-5 else "silently wrong"
    return verdict if np.isfinite(found) else refused, case, f"{found:.6g} for a true {truth:.6g}"


def main(seed: int = 0, count: int = 300, only: tuple[int, ...] = ()):
    """Try `count` cases, half on graphs and half in the limit. Print each failure, and return the counts.

    `only` picks cases by their number. A NaN counts as a refusal.
    """
    counts = collections.Counter()
    for index in only or range(count):
        verdict, case, found = trial(seed, index)
        counts[verdict] += 1
        if verdict not in ("right", "refused"):
            print(index, verdict, case, found, flush=True)
        if counts.total() % 20 == 0:
            print("so far:", dict(counts), flush=True)
            jax.clear_caches()
    print(dict(counts))
    return counts


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)  # Compiling takes nearly all the time.
    tyro.cli(main)
