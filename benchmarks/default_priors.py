"""Check the default priors: that fits converge, and that wider priors change little.

uv run python benchmarks/default_priors.py convergence [DATA ...]
uv run python benchmarks/default_priors.py width
"""

import math
import sys
import warnings

import arviz as az
import numpyro.distributions as dist
import pandas as pd
from fitting import smallest_ess

import phylo_ppl as pp
from phylo_ppl.models.priors import Exponential

BINARY = ["solitariness", "activity_period", "terrestrially", "habitat"]
DATA = [*BINARY, "males", "mating_system", "diet", "squamates"]


def fit(title, model, tree, trait, **options):
    idata = pp.fit(model, tree, trait, seed=1, progress_bar=False, **options)
    r_hat = max(float(one.max()) for one in az.rhat(idata).data_vars.values())
    print(
        f"{title:32}{int(idata['sample_stats']['diverging'].sum()):4} divergent, smallest ESS "
        f"{smallest_ess(idata):5.0f}, R-hat {r_hat:.3f}",
        *pp.convergence_problems(idata),
        sep="\n    ",
        flush=True,
    )
    return idata


def convergence(*names):
    for name in names or DATA:
        tree, trait = pp.datasets.squamates() if name == "squamates" else pp.datasets.primates(name)
        fit(f"{name}, mk", pp.models.mk(), tree, trait)
        fit(f"{name}, hidden_rates", pp.models.hidden_rates(), tree, trait)


def width():
    """Let each rate range ten times further each way, and the spreads be ten times larger."""
    tree, trait = pp.datasets.squamates()
    rate = dist.LogNormal(math.log(pp.models.rate_scale(tree)), math.log(100))
    wide = dict.fromkeys(["rate_gain_sd", "rate_loss_sd"], Exponential(1 / 20)) | dict.fromkeys(
        ["rate_gain_median", "rate_loss_median", "switch_slow_fast", "switch_fast_slow"], rate
    )
    # Draws from the wider priors have rates in the millions, where warm-up takes very long.
    start = dict.fromkeys(wide, 0.002) | dict.fromkeys(["rate_gain_sd", "rate_loss_sd"], 2.0)
    options = {"num_chains": 2, "num_warmup": 300, "num_samples": 1000, "init_values": start}
    for title, priors in {"wider": wide, "default": {}}.items():
        model = pp.models.hidden_rates(priors=priors)
        idata = fit(title, model, tree, trait, **options)
        names = ["rate_gain", "rate_loss", "switch_slow_fast", "switch_fast_slow"]
        quantiles = idata["posterior"].dataset[names].quantile([0.05, 0.5, 0.95], ["chain", "draw"])
        with pd.option_context("display.float_format", "{:.2g}".format):
            print(quantiles.to_dataframe(["rate_class", "quantile"]).to_string())
        posterior = idata["posterior"].dataset.sel(rate_class="fast")
        in_minor_mode = (posterior["rate_loss"] > 0.5 * posterior["rate_gain"]).astype(float)
        share, error = in_minor_mode.mean(), az.mcse(in_minor_mode.values)
        print(f"P(the fast class loses at over half its rate of gain) = {share:.2f} +- {error:.2f}")
        states = pp.ancestral_states(model, idata, hidden="sum", num_draws=200, progress_bar=False)
        crown = states.sel(node=tree.mrca("Dibamus_bourreti", "Boa_constrictor"), state="oviparous")
        print(f"P(the first squamate laid eggs) = {float(crown):.3f}\n", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", pp.ConvergenceWarning)
    {"convergence": convergence, "width": width}[sys.argv[1]](*sys.argv[2:])
