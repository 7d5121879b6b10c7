"""Simulate the example that comes with the package, in phylo_ppl/datasets/example/.

uv run python scripts/make_example.py
"""

from pathlib import Path

import jax
import numpy as np
import pandas as pd

import phylo_ppl as pp

FOLDER = Path(pp.datasets.__file__).with_name("example")
STATES = np.array(["plain", "spotted"])
SEED = 1

tree = pp.simulate_tree(0.12, 0.04, num_tips=100, age=50, seed=SEED)
chain = pp.HiddenRates(
    tree,
    class_rates=pp.rates.all_different([[0.003, 0.002], [0.09, 0.06]]),
    switch_rates=0.01,
    root=[1, 0, 0, 0],
)
trait = STATES[np.argmax(chain.sample(jax.random.key(SEED)), axis=-1)]
trait[np.random.default_rng(SEED).choice(tree.num_tips, 2, replace=False)] = "?"

note = "[Simulated by phylo_ppl: these are not real species.]"
(FOLDER / "tree.nwk").write_text(f"{note}\n{tree.to_newick()}\n")
table = pd.DataFrame({"taxon": tree.tip_names, "simulated_pattern": trait})
table.to_csv(FOLDER / "trait.csv", index=False, lineterminator="\n")
