"""King & Lee (2015), Systematic Biology 64:532: the evolution of live birth in squamates.

With one rate for the whole tree, live birth seems ancient and often lost. Once clades may have
their own rates, it arises over a hundred times and is seldom lost.

Run ``python models/king_lee_2015.py [PART ...]``; see ``--help`` for the parts. The paper does not
state its root distribution or its prior on the asymmetry. Here the root is at the stationary
frequencies, which have a flat prior, and a shift replaces its parent's rate.
"""

import argparse
from functools import cache
from pathlib import Path

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import phylo_ppl as pp

TREE, PARITY = pp.datasets.squamates()
SQUAMATES = TREE.mrca("Dibamus_novaeguineae", "Gekko_gecko", "Boa_constrictor")

RATE_PRIOR = {"mean_rate": dist.Exponential(1 / 0.00126)}
SHIFT_PRIORS = {"num_shifts": dist.Geometric(1 - np.exp(-1)), "shift_rate": dist.Gamma(0.5, 0.5)}
MODELS = {
    "strict, symmetric": pp.models.strict_clock("equal", root="stationary", priors=RATE_PRIOR),
    "strict": pp.models.strict_clock(root="stationary", priors=RATE_PRIOR),
    "local": pp.models.random_local_clock(root="stationary", priors=RATE_PRIOR | SHIFT_PRIORS),
}

# The local clock's posterior has two modes: one favours origins of live birth, the other losses.
ORIGINS = {"rate_shares": [0.85, 0.15], "mean_rate": 0.0008}
LOSSES = {"rate_shares": [0.2, 0.8], "mean_rate": 0.0015}


@cache
def fitted(name, draws):
    """Fit one of `MODELS`. Half of the chains start in each mode."""
    starts = None if "symmetric" in name else [ORIGINS, LOSSES] * 2
    options = {"num_samples": draws, "num_warmup": draws, "seed": 1, "log_likelihood": False}
    return pp.fit(MODELS[name], TREE, PARITY, init_values=starts, **options)


@cache
def mapped(name, draws):
    return pp.stochastic_maps(MODELS[name], fitted(name, draws), num_maps=draws, seed=2)


def show(title, table):
    print(f"\n{title}")
    print(pd.DataFrame(table).to_string(float_format="{:.4g}".format, na_rep=""))


def clocks(options):
    """The strict and local clocks, the table of reversals, and two figures."""
    results = {}
    for name, model in reversed(MODELS.items()):
        idata, changes = fitted(name, options.draws), mapped(name, options.draws).changes()
        ancestor = pp.ancestral_states(model, idata).sel(node=SQUAMATES, state="oviparous")
        rates = idata.posterior["rate"].values
        results[name] = {
            "origin rate / loss rate": np.median(rates[..., 0] / rates[..., -1]),
            "origins": float(changes[..., 0, 1].mean()),
            "losses": float(changes[..., 1, 0].mean()),
            "P(first squamate laid eggs)": float(ancestor),
        }
    local = fitted("local", options.draws)
    count = local.posterior["num_shifts"]
    low, high = az.hdi(count.astype(float), prob=0.95).values
    results["local"] |= {"shifts": float(count.mean()), "95% from": low, "95% to": high}
    results["paper: strict"] = {"origin rate / loss rate": 1 / 6.9}
    results["paper: local"] = {
        "origin rate / loss rate": 5.56,
        "origins": 118.73,
        "P(first squamate laid eggs)": 0.9997,
        "shifts": 12.87,
        "95% from": 7,
        "95% to": 17,
    }
    show("Ours beside the paper's", results)
    names = ["num_shifts", "asymmetry", "mean_rate"]
    show("Convergence of the local clock", az.summary(local, names, kind="diagnostics"))
    print(f"The fit took {local.attrs['seconds']:.0f} s.")

    shifts = pp.shift_table(MODELS["local"], local, min_probability=0.5)
    show("Shifts. The paper's fastest clades: part of Sceloporus, and Liolaemus", shifts)
    maps = mapped("local", options.draws)
    reversals = maps.change_table("viviparous", "oviparous", min_probability=0.3)
    columns = ["clade", "num_tips", "probability", "age", "time_in_earlier_state"]
    title = "Reversals. The paper's best: Lachesis, Eryx jayakari, Liolaemus calchaqui"
    show(title, reversals[columns])
    draw_figures(options)


