"""The simulation study of King & Lee (2015), Systematic Biology 64:532.

A binary trait evolves from state 0 on trees of height 5 that have one fast clade. How often do
strict and local clocks, with equal or unequal rates, recover the states of the ancestors?

Run it with ``python models/king_lee_2015_simulations.py [--replicates 5] [--draws 500]``.
"""

import argparse
import itertools
import warnings

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from tqdm import tqdm

import phylo_ppl as pp

# The paper's trees have 500 to 600 tips. One size lets all of them share a compiled sampler.
NUM_TIPS = 550

# Forward and backward rates: in the background, then in the fast clade.
SCENARIOS = {
    "1 asymmetry": ((0.2, 0.01), (0.2, 0.01)),
    "2 fast clade": ((0.005, 0.005), (0.2, 0.2)),
    "3 both": ((0.005, 0.00025), (0.2, 0.01)),
    "4 both, unequally": ((0.005, 0.001), (0.2, 0.01)),
}

# The paper discarded trivial replicates. Our rule, fixed before any fit: the ends of at least 10
# branches differ, and at least 5% of the tips have each state.
FEWEST_CHANGES = 10
RAREST_STATE = 0.05

SHIFT_PRIORS = {"num_shifts": dist.Geometric(1 - np.exp(-1)), "shift_rate": dist.Gamma(0.5, 0.5)}


def tree_with_fast_clade(rng, num_tips):
    """Return a tree, and the branches of a clade that has 4/11 to 6/11 of its tips."""
    while True:
        tree = pp.simulate_tree(1.0, 0.5, num_tips=num_tips, seed=rng.integers(2**31))
        shares = (tree.subtree_size + 1) / 2 / num_tips
        if len(fitting := np.flatnonzero(abs(shares - 5 / 11) <= 1 / 11)):
            return tree.rescale(height=5.0), tree.clade_mask(rng.choice(fitting))


def simulate(scenario, rng, num_tips=NUM_TIPS):
    """Return a tree, a trait that is not trivial, and the true state of every node."""
    while True:
        tree, is_fast = tree_with_fast_clade(rng, num_tips)
        rates = np.array(SCENARIOS[scenario])[is_fast.astype(int)]
        total = rates.sum(1, keepdims=True)
        leaving = rates / total * -np.expm1(-total * tree.branch_lengths[:, None])
        states = np.zeros(tree.num_nodes, int)
        for node in reversed(range(tree.root)):
            before = states[tree.parent[node]]
            states[node] = before ^ (rng.random() < leaving[node, before])
        tips, changes = states[:num_tips], (states != states[tree.parent]).sum()
        if changes >= FEWEST_CHANGES and RAREST_STATE <= tips.mean() <= 1 - RAREST_STATE:
            trait = pp.Characters.from_dict(dict(zip(tree.tip_names, tips.tolist(), strict=True)))
            return tree, trait, states


def four_models():
    for name, structure in [("symmetric", "equal"), ("asymmetric", "all_different")]:
        yield f"strict, {name}", pp.models.strict_clock(structure, root="stationary")
        local = pp.models.random_local_clock(structure, root="stationary", priors=SHIFT_PRIORS)
        yield f"local, {name}", local


def accuracy(model, tree, trait, truth, draws):
    options = {"num_warmup": draws // 2, "num_samples": draws, "num_chains": 2, "seed": 1}
    idata = pp.fit(model, tree, trait, progress_bar=False, log_likelihood=False, **options)
    states = pp.ancestral_states(model, idata, num_draws=200).values
    of_truth = states[np.arange(tree.num_nodes), truth][tree.num_tips :]
    return {
        "ancestors right": (of_truth > 0.5).mean(),
        "mean P(true state)": of_truth.mean(),
        "P(true root)": of_truth[-1],
        "warned": bool(pp.convergence_problems(idata)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicates", type=int, default=5)
    parser.add_argument("--draws", type=int, default=500)
    options = parser.parse_args()

    # Short chains estimate a mean well enough. The table counts their warnings.
    warnings.simplefilter("ignore", pp.ConvergenceWarning)
    rng, rows = np.random.default_rng(2015), []
    for scenario, _ in tqdm(list(itertools.product(SCENARIOS, range(options.replicates)))):
        data = simulate(scenario, rng)
        for name, model in four_models():
            rows.append(
                {"scenario": scenario, "clock": name} | accuracy(model, *data, options.draws)
            )
    results = pd.DataFrame(rows).groupby(["scenario", "clock"])
    table = results.mean().assign(**{"worst replicate": results["ancestors right"].min()})
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
