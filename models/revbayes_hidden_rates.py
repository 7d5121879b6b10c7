"""The hidden-rates model of primate solitariness, from the RevBayes tutorial on ancestral states.

    uv run python models/revbayes_hidden_rates.py

Solitariness is gained and lost at rates that are slow or fast according to a hidden class. The
priors are the tutorial's, which expect ten changes on the tree: reconsider them for a larger one.
"""

import arviz as az
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pandas as pd

import phylo_ppl as pp

# A lognormal with this standard deviation spans one order of magnitude with probability 0.95.
ORDER_OF_MAGNITUDE = 0.587405

# RevBayes 1.4.0, 20,000 iterations: each posterior mean and its Monte Carlo standard error.
REVBAYES_MEANS = {
    "rate_gain_median": (0.001989, 2.2e-5),
    "rate_gain_sd": (0.598922, 0.0076),
    "rate_loss_median": (0.012056, 7.8e-5),
    "rate_loss_sd": (0.528761, 0.0082),
    "switch_slow_fast": (0.006072, 7.2e-5),
    "switch_fast_slow": (0.005731, 6.5e-5),
    "rf[no (slow)]": (0.200514, 0.0028),
    "rf[yes (slow)]": (0.288153, 0.0034),
    "rf[no (fast)]": (0.210398, 0.0029),
    "rf[yes (fast)]": (0.300935, 0.0035),
}
# RevBayes 1.4.0, two runs of 5,000 iterations: the states of the ancestor of each pair.
REVBAYES_NODES = {
    ("Homo_sapiens", "Lemur_catta"): [0.021, 0.429, 0.041, 0.510],
    ("Lemur_catta", "Galago_senegalensis"): [0.009, 0.439, 0.030, 0.522],
    ("Homo_sapiens", "Tarsius_bancanus"): [0.025, 0.424, 0.049, 0.502],
    ("Homo_sapiens", "Alouatta_caraya"): [0.320, 0.138, 0.351, 0.190],
    ("Homo_sapiens", "Pongo_pygmaeus"): [0.374, 0.052, 0.481, 0.093],
}


def model(tree, trait):
    rate_prior = dist.Exponential(tree.length / 10)

    def slow_and_fast(name):
        median = numpyro.sample(f"{name}_median", rate_prior)
        sd = numpyro.sample(f"{name}_sd", dist.Exponential(1 / ORDER_OF_MAGNITUDE))
        return pp.rates.lognormal_classes(median, sd, 2)

    gain, loss = slow_and_fast("rate_gain"), slow_and_fast("rate_loss")
    faster = numpyro.sample("switch_slow_fast", rate_prior)
    slower = numpyro.sample("switch_fast_slow", rate_prior)
    chain = pp.HiddenRates(
        tree,
        class_rates=pp.rates.all_different(jnp.stack([gain, loss], axis=-1)),
        switch_rates=[[0, faster], [slower, 0]],
        root=numpyro.sample("rf", dist.Dirichlet(jnp.ones(4))),
        classes=["slow", "fast"],
    )
    numpyro.sample("trait", chain, obs=trait.tips(tree))


def compare_means(idata):
    """Return our posterior means beside RevBayes', with the gap in combined standard errors."""
    ours = az.summary(idata, round_to="none").loc[list(REVBAYES_MEANS)]
    theirs = pd.DataFrame(REVBAYES_MEANS, index=["mean", "mcse"]).T
    error = (ours["mcse_mean"] ** 2 + theirs["mcse"] ** 2) ** 0.5
    gap = (ours["mean"] - theirs["mean"]) / error
    return pd.DataFrame(
        {"phylo_ppl": ours["mean"], "RevBayes": theirs["mean"], "gap": gap, "r_hat": ours["r_hat"]}
    )


def compare_nodes(tree, states):
    """Return our probabilities of the ancestors' states beside RevBayes'."""
    rows = {}
    for pair, theirs in REVBAYES_NODES.items():
        rows[" + ".join(pair), "phylo_ppl"] = states.sel(node=tree.mrca(*pair)).values
        rows[" + ".join(pair), "RevBayes"] = theirs
    return pd.DataFrame(rows, index=states["state"].values).T


if __name__ == "__main__":
    tree, trait = pp.datasets.primates("solitariness")
    idata = pp.fit(model, tree, trait, num_samples=2000, seed=1)
    print(compare_means(idata).to_string(float_format="{:.4f}".format), end="\n\n")
    print(compare_nodes(tree, pp.ancestral_states(model, idata)).round(3).to_string())
