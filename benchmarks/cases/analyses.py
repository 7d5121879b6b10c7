"""Analyses without MCMC"""

import continuous
import figures
import maps
import numpy as np
import numpyro
from comparing import CASTOR, R_INPUTS
from comparing import in_r as with_tree
from harness import run_r

import phylo_ppl as pp
from cases import inputs
from cases.inputs import FAST, SLOW
from cases.peers import in_r
from cases.tasks import Task, table_of

QUIET = {"progress_bar": False}


def parsimony(shape, num_tips, num_states, count):
    tree = inputs.tree(shape, num_tips)
    data = inputs.characters(tree, num_states, count=count)
    setup = """
    codes <- matrix(as.character(codes), ncol = length(tree$tip.label), byrow = TRUE)
    data <- phangorn::phyDat(`rownames<-`(t(codes), tree$tip.label), "USER", unique(c(codes)))
    tree <- ape::reorder.phylo(tree, "postorder")
    """
    calls = {"phangorn": "phangorn::parsimony(tree, data)"}
    peers = in_r(calls, tree, setup, "found", codes=data.likelihoods.argmax(-1))
    yield Task("`parsimony_score`", lambda: pp.parsimony_score(tree, data), peers, np.sum)
    calls = {"castor": "lapply(codes, function(x) castor::asr_max_parsimony(tree, x, k))"}
    setup = "codes <- asplit(matrix(codes + 1, ncol = length(tree$tip.label), byrow = TRUE), 1)"
    value = 'sum(sapply(found, `[[`, "total_cost"))'
    peers = in_r(calls, tree, setup, value, codes=data.likelihoods.argmax(-1), k=num_states)
    yield Task("`parsimony`", lambda: pp.parsimony(tree, data), peers, lambda x: x.score.sum())


def regression(shape, num_tips):
    def fit():
        return pp.models.pgls(tree, table, "y ~ x", residuals="lambda").maximum_likelihood()

    tree = inputs.tree(shape, num_tips)
    table = inputs.measurements(tree)
    yield Task(
        "PGLS with lambda",
        fit,
        lambda: {"phylolm": continuous.phylolm(continuous.FIT, tree, table)},
        lambda best: best.log_likelihood,
    )
    calls = {
        "ape": "ape::pic(y, tree)",
        "castor": "castor::get_independent_contrasts(tree, y)$PICs",
    }
    y = table["y"]
    peers = in_r(calls, tree, value="sum(found^2)", y=y.to_numpy())
    yield Task(
        "`independent_contrasts`",
        lambda: pp.independent_contrasts(tree, y),
        peers,
        lambda contrasts: (contrasts["y"] ** 2).sum(),
    )
    call = """list(phytools::phylosig(tree, y, "lambda", test = TRUE),
        phytools::phylosig(tree, y, "K", test = TRUE))"""
    setup = 'names(y) <- tree$tip.label; loadNamespace("phytools")'
    peers = in_r({"phytools": call}, tree, setup, "found[[2]]$K", y=y.to_numpy())
    yield Task(
        "`phylogenetic_signal`",
        lambda: pp.phylogenetic_signal(tree, y, **QUIET),
        peers if num_tips < 1000 else None,  # phytools inverts a matrix of all the tips.
        lambda signal: signal["K"],
    )


def maximum(shape, num_tips, num_states):
    tree = inputs.tree(shape, num_tips)
    trait = inputs.characters(tree, num_states, 4 * SLOW)

    def castor():
        tips, sizes = trait.tips(tree), {"num_states": num_states, "num_starts": 3}
        peer = with_tree(R_INPUTS + CASTOR, tree, tips=tips, **sizes)
        rates = np.reshape(peer["rates"], (num_states, num_states))
        return {"castor": peer | {"value": float(pp.PhyloCTMC(tree, rates).log_prob(tips))}}

    yield Task(
        "`maximum_likelihood`, Mk, 3 starts",
        lambda: pp.maximum_likelihood(pp.models.mk(), tree, trait, num_starts=3, **QUIET),
        castor,
        lambda best: best.log_likelihood,
    )


