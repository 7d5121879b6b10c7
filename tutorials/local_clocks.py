# %% [markdown]
# # Did lizards and snakes begin with live birth?
#
# A fifth of the squamates bear live young. Biologists long held that this arose many times from
# egg laying and is hard to undo, since the eggshell is lost. Then an analysis of nearly 4,000
# species found the opposite: an early origin, and many returns to eggs. King & Lee (2015) traced
# that result to one assumption, that the trait changes equally fast in all clades. This lesson
# retraces their steps with this package's default priors, in a few minutes.
#
# Run it with `uv run python tutorials/local_clocks.py`, or open it as a notebook with jupytext.

# %%
import arviz as az
import matplotlib.pyplot as plt

import phylo_ppl as pp

tree, parity = pp.datasets.squamates()
ancestor = tree.mrca("Dibamus_novaeguineae", "Gekko_gecko", "Boa_constrictor")
print(tree, parity, sep="\n")


def tell(model, idata):
    """Print what a fit says about the first squamate and about the changes since."""
    states = pp.ancestral_states(model, idata, num_draws=1000)
    print(f"P(it laid eggs) = {states.sel(node=ancestor, state='oviparous'):.3f}")
    maps = pp.stochastic_maps(model, idata, num_maps=500, seed=2)
    print(maps.changes().mean(["chain", "draw"]).to_pandas().round())
    return maps


# %% [markdown]
# ## One rate for the whole tree
#
# The strict clock has two numbers: how often the trait changes, and the `asymmetry`, which is the
# rate of gaining live birth over that of losing it.

# %%
strict = pp.models.strict_clock(root="stationary")
strict_fit = pp.fit(strict, tree, parity, seed=1)
print(az.summary(strict_fit, ["mean_rate", "asymmetry"]))
strict_maps = tell(strict, strict_fit)

# %% [markdown]
# The asymmetry is far below 1: live birth seems much easier to lose than to gain. Here is why. The
# geckos, the anoles and other large, old clades hardly ever change, while some skinks, iguanas and
# vipers change all the time. With one clock, the model can explain both only by making the egg
# layers slow and the live bearers fast. It mistakes a difference between clades for a difference
# between states.
#
# ## Let the clades differ
#
# Under the random local clock the rate may shift on any branch, and its descendants inherit the
# new rate. We say neither how many shifts there are, nor where. `fit` sees the discrete site and
# picks a sampler for it.

# %%
local = pp.models.random_local_clock(root="stationary")
print(local)
local_fit = pp.fit(local, tree, parity, seed=1)
print(az.summary(local_fit, ["mean_rate", "asymmetry", "num_shifts"]))
local_maps = tell(local, local_fit)

# %% [markdown]
# The asymmetry has turned around, and so has the history.

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(14, 7.5), layout="constrained")
pp.plot_maps(strict_maps, ax=left).set_title("Strict clock")
pp.plot_maps(local_maps, ax=right).set_title("Local clock")

# %% [markdown]
# The first history survives in this posterior as a second mode, of very little weight. The chains
# started on both sides, and the sampler can jump between modes, so an R-hat near 1 means something.
#
# ## Where did the rate shift?
#
# `factor` says by how much. A shift often wanders between touching branches, which
# `probability_nearby` pools.

# %%
shifts = pp.shift_table(local, local_fit, min_probability=0.5)
print(shifts[["clade", "num_tips", "probability_nearby", "factor"]].round(2).to_string())
pp.plot_shifts(local, local_fit)

# %% [markdown]
# ## Did eggs ever come back?
#
# Few branches are left on which that is likely. The longer a lineage had borne live young, the more
# surprising its return would be.

# %%
reversals = local_maps.change_table("viviparous", "oviparous", min_probability=0.4)
print(reversals[["clade", "probability", "time_in_earlier_state"]].round(2).to_string())
plt.show()

# %% [markdown]
# ## Further
#
# - `models/king_lee_2015.py` uses the paper's priors, and prints its figures beside ours.
# - `docs/clocks.md` shows how to put shifts into a model of your own, and lists the other clocks.
