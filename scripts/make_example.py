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
SLOW, FAST, SWITCH, ROOT = 0.004, 0.2, 0.01, [1, 0, 0, 0]


def chain(tree: pp.Tree, *classes: list[float], root: str | list[int] = "flat") -> pp.HiddenRates:
    """Return a chain with the rates of gain and loss in each class."""
    class_rates = pp.rates.all_different(np.array(classes))
    return pp.HiddenRates(tree, class_rates=class_rates, switch_rates=SWITCH, root=root)


def clearest(seed: int) -> tuple[float, pp.Tree, np.ndarray]:
    """Simulate a tree, and return the trait on it that simpler accounts explain worst.

    Most traits of 100 tips say little about hidden classes. One rate explains them about as well,
    and so does a class that holds one state for good.
    """
    tree = pp.simulate_tree(0.3, 0.25, num_tips=100, age=50, seed=seed)
    truth = chain(tree, [SLOW, SLOW], [FAST, FAST], root=ROOT)
    unveiled = pp.PhyloCTMC(tree, truth.rates, root=ROOT)
    draws = np.asarray(unveiled.sample(jax.random.key(seed), (1000,)))
    tips = draws[..., :2] + draws[..., 2:]
    rivals = [
        chain(tree, [rate, rate], other).log_prob(tips)
        for rate in (0.03, 0.1, 0.3)
        for other in ([rate, rate], [rate, 20], [20, rate])
    ]
    lead = np.asarray(truth.log_prob(tips)) - np.max(rivals, axis=0)
    return lead.max(), tree, STATES[tips[lead.argmax()].argmax(-1)]


lead, tree, trait = max(map(clearest, range(20)), key=lambda found: found[0])
print(f"The true model leads by {lead:.1f} in log-likelihood.")
trait[np.random.default_rng(1).choice(tree.num_tips, 2, replace=False)] = "?"

note = "[Simulated by phylo_ppl: these are not real species.]"
(FOLDER / "tree.nwk").write_text(f"{note}\n{tree.to_newick()}\n")
table = pd.DataFrame({"taxon": tree.tip_names, "simulated_pattern": trait})
table.to_csv(FOLDER / "trait.csv", index=False, lineterminator="\n")
