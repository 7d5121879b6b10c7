"""Likelihoods of published matrices on made-up trees.

The values are from plain pruning in double precision, confirmed by MrBayes 3.2.7 (corrections over
all taxa), RevBayes 1.4.0 (over the scored taxa) and phangorn 2.12.1.
"""

import tomllib
from pathlib import Path

import numpy as np
import pytest

import phylo_ppl as pp

REFERENCE = tomllib.loads(Path(__file__).with_name("matrices.toml").read_text())


def classes(case):
    return pp.rates.gamma_classes(case["shape"], 4) if "shape" in case else None


@pytest.mark.parametrize("name", REFERENCE["morphology"])
def test_morphology(name, data_dir):
    case, source = REFERENCE["morphology"][name], REFERENCE[name.split("_")[0]]
    tree = pp.Tree.from_newick(source["tree"])
    data = pp.read_characters(data_dir / source["file"])
    ordered = case.get("ordered", [])
    data = data.with_ordered([number - 1 for number in ordered])
    data = data[[n for n in range(source["characters"]) if n + 1 not in source["left_out"]]]
    options = {key: case[key] for key in ("frequencies", "concentration") if key in case}
    options |= {"rate_classes": classes(case)}
    for kind in {"all", "over_all_taxa", "over_scored_taxa"} & case.keys():
        coding = "all" if kind == "all" else case["coding"]
        kept = data.drop_contradicting(coding)
        assert len(data) - len(kept) == (4 if coding == "informative" else 0)
        scored = True if kind == "over_all_taxa" else None
        chain = pp.Morphology(tree, kept, coding=coding, scored=scored, **options)
        assert np.sum(chain.log_prob(kept.tips(tree))) == pytest.approx(case[kind], abs=1e-8)


@pytest.mark.parametrize("name", REFERENCE["dna"])
def test_dna(name, data_dir):
    case = REFERENCE["dna"][name]
    tree = pp.read_tree(data_dir / "primates23/primates.tree").rescale(case["clock_rate"])
    data = pp.read_characters(data_dir / "primates23/primates_cytb.nex")
    rates = getattr(pp.rates, name)(case["exchange"], case["frequencies"])
    logs = pp.PhyloMatrix(tree, rates, rate_classes=classes(case)).log_prob(data.tips(tree))
    assert np.sum(logs) == pytest.approx(case["all"], abs=1e-7)
