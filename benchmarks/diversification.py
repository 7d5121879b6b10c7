"""Time the likelihoods of SSE and BirthDeath, beside castor's in the same run.

    python benchmarks/diversification.py [--large]

Ours are timed as jitted calls from Python, with the tree as an argument; the skyline also inside a
compiled loop, as a sampler calls it. castor's is its inner C++ function at its default accuracy,
without the set-up of `fit_musse`.
"""

import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from harness import measure, run_r, seconds_a_call, seconds_in_loop

import phylo_ppl as pp

TREEPAR_SECONDS = 0.026  # A stated baseline from a like machine; TreePar is not run here.

CASTOR = """
suppressMessages(library(castor))
tree <- read_tree(file = path)
k <- length(speciation)
q <- matrix(rates, k, byrow = TRUE)
diag(q) <- -rowSums(q)
priors <- matrix(tips, ncol = k, byrow = TRUE)[match(tree$tip.label, names), ]
keep <- quote(assign("arguments", as.list(environment()), envir = .GlobalEnv))
invisible(trace("get_MuSSE_loglikelihood_CPP", keep, where = asNamespace("castor"), print = FALSE))
try(fit_musse(tree, k, tip_priors = priors, sampling_fractions = fraction, transition_matrix = q,
    birth_rates = speciation, death_rates = extinction, root_prior = "flat",
    root_conditioning = "none", verbose = FALSE), silent = TRUE)
untrace("get_MuSSE_loglikelihood_CPP", where = asNamespace("castor"))
arguments$include_warnings <- FALSE
arguments$initial_D_per_tip <- as.vector(t(priors) * fraction)
call <- function() do.call(castor:::get_MuSSE_loglikelihood_CPP, arguments)
report("value", call()$loglikelihood)
report("seconds", seconds_a_call(call))
"""

BISSE = [0.065, 0.12], [0.005, 0.05], [[0, 0.0008], [0.006, 0]], [0.47, 0.63]
HISSE = (
    [0.04, 0.05, 0.14, 0.2],
    [0.005, 0.01, 0.03, 0.06],
    [[0, 0.0002, 0.006, 0], [0.0001, 0, 0, 0.006], [0.03, 0, 0, 0.008], [0, 0.03, 0.004, 0]],
    [0.47, 0.63, 0.47, 0.63],
)


def castor(tree, tips, parameters):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tree.nwk"
        newick = tree.make_ultrametric().to_newick()
        path.write_text(newick[newick.index("(") :])  # castor cannot read a leading [&R].
        named = dict(
            zip(["speciation", "extinction", "rates", "fraction"], parameters, strict=True)
        )
        return run_r(CASTOR, path=path, names=tree.tip_names, tips=tips, **named)


def time_sse(name, tree, trait, parameters):
    def log_likelihood(parameters, tree, tips):
        *rates, fraction = parameters
        return pp.SSE(tree, *rates, sampling_fraction=fraction, condition=None).log_prob(tips)

    parameters = [np.array(array) for array in parameters]
    tips = np.tile(trait.tips(tree), len(parameters[0]) // 2)
    arguments = jax.device_put((parameters, tree, tips))
    value, gradient = jax.jit(log_likelihood), jax.jit(jax.value_and_grad(log_likelihood))
    first = [measure(function, *arguments) for function in (value, gradient)]
    peer = castor(tree, tips, parameters)
    error = peer["value"] - first[0].result
    print(f"{name}: castor {1e3 * peer['seconds']:.2f} ms, off by {error:.1e}")
    for label, function, cost in zip(
        ("value", "with gradient"), (value, gradient), first, strict=True
    ):
        seconds = seconds_a_call(function, *arguments)
        print(
            f"  {label}: {1e3 * seconds:.2f} ms, {peer['seconds'] / seconds:.1f}x castor's value; "
            f"first call {cost.cpu:.1f} s"
        )


def time_skyline():
    def log_likelihood(rates, shift_ages, tree, richness):
        law = pp.BirthDeath(tree, *rates, shift_ages=shift_ages, richness=richness)
        return law.log_prob(tree.branching_times)

    tree = pp.read_tree(pp.datasets.path("nymphalidae/mcc.tre"))
    table = pp.read_traits(pp.datasets.path("nymphalidae/supp_mat_03_richness.csv"))
    richness = pp.match(tree, table)[1]["n.taxa"].to_numpy(float)
    rates = np.array([[0.35, 0.12, 0.09], [0.25, 0.05, 0.11]])
    arguments = jax.device_put((rates, np.array([10.0, 45]), tree, richness))
    function = jax.jit(jax.value_and_grad(log_likelihood))
    print("Skyline with two shifts and its gradient, 398 genera, against TreePar's stated value:")
    for label, timer in [("from Python", seconds_a_call), ("in a loop", seconds_in_loop)]:
        seconds = timer(function, *arguments)
        print(f"  {label}: {1e3 * seconds:.3f} ms, {TREEPAR_SECONDS / seconds:.0f}x")


if __name__ == "__main__":
    time_skyline()
    time_sse("BiSSE, 3,951 squamates", *pp.datasets.squamates(), BISSE)
    time_sse("BiSSE, 233 primates", *pp.datasets.primates("activity_period"), BISSE)
    if "--large" in sys.argv:
        time_sse("HiSSE, 3,951 squamates", *pp.datasets.squamates(), HISSE)
        clade = pp.simulate_sse(*BISSE[:3], sampling_fraction=BISSE[3], num_tips=40_000, seed=1)
        time_sse("BiSSE, 40,000 simulated tips", clade.tree, clade.trait, BISSE)
