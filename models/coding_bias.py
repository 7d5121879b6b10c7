"""What leaving out constant or uninformative characters does to branch lengths (Lewis 2001).

    uv run python models/coding_bias.py

Morphologists seldom record a character that does not vary, and many leave out those that vary in
one taxon alone. Taken for a random sample, the rest look as if they change far too often. Here
2,000 binary characters are simulated on a known tree, filtered in both ways, and fitted with and
without the correction.
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import phylo_ppl as pp

TREE = pp.Tree.from_newick(
    "[&R] (((A:0.10,B:0.04):0.05,(C:0.03,D:0.12):0.04):0.06,((E:0.08,F:0.05):0.03,G:0.10):0.05,"
    "((H:0.06,I:0.02):0.07,J:0.09):0.04);"
)


def mk(coding):
    def model(tree, data):
        lengths = numpyro.sample("lengths", pp.BranchLengths(tree, dist.Exponential(2.0)))
        tree = pp.BranchLengths.on_tree(tree, lengths)
        numpyro.sample("matrix", pp.Morphology(tree, data, coding=coding), obs=data.tips(tree))

    return model


def summarize(data, coding):
    options = {"num_chains": 2, "num_warmup": 300, "num_samples": 700, "log_likelihood": False}
    idata = pp.fit(mk(coding), TREE, data, seed=2, **options)
    lengths = idata.posterior["lengths"].values.reshape(-1, TREE.num_nodes - 1)
    low, high = np.quantile(lengths, [0.025, 0.975], axis=0)
    true = TREE.branch_lengths[:-1]
    ratio = np.quantile(lengths.sum(1) / TREE.length, [0.5, 0.025, 0.975])
    return {
        "characters": len(data),
        "tree length / truth": "{:.2f} ({:.2f} to {:.2f})".format(*ratio),
        "branches within their 95% interval": f"{np.sum((low < true) & (true < high))}/{len(true)}",
    }


def main():
    tips = pp.PhyloMatrix(TREE, pp.rates.equal(1.0, 2)).sample(jax.random.key(1), (2000,))
    everything = pp.Characters.from_tips(TREE, tips)
    rows = {("all", "none needed"): summarize(everything, "all")}
    for coding in ("variable", "informative"):
        kept = everything.drop_contradicting(coding)
        rows[coding, "none"] = summarize(kept, "all")
        rows[coding, coding] = summarize(kept, coding)
    print(pd.DataFrame(rows).T.rename_axis(["kept", "correction"]).to_string())


if __name__ == "__main__":
    main()
