"""Stadler & Smrckova (2016), Biology Letters 12: shifts in diversification on higher-level trees.

Trees of 2,000 species are simulated with one shift in their rates. Each is analysed whole, and
after collapsing all that is younger than 25, 50 or 75% of its age. The paper found good recovery
of slowdowns up to a cut at 50%, and of speed-ups on complete trees only.

Run ``python models/stadler_smrckova_2016.py``. The last setting is ours: with no shift at all, it
shows how often the chi-squared test finds one.
"""

import argparse
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from tqdm import tqdm

import phylo_ppl as pp

# Speciation and extinction, young and old, and the age of the shift.
SETTINGS = {
    "slowdown at 2": ([0.5, 1], [0.1, 0.1], 2),
    "slowdown at 3.5": ([0.5, 1], [0.1, 0.1], 3.5),
    "slowdown at 8": ([0.5, 1], [0.4, 0.4], 8),
    "more extinction at 2": ([1, 1], [0.6, 0.1], 2),
    "speed-up at 2": ([1, 0.5], [0.1, 0.1], 2),
    "speed-up at 3.5": ([1, 0.5], [0.1, 0.1], 3.5),
    "no shift": ([1, 1], [0.1, 0.1], 2),
}
CUTS = [0, 0.25, 0.5, 0.75]


def analyse(setting, number):
    """Simulate one tree, and return a row of estimates for each cut."""
    speciation, extinction, shift_age = SETTINGS[setting]
    rng = np.random.default_rng([list(SETTINGS).index(setting), number])
    tree = pp.simulate_tree(speciation, extinction, shift_ages=[shift_age], num_tips=2000, seed=rng)
    rows = []
    for cut in CUTS:
        cutoff_age = cut * tree.height
        genera, richness = pp.collapse_tree(tree, cutoff_age) if cut else (tree, None)
        groups = {"richness": richness, "cutoff_age": cutoff_age} if cut else {}
        test = pp.skyline_test(genera, num_simulations=0, **groups)
        best = test.alternative
        young, old = best.speciation - best.extinction
        rows.append(
            {
                "setting": setting,
                "cut": cut,
                "tips": genera.num_tips,
                "shift above cut": shift_age > cutoff_age,
                "significant": test.chi_squared_p_value < 0.05,
                "converged": best.converged,
                "shift age": best.shift_ages[0],
                "young net": young,
                "old net": old,
            }
        )
    return rows


def truth(setting):
    speciation, extinction, shift_age = SETTINGS[setting]
    young, old = np.subtract(speciation, extinction)
    return {"shift age": shift_age if young != old else np.nan, "young net": young, "old net": old}


def summarize(results):
    groups = results.groupby(["setting", "cut"], sort=False)
    shares = groups[["shift above cut", "significant", "converged"]].mean()
    medians = groups[["tips", "shift age", "young net", "old net"]].median()
    true = [" / ".join(f"{x:.2g}" for x in truth(name).values()) for name, _ in shares.index]
    return pd.concat([shares, medians], axis=1).assign(true=true)


def draw(results, path):
    figure, axes = plt.subplots(
        3, len(SETTINGS), figsize=(15, 7), sharex=True, layout="constrained"
    )
    for column, setting in zip(axes.T, SETTINGS, strict=True):
        own = results[results["setting"] == setting]
        for ax, (name, value) in zip(column, truth(setting).items(), strict=True):
            boxes = [own[name][own["cut"] == cut] for cut in CUTS]
            ax.boxplot(boxes, tick_labels=[f"{cut:.0%}" for cut in CUTS], showfliers=False)
            ax.axhline(value, color="#0072B2", linewidth=1)
            ax.set(ylabel=name if ax in axes[:, 0] else "")
            ax.set_ylim((0, None) if name == "shift age" else (-0.5, 2))
        column[0].set_title(setting)
    figure.supxlabel("Share of the tree's age that is collapsed. The blue lines are the truth.")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trees", type=int, default=100, help="for each setting")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the figure")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    began = time.perf_counter()
    # The table counts the searches that stopped on a ridge.
    warnings.simplefilter("ignore", pp.ConvergenceWarning)
    tasks = [(setting, number) for setting in SETTINGS for number in range(options.trees)]
    with ThreadPoolExecutor(2) as pool:
        done = tqdm(pool.map(analyse, *zip(*tasks, strict=True)), total=len(tasks), unit=" trees")
        results = pd.DataFrame([row for rows in done for row in rows])
    print("Shares of the trees, then medians; 'true' is the shift age and the two net rates.")
    print(summarize(results).to_string(float_format="{:.2f}".format))
    print("The paper: slowdowns recovered up to a cut at 0.5, speed-ups only without a cut.")
    draw(results, path := options.out / "stadler_smrckova.png")
    print(f"Wrote {path}. {len(results):,} analyses took {time.perf_counter() - began:.0f} s.")


if __name__ == "__main__":
    main()
