"""Time the Brownian likelihood and a lambda PGLS fit beside R's phylolm, on the same data.

    uv run python benchmarks/continuous.py [tips ...]

Each size runs in a process of its own with an empty compilation cache, so that the cold time and
the peak memory can be measured. Times are CPU seconds.
"""

import os
import sys
import tempfile
from pathlib import Path

from harness import in_new_process, measure, peak_megabytes, run_r, seconds_a_call, seconds_in_loop

INPUTS = """
library(phylolm)
phy <- reorder(read.tree(tree_file), "pruningwise")
table <- read.csv(table_file, row.names = 1)[phy$tip.label, ]
"""

LIKELIHOOD = """
n <- length(phy$tip.label)
below <- phy$edge[, 2]; above <- phy$edge[, 1]; ones <- rep(1, n); y <- table$y
inner <- function() .C("threepoint", nrow(phy$edge), n, phy$Nnode, 1L, 1L, n + 1L, 0,
    phy$edge.length, below, above, y, ones, result = double(7), PACKAGE = "phylolm")$result
report("value", -(n * log(2 * pi) + inner()[1] + inner()[4]) / 2)
report("seconds", seconds_a_call(inner))
"""

FIT = """
fit <- function() best <<- phylolm(y ~ x, table, phy, model = "lambda")
report("seconds", seconds_a_call(fit))
report("value", best$logLik)
"""


def phylolm(script, tree, table):
    with tempfile.TemporaryDirectory() as folder:
        files = {"tree_file": Path(folder, "tree.nwk"), "table_file": Path(folder, "table.csv")}
        files["tree_file"].write_text(tree.to_newick())
        table.to_csv(files["table_file"], index_label="taxon")
        return run_r(INPUTS + script, **files)


def compare(num_tips):
    import jax
    import numpy as np
    import pandas as pd

    import phylo_ppl as pp

    tree = pp.simulate_tree(1.0, 0.5, num_tips=num_tips, seed=1)
    x, noise = np.asarray(pp.PagelLambda(tree, 1.0, 0.0, 0.8).sample(jax.random.key(1), (2,)))
    table = pd.DataFrame({"x": x, "y": 1 + 0.5 * x + noise}, tree.tip_names)

    def fit():
        return pp.models.pgls(tree, table, "y ~ x", residuals="lambda").maximum_likelihood()

    def likelihood(parameters, tree, values):
        return pp.BrownianMotion(tree, *parameters).log_prob(values)

    arguments = jax.device_put((np.array([1.0, 0.0]), tree, table["y"].to_numpy()))
    cold, compiled = measure(fit), jax.jit(likelihood)
    own = {
        "cold fit": cold.cpu,
        "maximum": cold.result.log_likelihood,
        "fit": seconds_a_call(fit),
        "cold likelihood": measure(compiled, *arguments).cpu,
        "value": float(compiled(*arguments)),
        "likelihood": seconds_a_call(compiled, *arguments),
        "in loop": seconds_in_loop(likelihood, *arguments),
        "gradient": seconds_a_call(jax.jit(jax.value_and_grad(likelihood)), *arguments),
        "megabytes": peak_megabytes(),
    }
    likelihood, best = (phylolm(script, tree, table) for script in (LIKELIHOOD, FIT))
    return own, likelihood | {
        "likelihood": likelihood["seconds"],
        "fit": best["seconds"],
        "maximum": best["value"],
    }


def main():
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    for num_tips in list(map(int, sys.argv[1:])) or [100, 4000, 100_000]:
        own, peer = in_new_process(compare, num_tips)
        print(f"{num_tips:,} tips, peak memory {own['megabytes']:.0f} MB")
        for work, result in [("likelihood", "value"), ("fit", "maximum")]:
            print(
                f"  {work:10} {own[work] * 1e3:9.3f} ms, phylolm {peer[work] * 1e3:9.3f} ms: "
                f"{peer[work] / own[work]:5.1f}x; cold {own[f'cold {work}']:.2f} s; "
                f"log-likelihood {own[result]:.5f}, phylolm {peer[result]:.5f}"
            )
        ratio = peer["likelihood"] / own["in loop"]
        print(f"  likelihood in a compiled loop {own['in loop'] * 1e3:.3f} ms: {ratio:.1f}x")
        print(f"  likelihood and gradient {own['gradient'] * 1e3:.3f} ms")


if __name__ == "__main__":
    main()
