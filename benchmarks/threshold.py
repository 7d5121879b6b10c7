"""Check the threshold model against phytools' ancThresh, or time it on the squamates.

    uv run python benchmarks/threshold.py phytools
    uv run python benchmarks/threshold.py squamates [brownian | lambda | ou] [warm-up] [draws]

Our times include compilation, from an empty cache.
"""

import os
import sys

os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

import arviz as az
import numpy as np
import numpyro.distributions as dist
from harness import measure, peak_megabytes, run_r

import phylo_ppl as pp

NEWICK = (
    "((((A:0.2,B:0.2):0.3,C:0.5):0.2,(D:0.4,E:0.4):0.3):0.3,"
    "((F:0.3,G:0.3):0.4,(H:0.5,(I:0.25,J:0.25):0.25):0.2):0.3);"
)
STATES = dict(zip("ABCDEFGHIJ", "0010112122", strict=True))
ANCTHRESH = """
set.seed(1)
tree <- ape::read.tree(text = newick)
control <- list(sample = 100, print = FALSE, quiet = TRUE)
seconds <- system.time(fit <- phytools::ancThresh(tree, setNames(states, taxa), ngen = 500000,
    sequence = c("0", "1", "2"), control = control))
nodes <- mapply(function(a, b) ape::getMRCA(tree, c(a, b)), first, second)
report("probabilities", t(as.matrix(fit$ace[as.character(nodes), ])))
report("root", fit$liab[-(1:1000), length(taxa) + 1])
report("width", fit$par[-(1:1000), "1"])
report("seconds", sum(seconds[1:2]))
"""


def beside_phytools():
    tree, trait = pp.Tree.from_newick(NEWICK), pp.Characters.from_dict(STATES)
    # ancThresh has a flat prior on the root, and this one on the threshold.
    priors = {"root": dist.Normal(0, 100), "width": dist.Exponential(0.01)}
    model = pp.models.threshold(priors=priors)
    cost = measure(pp.fit, model, tree, trait, num_samples=10_000, seed=1, progress_bar=False)
    pairs = [name[5:-1].split(", ") for name in tree.node_names[tree.num_tips :]]
    first, second = map(list, zip(*pairs, strict=True))
    data = {"taxa": list(STATES), "states": list(STATES.values())}
    peer = run_r(ANCTHRESH, newick=NEWICK, first=first, second=second, **data)

    ours = pp.ancestral_states(model, cost.result).values[tree.num_tips :]
    theirs = np.reshape(peer["probabilities"], ours.shape)
    for pair, own, other in zip(pairs, ours, theirs, strict=True):
        print(pair, own.round(3), "ancThresh", other.round(3))
    print(f"largest difference {abs(ours - theirs).max():.3f}")
    for site in ("root", "width"):
        own = cost.result.posterior[site].values.reshape(4, -1), cost.cpu
        other = np.array([peer[site]]), peer["seconds"]
        for program, (draws, seconds) in {"phylo_ppl": own, "ancThresh": other}.items():
            ess = float(az.ess(draws))
            print(
                f"{site}, {program}: {draws.mean():.3f} +- {draws.std() / ess**0.5:.3f}, "
                f"ESS {ess:.0f} in {seconds:.0f} CPU s, {ess / seconds:.1f} a second"
            )


def on_squamates(liability="brownian", num_warmup=1000, num_samples=1000):
    tree = pp.read_tree(pp.datasets.path("squamates/pyron_Scaledtree.tre"))
    parity = pp.read_characters(pp.datasets.path("squamates/PyronParityData.csv"))
    model, inputs = pp.models.threshold(liability), pp.match(tree, parity, "prune")
    sizes = {"num_warmup": int(num_warmup), "num_samples": int(num_samples)}
    cost = measure(pp.fit, model, *inputs, **sizes, seed=1, progress_bar=False)
    print(f"{cost.wall:.0f} s, {cost.cpu:.0f} CPU s, peak memory {peak_megabytes():.0f} MB")
    print(az.summary(cost.result, var_names="~trait_position", round_to=4).to_string())
    print(f"{int(cost.result.sample_stats['diverging'].sum())} divergent transitions")


if __name__ == "__main__":
    {"phytools": beside_phytools, "squamates": on_squamates}[sys.argv[1]](*sys.argv[2:])