def draw_figures(options):
    figure, axes = plt.subplots(1, 2, figsize=(16, 8.5), layout="constrained")
    for name, ax in zip(["strict", "local"], axes, strict=True):
        pp.plot_maps(mapped(name, options.draws), ax=ax).set_title(f"{name.title()} clock")
    figure.savefig(options.out / "king_lee_histories.png", dpi=150)

    fit = MODELS["local"], fitted("local", options.draws)
    ax = pp.plot_shifts(*fit)
    ax.figure.savefig(options.out / "king_lee_rates.png", dpi=150)
    print(f"\nWrote king_lee_histories.png and king_lee_rates.png in {options.out}")


def lift(asymmetry):
    """Nine log units for the mode of losses, and next to none for that of origins."""
    return 9 * jax.nn.sigmoid(-4 * (jax.numpy.log(asymmetry) + 0.5))


def lifted_local_clock(tree, parity):
    trace = numpyro.handlers.trace(MODELS["local"]).get_trace(tree, parity)
    numpyro.factor("lift", lift(trace["asymmetry"]["value"]))


def modes(options):
    """The weight of the mode of losses: lift it until chains go back and forth, then undo that."""
    settings = {"num_warmup": options.draws, "num_samples": 2 * options.draws, "seed": 1}
    starts = [ORIGINS, LOSSES] * 2
    idata = pp.fit(
        lifted_local_clock, TREE, PARITY, init_values=starts, log_likelihood=False, **settings
    )
    asymmetry = idata.posterior["asymmetry"].values
    in_losses, weights = asymmetry < 1, np.exp(-np.asarray(lift(asymmetry)))
    trips = [abs(np.diff(chain[abs(np.log(chain)) > 0.7] < 1)).sum() // 2 for chain in asymmetry]
    share = (weights * in_losses).sum() / weights.sum()
    error = az.mcse(weights * (in_losses - share)) / weights.mean()
    print(f"\nRound trips after warm-up, by chain: {np.array(trips).tolist()}")
    print(f"Share of the lifted draws in the mode of losses: {in_losses.mean():.2f}")
    print(f"Its weight in the posterior: {share:.1e} +- {float(error):.1e}")
    shifts = idata.posterior["num_shifts"].values[in_losses].mean()
    print(f"It has {shifts:.1f} shifts, and a ratio of {np.median(asymmetry[in_losses]):.2f}.")


# The clades of the paper's best BiSSE model. Its "boas and their allies" are taken here to be the
# smallest clade that holds the boas and the pythons.
CLADES = {
    "Scincidae": ("Acontias_breviceps", "Tiliqua_adelaidensis"),
    "Anguimorpha": ("Varanus_acanthurus", "Anguis_fragilis"),
    "Sceloporus, in part": ("Sceloporus_grammicus", "Sceloporus_adleri"),
    "Phymaturus and Liolaemus": ("Phymaturus_palluma", "Liolaemus_chiliensis"),
    "Alethinophidia": ("Anilius_scytale", "Naja_naja"),
    "boas and allies": ("Boa_constrictor", "Python_brongersmai"),
    "Viperidae": ("Vipera_berus", "Crotalus_atrox"),
}
SAMPLED = {"oviparous": 0.47, "viviparous": 0.63}


def show_bisse(clades, paper, options):
    model = pp.models.bisse(sampling_fraction=SAMPLED, clades=clades, split="rate")
    # The vipers' rates have a long tail towards reversals, which takes many draws to cover.
    draws = {"num_warmup": options.draws // 5, "num_samples": 2 * options.draws}
    idata = pp.fit(model, TREE, PARITY, seed=1, log_likelihood=False, **draws)
    summary = az.summary(idata, kind="all_median", round_to="none")
    show("Rates per million years", summary)
    sizes = az.summary(idata, kind="diagnostics", round_to="none")[["ess_bulk", "ess_tail"]]
    smallest = sizes.to_numpy(float).min()
    seconds = idata.attrs["seconds"]
    print(f"{len(summary)} parameters; smallest ESS {float(smallest):.0f} in {seconds:.0f} s.")
    states = pp.ancestral_states(model, idata, num_draws=400)
    changes = pp.expected_changes(model, idata, num_draws=400).changes.mean(["chain", "draw"])
    eggs = float(states.sel(node=SQUAMATES, state="oviparous"))
    print(f"P(first squamate laid eggs) = {eggs:.4f}")
    print(f"{changes.values[0, 1]:.0f} origins of live birth, {changes.values[1, 0]:.0f} reversals")
    print(f"The paper: {paper}.")


def bisse(options):
    """BiSSE with one pair of transition rates for the whole tree."""
    show_bisse(None, "an early origin of live birth, and many reversals", options)


def split_bisse(options):
    """BiSSE in which seven clades have their own transition rates."""
    clades = CLADES
    if options.clades_from_clock:
        clades = pp.shift_clades(MODELS["local"], fitted("local", options.draws))
    show_bisse(clades, "an egg-laying ancestor", options)


def threshold(options):
    """The threshold model, which the paper found unfeasible on so many species."""
    model = pp.models.threshold()
    idata = pp.fit(model, TREE, PARITY, num_samples=options.draws, num_warmup=300, seed=1)
    show("The root's liability; live birth is above 0", az.summary(idata, ["root"], round_to=3))
    print(f"The fit took {idata.attrs['seconds']:.0f} s.")
    states = pp.ancestral_states(model, idata)
    eggs = float(states.sel(node=SQUAMATES, state="oviparous"))
    print(f"P(first squamate laid eggs) = {eggs:.4f}; under the paper's local clock, 0.9997")
    pp.plot_pies(TREE, states).figure.savefig(options.out / "king_lee_threshold.png", dpi=150)
    print(f"Wrote king_lee_threshold.png in {options.out}")


def evidence(options):
    """The paper's two Bayes factors."""
    results = {
        name: pp.marginal_likelihood(model, TREE, PARITY, seed=1) for name, model in MODELS.items()
    }
    table = pp.bayes_factors(results, against="strict").drop(columns="probability")
    table["paper's 2 ln BF"] = pd.Series({"strict, symmetric": -32.8, "strict": 0, "local": 80.24})
    table["seconds"] = pd.Series({name: result.seconds for name, result in results.items()})
    print(f"\nBayes factors against the asymmetric strict clock\n{table.round(2).to_string()}")


def hidden(options):
    """Hidden rates with 2 to 5 classes, by maximum likelihood as corHMM fitted them in 2014."""
    published = {2: 1149.03, 3: 1009.845, 4: 991.28, 5: 1000.697}
    models = {classes: pp.models.free_hidden_rates(classes, form="2013") for classes in published}
    fits = {classes: pp.maximum_likelihood(m, TREE, PARITY) for classes, m in models.items()}
    table = pp.aic_table(fits).sort_index().drop(columns="aicc").rename_axis("classes")
    table["paper's AIC"] = pd.Series(published)
    table["paper's ln L"] = table["num_parameters"] - table["paper's AIC"] / 2
    for classes, best in fits.items():
        states = pp.ancestral_states(models[classes], best, hidden="sum")
        oviparous = states.sel(node=SQUAMATES, state="oviparous").item()
        table.loc[classes, "P(first squamate laid eggs)"] = oviparous
    print(f"\nHidden rates, with a flat root\n{table.round(3).to_string()}")
    for classes, gap in (table["log_likelihood"] - table["paper's ln L"]).items():
        if gap > 2:
            print(f"The published {classes}-class fit was far from the optimum: {gap:.1f} lower.")
        elif gap < 0:
            print(
                f"The published {classes}-class fit is {-gap:.1f} higher; a root fixed in its "
                f"best state would add up to ln {2 * classes} = {np.log(2 * classes):.1f}."
            )
    print(f"AIC favours {table['aic'].idxmin()} classes; the paper's favoured 4.")


PARTS = {
    part.__name__: part for part in [clocks, modes, bisse, split_bisse, threshold, evidence, hidden]
}


def main():
    listed = "\n".join(f"  {name}: {part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=f"{__doc__.splitlines()[0]}\n\nparts:\n{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", choices=PARTS, help="by default, clocks")
    parser.add_argument("--draws", type=int, default=1000, help="of each chain")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the figures")
    parser.add_argument(
        "--clades-from-clock", action="store_true", help="split where the local clock shifts"
    )
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.parts or ["clocks"]:
        PARTS[name](options)


if __name__ == "__main__":
    main()
