"""Time stochastic maps beside phytools, and the whole primate analysis from a cold start.

    uv run python benchmarks/maps.py [phytools] [files] [analysis] [memory]

phytools gets fixed rates, and its set-up is left out by timing what further maps add. We get the
same rates, and still prune anew for each map, as a posterior sample requires.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import in_new_process, measure, peak_megabytes, run_r

PRIMATE_RATES = [[0, 1, 6, 0], [8, 0, 0, 6], [6, 0, 0, 3], [0, 6, 18, 0]]
SQUAMATE_RATES = [[0, 1], [6, 0]]
# Rates per 1,000 million years, and the numbers of maps that we and phytools draw.
CASES = {"primates": (PRIMATE_RATES, 10_000, 40), "squamates": (SQUAMATE_RATES, 1000, 4)}

MAKE_SIMMAP = """
tree <- ape::read.tree(text = newick)
states <- seq_len(sqrt(length(rates)))
Q <- matrix(rates, length(states), byrow = TRUE, dimnames = list(states, states))
diag(Q) <- -rowSums(Q)
x <- matrix(tips, ncol = length(states), byrow = TRUE, dimnames = list(taxa, states))
draw <- function(n) phytools::make.simmap(tree, x / rowSums(x), nsim = n, Q = Q, message = FALSE)
spend <- function(n) sum(system.time(maps <<- draw(n))[1:2])
spend(1)
one <- spend(1)
report("seconds", (spend(count + 1) - one) / count)
report("changes", mean(sapply(maps, function(map) sum(lengths(map$maps) - 1))))
"""

SIMMAP_FILES = """
spend <- function(work) sum(system.time(work)[1:2]) / length(maps)
loadNamespace("phytools")
report("read", spend(maps <- phytools::read.simmap(path)))
report("write", spend(phytools::write.simmap(maps, paste0(path, ".out"), quiet = TRUE)))
"""


def inputs(name):
    import phylo_ppl as pp

    tree, trait = getattr(pp.datasets, name)()
    return tree, trait, np.array(CASES[name][0]) / 1000


def draw(tree, trait, rates, num_maps):
    import numpyro

    import phylo_ppl as pp

    def model(tree, data):
        chain = pp.PhyloCTMC(tree, data["rates"], classes=len(rates) // 2)
        numpyro.sample("trait", chain, obs=data["trait"].tips(tree))

    data = {"trait": trait, "rates": rates}
    return pp.stochastic_maps(model, {}, tree, data, num_maps=num_maps, seed=1, progress_bar=False)


def summarise(maps):
    return {
        "changes": maps.changes(),
        "dwell_times": maps.dwell_times(),
        "changes_through_time": maps.changes_through_time().mean(["chain", "draw"]),
        "node_states": maps.node_states(),
        "change_probability": maps.change_probability(),
        "state_probabilities": maps.state_probabilities(),
        "most_probable_history": maps.most_probable_history(),
        "change_table": maps.change_table(),
    }


def time_our_maps(name):
    arguments = *inputs(name), CASES[name][1]
    first, again = (measure(draw, *arguments) for _ in range(2))
    size = again.result.num_maps
    return first.cpu / size, again.cpu / size, len(again.result.events.node) / size


def phytools():
    for name, (_, size, peer_size) in CASES.items():
        cold, warm, changes = from_cold(time_our_maps, name)
        tree, trait, rates = inputs(name)
        tips = np.tile(trait.tips(tree), len(rates) // 2)
        given = {"newick": tree.to_newick(), "taxa": tree.tip_names, "tips": tips, "rates": rates}
        peer = run_r(MAKE_SIMMAP, **given, count=peer_size)
        print(
            f"{name}, CPU ms a map: phytools {1e3 * peer['seconds']:.1f}; "
            f"ours {1e3 * warm:.3f} ({peer['seconds'] / warm:,.0f}x), and {1e3 * cold:.3f} "
            f"({peer['seconds'] / cold:,.0f}x) with compilation spread over {size:,} maps. "
            f"Changes a map: {peer['changes']:.1f} and {changes:.1f}"
        )


def files():
    import phylo_ppl as pp

    maps = draw(*inputs("primates"), 200)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "maps.nex")
        ours = {
            "write": measure(pp.write_simmap, maps, path),
            "read": measure(pp.read_simmap, path),
        }
        peer = run_r(SIMMAP_FILES, path=path)
    for task, cost in ours.items():
        each = cost.cpu / maps.num_maps
        print(
            f"{task} SIMMAP, CPU ms a primate map: phytools {1e3 * peer[task]:.1f}; "
            f"ours {1e3 * each:.2f} ({peer[task] / each:.0f}x)"
        )


def run_analysis(folder):
    """The RevBayes hidden-rates tutorial with its priors, and all that it writes."""
    laps = {"start": time.perf_counter()}
    import numpyro.distributions as dist

    import phylo_ppl as pp

    tree, trait = pp.datasets.primates()
    laps["import and read"] = time.perf_counter()
    rates = ["rate_gain_median", "rate_loss_median", "switch_slow_fast", "switch_fast_slow"]
    priors = dict.fromkeys(rates, dist.Exponential(tree.length / 10))
    priors |= dict.fromkeys(["rate_gain_sd", "rate_loss_sd"], dist.Exponential(1 / 0.587405))
    model = pp.models.hidden_rates(priors=priors)
    idata = pp.fit(model, tree, trait, num_samples=2500, seed=1, progress_bar=False)
    laps["fit"] = time.perf_counter()
    states = pp.ancestral_states(model, idata, progress_bar=False)
    laps["ancestral states"] = time.perf_counter()
    maps = pp.stochastic_maps(model, idata, seed=2, progress_bar=False)
    laps[f"{maps.num_maps:,} maps"] = time.perf_counter()
    summaries = summarise(maps)
    laps["summaries"] = time.perf_counter()
    pp.save(idata, Path(folder, "fit.nc"), maps=maps)
    pp.write_simmap(maps, Path(folder, "maps.nex"), progress_bar=False)
    pp.write_map_summary(maps, Path(folder, "states.tre"), Path(folder, "posterior.tre"))
    pp.write_annotated_tree(maps, Path(folder, "annotated.nex"), states)
    for name, summary in summaries.items():
        pp.write_csv(summary, Path(folder, f"{name}.csv"))
    laps["exports"] = time.perf_counter()
    steps = dict(zip(list(laps)[1:], np.diff(list(laps.values())), strict=True))
    means = {n: summaries[n].mean(["chain", "draw"]).values for n in ("changes", "dwell_times")}
    return steps, time.process_time(), peak_megabytes(), means


def analysis():
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        steps, cpu, megabytes, means = from_cold(run_analysis, folder)
        wall = time.perf_counter() - began
    print(f"primate analysis, cold: {wall:.1f} s wall, {cpu:.1f} s CPU, {megabytes:.0f} MB")
    print("  " + ", ".join(f"{name} {seconds:.1f} s" for name, seconds in steps.items()))
    for name, values in means.items():
        print(f"  mean {name}: {values.round(2).tolist()}")


def squamate_peak():
    summarise(draw(*inputs("squamates"), 1000))
    return peak_megabytes()


def memory():
    print(f"1,000 squamate maps with all summaries: {from_cold(squamate_peak):.0f} MB at the peak")


def from_cold(function, *arguments):
    """Run in a new process that has nothing compiled."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        try:
            return in_new_process(function, *arguments)
        finally:
            del os.environ["JAX_COMPILATION_CACHE_DIR"]


if __name__ == "__main__":
    benchmarks = {function.__name__: function for function in (phytools, files, analysis, memory)}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
