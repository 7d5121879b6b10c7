"""Likelihoods and gradients"""

import continuous
import diversification
import jax
import likelihood
import numpy as np
from numpyro.infer.util import potential_energy

import phylo_ppl as pp
from cases import inputs
from cases.inputs import FAST, SLOW
from cases.peers import in_r
from cases.tasks import Task, table_of


def value_and_gradient(name, function, arguments, peers=None, is_comparable=True):
    """Yield a jitted function, and the same with its gradient by the first argument."""
    arguments = jax.device_put(arguments)
    value, gradient = jax.jit(function), jax.jit(jax.value_and_grad(function))
    yield Task(name, lambda: value(*arguments), peers, float if is_comparable else None)
    yield Task("with gradient", lambda: gradient(*arguments))


def discrete(shape, num_tips, num_states, speed=SLOW, classes=1):
    def function(parameters, tree, tips):
        rates, lengths = parameters
        chain = pp.PhyloCTMC(tree.with_branch_lengths(lengths), rates, classes=classes)
        return chain.log_prob(tips)

    tree = inputs.tree(shape, num_tips)
    tips = inputs.characters(tree, num_states, speed).tips(tree)
    rates = inputs.rates(tree, num_states, speed)
    if classes > 1:
        by_class = np.geomspace(0.1, 3, classes)[:, None, None] * rates
        rates = pp.rates.hidden(by_class, rates.mean())
    yield from value_and_gradient(
        "`PhyloCTMC`",
        function,
        ((rates, tree.branch_lengths), tree, tips),
        lambda: {"castor": likelihood.castor(tree, rates, tips)},
    )


def sequences(num_tips, num_sites):
    def function(parameters, tree, tips):
        exchange, shape, lengths = parameters
        rates = pp.rates.reversible(pp.rates.symmetric(exchange, 4), np.full(4, 0.25))
        classes = pp.rates.gamma_classes(shape, 4)
        chain = pp.PhyloMatrix(tree.with_branch_lengths(lengths), rates, rate_classes=classes)
        return chain.log_prob(tips).sum()

    tree = inputs.tree("Yule", num_tips)
    codes = inputs.codes(tree, 4, count=num_sites)
    setup = """
    letters <- matrix(c("a", "c", "g", "t")[codes + 1], ncol = length(tree$tip.label), byrow = TRUE)
    data <- phangorn::phyDat(`rownames<-`(t(letters), tree$tip.label))
    tree <- ape::reorder.phylo(tree, "postorder")
    """
    call = "phangorn::pml(tree, data, k = 4, shape = 0.5)"
    peers = in_r({"phangorn": call}, tree, setup, "found$logLik", codes=codes)
    arguments = (np.ones(6), 0.5, tree.branch_lengths), tree, np.eye(4)[codes]
    yield from value_and_gradient("`PhyloMatrix`, GTR + gamma", function, arguments, peers)


def sse(shape, num_tips, num_states):
    def function(parameters, tree, tips):
        *rates, fraction = parameters
        return pp.SSE(tree, *rates, sampling_fraction=fraction, condition=None).log_prob(tips)

    tree = inputs.tree(shape, num_tips)
    tips = inputs.characters(tree, num_states).tips(tree)
    speciation = np.linspace(1, 2, num_states) * num_tips / tree.length
    parameters = (
        speciation,
        speciation / 3,
        inputs.rates(tree, num_states),
        np.full(num_states, 0.7),
    )
    yield from value_and_gradient(
        "`SSE`",
        function,
        (parameters, tree, tips),
        lambda: {"castor": diversification.castor(tree, tips, parameters)},
    )


def gaussian(shape, num_tips):
    def brownian(parameters, tree, values):
        return pp.BrownianMotion(tree, *parameters).log_prob(values)

    def ornstein_uhlenbeck(parameters, tree, values):
        return pp.OrnsteinUhlenbeck(tree, *parameters).log_prob(values)

    tree = inputs.tree(shape, num_tips)
    table = inputs.measurements(tree)
    arguments = tree, table["y"].to_numpy()
    yield from value_and_gradient(
        "`BrownianMotion`",
        brownian,
        (np.array([1.0, 0]), *arguments),
        lambda: {"phylolm": continuous.phylolm(continuous.LIKELIHOOD, tree, table)},
    )
    yield from value_and_gradient(
        "`OrnsteinUhlenbeck`", ornstein_uhlenbeck, (np.array([1.0, 0, 2]), *arguments)
    )


def tree_priors(num_tips):
    def skyline(rates, tree):
        return pp.BirthDeath(tree, *rates, shift_ages=[0.2, 0.5]).log_prob(tree.branching_times)

    def dating_prior(position, tree):
        def model():
            pp.node_ages(
                "ages", tree, lambda dated: pp.BirthDeath(dated, 9.0, 3.0), {"root": (1, 2)}
            )

        return potential_energy(model, (), {}, {"ages": position})

    tree, rates = inputs.tree("Yule", num_tips), np.array([[9.0, 8, 10], [3, 2, 4]])
    call = """castor::loglikelihood_hbd(tree, age_grid = c(0, 0.2, 0.2001, 0.5, 0.5001, 1.1),
        lambda = rep(rates[1:3], each = 2), mu = rep(rates[4:6], each = 2), rho0 = 1)"""
    peers = in_r({"castor": call}, tree, rates=rates)
    # The two leave out different constants.
    yield from value_and_gradient("`BirthDeath`, 2 shifts", skyline, (rates, tree), peers, False)
    yield from value_and_gradient("`node_ages`", dating_prior, (np.zeros(num_tips - 1), tree))


CASES = table_of(
    {
        "ctmc-small": ("100 tips, Yule, 3 states", discrete, "Yule", 100, 3),
        "ctmc-large": ("40,000 tips, coalescent, 2 states", discrete, "coalescent", 40_000, 2),
        "ctmc-ladder": ("40,000 tips, ladder, 4 states, fast", discrete, "ladder", 40_000, 4, FAST),
        "ctmc-hidden": ("40,000 tips, bushy, 2 x 4 states", discrete, "bushy", 40_000, 2, SLOW, 4),
        "ctmc-20": ("4,000 tips, coalescent, 20 states", discrete, "coalescent", 4000, 20),
        "ctmc-64": ("1,000 tips, Yule, 64 states", discrete, "Yule", 1000, 64),
        "ctmc-64-fast": ("200 tips, Yule, 64 states, fast", discrete, "Yule", 200, 64, FAST),
        "matrix-small": ("50 tips, 500 sites", sequences, 50, 500),
        "matrix-large": ("1,000 tips, 2,000 sites", sequences, 1000, 2000),
        "sse-small": ("200 tips, Yule, 6 states", sse, "Yule", 200, 6),
        "sse-large": ("40,000 tips, Yule, 2 states", sse, "Yule", 40_000, 2),
        "gaussian-small": ("100 tips, Yule", gaussian, "Yule", 100),
        "gaussian-large": ("40,000 tips, bushy", gaussian, "bushy", 40_000),
        "tree-priors": ("40,000 tips, Yule", tree_priors, 40_000),
    }
)