def diversification(num_tips):
    bisse = [1.0, 2.0], 0.3, [[0, 0.2], [0.2, 0]]
    tree, trait, _ = pp.simulate_sse(*bisse, num_tips=num_tips, seed=1)
    call = """castor::fit_musse(tree, 2, tip_pstates = states, Ntrials = 1, root_prior = "flat",
        verbose = FALSE)"""
    yield Task(
        "`maximum_likelihood`, BiSSE, 1 start",
        lambda: pp.maximum_likelihood(pp.models.bisse(), tree, trait, num_starts=1, **QUIET),
        in_r({"castor": call}, tree, "set.seed(1)", states=trait.tips(tree).argmax(1) + 1),
    )
    yield Task("`skyline_search`, 2 shifts", lambda: pp.skyline_search(tree, 2))


def histories(shape, num_tips, num_states, speed, num_maps):
    def model(tree, trait):
        numpyro.sample("trait", pp.PhyloCTMC(tree, rates), obs=trait.tips(tree))

    def phytools():
        given = {"newick": tree.to_newick(), "taxa": tree.tip_names, "tips": trait.tips(tree)}
        return {"phytools": run_r(maps.MAKE_SIMMAP, **given, rates=rates, count=2) | {"amount": 1}}

    tree = inputs.tree(shape, num_tips)
    trait, rates = inputs.characters(tree, num_states, speed), inputs.rates(tree, num_states, speed)
    call = """castor::asr_mk_model(tree, states, k, transition_matrix = matrix(Q, k, byrow = TRUE),
        root_prior = "flat")"""
    given = {"states": trait.tips(tree).argmax(1) + 1, "Q": rates - np.diag(rates.sum(1))}
    states = yield Task(
        "`ancestral_states`, fixed rates",
        lambda: pp.ancestral_states(model, {}, tree, trait, **QUIET),
        in_r({"castor": call}, tree, k=num_states, **given),
    )
    drawn = yield Task(
        f"{num_maps:,} `stochastic_maps`",
        lambda: pp.stochastic_maps(model, {}, tree, trait, num_maps=num_maps, seed=1, **QUIET),
        phytools if num_tips < 1000 else None,  # Its time grows with the square of the tips.
        amount=lambda drawn: drawn.num_maps,
    )
    yield Task("All summaries of them", lambda: maps.summarise(drawn))
    plots = {
        "plot_maps": lambda **options: pp.plot_maps(drawn, **options),
        "plot_pies": lambda **options: pp.plot_pies(tree, states, **options),
    }
    for name, plot in plots.items() if num_states == 2 else ():

        def ape(name=name):
            return {"ape": {"seconds": figures.time_peers(drawn, states)[name]}}

        peers = ape if name == "plot_pies" and num_tips < 10_000 else None
        yield Task(f"`{name}` to PNG", lambda plot=plot: figures.draw(plot, "fan", "png"), peers)


CASES = table_of(
    {
        "parsimony-small": ("100 tips, 100 characters, 20 states", parsimony, "Yule", 100, 20, 100),
        "parsimony-large": (
            "40,000 tips, 50 characters, 4 states",
            parsimony,
            "Yule",
            40_000,
            4,
            50,
        ),
        "regression-small": ("100 tips, Yule", regression, "Yule", 100),
        "regression-large": ("40,000 tips, coalescent", regression, "coalescent", 40_000),
        "maximum-small": ("200 tips, Yule, 4 states", maximum, "Yule", 200, 4),
        "maximum-large": ("40,000 tips, bushy, 2 states", maximum, "bushy", 40_000, 2),
        "maximum-sse": ("500 tips, BiSSE", diversification, 500),
        "maps-small": ("200 tips, ladder, 2 states, fast", histories, "ladder", 200, 2, FAST, 1000),
        "maps-32": ("200 tips, Yule, 32 states", histories, "Yule", 200, 32, 4 * SLOW, 1000),
        "maps-large": ("40,000 tips, Yule, 2 states", histories, "Yule", 40_000, 2, SLOW, 100),
    }
)
