"""The paper's table of D_n and a_n for its four layers, measured on the Gaussian model in d = 2."""

import jax
import tyro
from networks import KINDS, gaussian_model, identity, network

from jgnnlimit import theory


def main(draws: int = 4096):
    """Print the table. Slopes are of logarithms on ln(n - 1), and all figures are estimates from below."""
    print(
        "| layer | slope of D_n | a_n at n = 1025 | slope of a_n | μ | λ | Corollary 6.1.1 |",
        "|---" * 7 + "|",
        sep="\n",
    )
    for kind in KINDS:
        found = theory.measure_assumptions(
            network([kind], (2, 4)), gaussian_model(2), identity, jax.random.key(0), draws=draws
        )
        bias = f"{found.bias[-1]:.1e} | {found.bias_slope:.2f}" if found.bias[-1] > found.bias_error[-1] else "0 | none"
        constants = f"{found.own_lipschitz.max():.2f} | {found.multiset_lipschitz.max():.2f}"
        verdict = "applies" if found.corollary_applies else "does not apply"
        print(f"| {kind} | {found.difference_slope:.2f} | {bias} | {constants} | {verdict} |")


if __name__ == "__main__":
    tyro.cli(main)
