"""Time the likelihood and its gradient beside castor's likelihood, from the rate matrix on.

    uv run python benchmarks/likelihood.py

castor's inner C++ function is called with its arguments prepared. Ours is timed inside a
compiled loop, as a sampler calls it, and as a jitted call from Python. The gradient is by the
rates, the root and every branch length.
"""

from itertools import product

import jax
import numpy as np
from harness import run_r, seconds_a_call, seconds_in_loop

import phylo_ppl as pp

TWO_CLASSES = pp.rates.hidden(
    pp.rates.all_different([[0.001345746, 0.0100931], [0.002972329, 0.02229247]]),
    pp.rates.ladder(0.004, 0.009, 2),
)
ONE_CLASS = pp.rates.all_different([0.0008, 0.006])
FOUR_CLASSES = pp.rates.hidden(
    pp.rates.all_different([[1e-4, 5e-5], [0.001, 2e-4], [0.01, 0.002], [0.08, 0.03]]),
    pp.rates.ordered(
        [[0.004, 0.012, 0.01, 0.03, 0.02, 0.05], [0.002, 0.008, 0.006, 0.02, 0.015, 0.04]]
    ),
    by_state=True,
)

CASTOR = """
call <- function() castor:::Mk_loglikelihood_CPP(
    num_tips, num_internal, length(lengths), k, edges, lengths, Q, tips, "custom", root,
    -1, 0, 1e-3, 1000)
root <- rep(1 / k, k)
edges <- as.integer(edges)
report("value", call()$loglikelihood)
report("seconds", seconds_a_call(call))
"""


def castor(tree, rates, tips):
    return run_r(
        CASTOR,
        num_tips=tree.num_tips,
        num_internal=tree.num_nodes - tree.num_tips,
        k=len(rates),
        edges=np.c_[tree.parent[:-1], np.arange(tree.root)],
        lengths=tree.branch_lengths[:-1],
        Q=rates - np.diag(rates.sum(1)),
        tips=np.tile(tips, len(rates) // tips.shape[1]),
    )


def functions(tree, trait, rates):
    """Return the likelihood, the same with its gradient, and their arguments."""
    tips = trait.tips(tree)

    def value(rates, root, lengths):
        classes = len(rates) // trait.num_states
        chain = pp.PhyloCTMC(tree.with_branch_lengths(lengths), rates, root=root, classes=classes)
        return chain.log_prob(tips)

    arguments = jax.device_put((rates, np.full(len(rates), 1 / len(rates)), tree.branch_lengths))
    return jax.jit(value), jax.jit(jax.value_and_grad(value, argnums=(0, 1, 2))), arguments


def cases():
    primates, squamates = pp.datasets.primates(), pp.datasets.squamates()
    return {
        "primates, 4 states": (*primates, TWO_CLASSES),
        "squamates, 2 states": (*squamates, ONE_CLASS),
        "squamates, 8 states": (*squamates, FOUR_CLASSES),
        "the same, rates x 1000": (*squamates, FOUR_CLASSES * 1000),
    }


def main():
    columns = ["value, loop", "value, Python", "gradient, loop", "gradient, Python"]
    print(
        f"{'microseconds':24}{'castor':>8}", *(f"{name:>17}" for name in columns), " castor's error"
    )
    for title, (tree, trait, rates) in cases().items():
        peer = castor(tree, rates, trait.tips(tree))
        value, gradient, arguments = functions(tree, trait, rates)
        cells = []
        for function, timer in product([value, gradient], [seconds_in_loop, seconds_a_call]):
            seconds = timer(function, *arguments, seconds=0.03)
            cells.append(f"{seconds * 1e6:9.0f} ({peer['seconds'] / seconds:4.1f}x)")
        error = peer["value"] - float(value(*arguments))
        print(f"{title:24}{peer['seconds'] * 1e6:8.0f}", *cells, f"{error:15.2g}", flush=True)


if __name__ == "__main__":
    main()
