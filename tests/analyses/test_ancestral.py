"""Ancestral states and rate matrices of users' models, from given draws."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr

import phylo_ppl as pp
from tests import oracles

TREE = pp.Tree.from_newick("((A:1,B:0.5,C:2):1,(D:1):1);")
TRAIT = pp.Characters.from_dict({"D": "red", "A": "red", "B": "blue", "C": "?"})
TIPS = TRAIT.tips(TREE)
DRAWS = {"rate": np.random.default_rng(0).lognormal(-1, 1, (2, 130))}


def matrix(rate):
    return pp.rates.hidden(pp.rates.ladder(rate * np.array([1, 5]), 0.3, 2), 0.2)


def hidden(tree, trait):
    rate = numpyro.sample("rate", dist.Exponential())
    chain = pp.PhyloCTMC(tree, matrix(rate), classes=["slow", "fast"])
    numpyro.sample("colour", chain, obs=trait.tips(tree))


def equal_rates(rate, tips):
    return oracles.enumerated(TREE, pp.rates.equal(rate, 2), tips, [0.5, 0.5])[1]


def test_marginals_are_exact_at_each_draw_and_then_averaged():
    expected = [
        oracles.enumerated(TREE, matrix(rate), np.c_[TIPS, TIPS], np.ones(4) / 4)[1]
        for rate in DRAWS["rate"].ravel()
    ]
    each = pp.ancestral_states(hidden, DRAWS, TREE, TRAIT, per_draw=True)
    assert each.dims == ("chain", "draw", "node", "state")
    np.testing.assert_allclose(each, np.reshape(expected, each.shape), atol=1e-12)

    mean = pp.ancestral_states(hidden, DRAWS, TREE, TRAIT)
    xr.testing.assert_allclose(mean, each.mean(["chain", "draw"]))
    assert list(mean.state.values) == ["blue (slow)", "red (slow)", "blue (fast)", "red (fast)"]

    summed = pp.ancestral_states(hidden, DRAWS, TREE, TRAIT, hidden="sum")
    np.testing.assert_allclose(summed, mean.groupby("observed_state").sum())
    assert summed.sel(node=TREE.tip_index("A"), state="red") == pytest.approx(1)
    assert 0.1 < summed.sel(node=TREE.tip_index("C"), state="red") < 0.9

    some = pp.ancestral_states(hidden, DRAWS, TREE, TRAIT, per_draw=True, num_draws=20)
    xr.testing.assert_identical(some, each.isel(draw=slice(None, None, 13)))


def test_rate_matrix():
    found = pp.rate_matrix(hidden, DRAWS, TREE, TRAIT)
    gain = found.sel(from_state="blue (fast)", to_state="red (fast)")
    np.testing.assert_allclose(gain, 5 * DRAWS["rate"])
    np.testing.assert_allclose(found[1, 7], matrix(DRAWS["rate"][1, 7]))


def test_sites_under_plate_mask_and_to_event_are_found():
    tips = np.array([TIPS, TIPS[::-1], TIPS])

    def model(tree, tips):
        with numpyro.plate("character", 3):
            chain = pp.Mk(tree, numpyro.sample("rate", dist.Exponential()), 2, states="xy")
            numpyro.sample("masked", chain.mask(np.array([True, True, False])), obs=tips)
        numpyro.sample("joint", chain.to_event(1), obs=tips)

    rates = np.array([0.1, 0.5, 2])
    with pytest.raises(pp.DataError, match=r"'masked'.*'joint'.*site="):
        pp.ancestral_states(model, {"rate": rates}, TREE, tips)
    for site, last in [("masked", np.ones((4, 2))), ("joint", TIPS)]:
        found = pp.ancestral_states(model, {"rate": rates}, TREE, tips, site=site)
        assert (found.dims, list(found.state.values)) == (
            ("character", "node", "state"),
            ["x", "y"],
        )
        expected = list(map(equal_rates, rates, [*tips[:2], last]))
        np.testing.assert_allclose(found, expected, atol=1e-12)


def test_a_changed_variable_is_not_hidden_by_compiled_code():
    def model(tree, trait):
        numpyro.sample("trait", pp.Mk(tree, rate, 2), obs=trait.tips(tree))

    for rate in (0.1, 0.7):
        found = pp.ancestral_states(model, {}, TREE, TRAIT)
        np.testing.assert_allclose(found, equal_rates(rate, TIPS), atol=1e-12)


@pytest.mark.parametrize(
    ("draws", "options", "message"),
    [
        ({"speed": 1.0}, {}, "no values for the model's site 'rate'"),
        ({"rate": np.ones((2, 2, 2))}, {}, "have shape"),
        ({"rate": -1.0}, {}, r"rates\[0, 1\] is -1"),
        (DRAWS, {"site": "color"}, "colour"),
        (DRAWS, {"hidden": "hide"}, "sum"),
        (DRAWS, {"tree": None}, "Pass tree= and data="),
    ],
)
def test_bad_input(draws, options, message):
    with pytest.raises(pp.DataError, match=message):
        pp.ancestral_states(hidden, draws, **{"tree": TREE, "data": TRAIT} | options)
