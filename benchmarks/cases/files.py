"""Files, trees and simulation"""

import tempfile
from pathlib import Path

import jax
import numpy as np
import reading
from harness import seconds_a_call

import phylo_ppl as pp
from cases import inputs
from cases.peers import in_r
from cases.tasks import Task, table_of


def one_tree(shape, num_tips):
    tree = inputs.tree(shape, num_tips)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tree.nwk")
        calls = {"castor": "castor::write_tree(tree, tempfile(), digits = 17)"}
        yield Task("`write_tree`", lambda: pp.write_tree(tree, path), in_r(calls, tree))
        calls = {
            "castor": "castor::read_tree(file = tree_file)",
            "ape": "ape::read.tree(tree_file)",
        }
        if shape == "ladder":
            del calls["ape"]  # It recurses.
        peers = in_r(calls, tree, value="sum(found$edge.length)")
        yield Task("`read_tree`", lambda: pp.read_tree(path), peers, lambda tree: tree.length)
    kept = tree.tip_names[::2]
    calls = {"castor": "castor::get_subtree_with_tips(tree, kept)$subtree"}
    peers = in_r(calls, tree, "kept <- tree$tip.label[c(TRUE, FALSE)]", "length(found$tip.label)")
    yield Task("`Tree.prune`", lambda: tree.prune(keep=kept), peers, lambda tree: tree.num_tips)


def tree_sample(num_trees, num_tips):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trees.nexus")
        path.write_text(reading.posterior_sample(num_trees, num_tips))

        def peers():
            dendropy = {"seconds": seconds_a_call(reading.load_reader("DendroPy"), path)}
            return in_r({"ape": "ape::read.nexus(path)"}, path=path)() | {"DendroPy": dendropy}

        trees = yield Task("`read_trees`", lambda: pp.read_trees(path), peers)
        setup = "trees <- ape::read.nexus(path)"
        peers = in_r({"phangorn": "phangorn::maxCladeCred(trees)"}, setup=setup, path=path)
        yield Task("`mcc_tree`", lambda: pp.mcc_tree(trees), peers)


def tables(num_tips):
    tree = inputs.tree("Yule", num_tips)
    table = inputs.measurements(tree)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "traits.csv")
        peers = in_r({"R": "read.csv(path, row.names = 1)"}, path=path)
        table.to_csv(path, index_label="taxon")
        yield Task("`read_traits`", lambda: pp.read_traits(path), peers)
        table.gt(0).astype(int).to_csv(path, index_label="taxon")
        data = yield Task("`read_characters`, CSV", lambda: pp.read_characters(path), peers)
    data = data.take_rows(np.arange(num_tips)[::-1], data.taxa[::-1])
    yield Task("`match`", lambda: pp.match(tree, data))


def alignment(num_tips, num_sites):
    tree = inputs.tree("Yule", num_tips)
    with tempfile.TemporaryDirectory() as folder:
        fasta, nexus = Path(folder, "genes.fasta"), Path(folder, "genes.nex")
        fasta.write_text(inputs.sequences(tree, inputs.SLOW, num_sites))
        peers = in_r({"phangorn": 'phangorn::read.phyDat(path, "fasta")'}, path=fasta)
        data = yield Task("`read_characters`, FASTA", lambda: pp.read_characters(fasta), peers)
        yield Task("`write_characters`, NEXUS", lambda: pp.write_characters(data, nexus))
        peers = in_r({"phangorn": 'phangorn::read.phyDat(path, "nexus")'}, path=nexus)
        yield Task("`read_characters`, NEXUS", lambda: pp.read_characters(nexus), peers)


def simulation(num_tips):
    def castor(call, **options):
        return in_r({"castor": f"castor::{call}"}, setup="set.seed(1)", **options)

    rates = "list(birth_rate_factor = 1, death_rate_factor = 0.5)"
    peers = castor(f"generate_random_tree({rates}, max_extant_tips = n)", n=num_tips)
    tree = yield Task(
        "`simulate_tree`", lambda: pp.simulate_tree(1.0, 0.5, num_tips=num_tips, seed=1), peers
    )
    rates = "list(birth_rates = 1:2, death_rates = 0.3, transition_matrix_A = 0.1 - 0.2 * diag(2))"
    peers = castor(f"simulate_dsse(2, parameters = {rates}, max_extant_tips = n)", n=num_tips)
    bisse = [1.0, 2.0], 0.3, [[0, 0.1], [0.1, 0]]
    yield Task("`simulate_sse`", lambda: pp.simulate_sse(*bisse, num_tips=num_tips, seed=1), peers)
    key, matrix = jax.random.key(1), inputs.rates(tree, 4)
    call = "simulate_mk_model(tree, matrix(Q, 4, byrow = TRUE), Nsimulations = 100)"
    peers = castor(call, tree=tree, Q=matrix - np.diag(matrix.sum(1)))
    yield Task("100 discrete traits", lambda: pp.PhyloCTMC(tree, matrix).sample(key, (100,)), peers)
    peers = castor("simulate_bm_model(tree, sigma = 1, Nsimulations = 100)", tree=tree)
    yield Task(
        "100 Brownian traits", lambda: pp.BrownianMotion(tree, 1.0, 0.0).sample(key, (100,)), peers
    )


CASES = table_of(
    {
        "tree-small": ("200 tips, Yule", one_tree, "Yule", 200),
        "tree-large": ("40,000 tips, coalescent", one_tree, "coalescent", 40_000),
        "tree-ladder": ("40,000 tips, ladder", one_tree, "ladder", 40_000),
        "tree-sample": ("500 trees of 200 tips", tree_sample, 500, 200),
        "tables": ("40,000 taxa, 2 columns", tables, 40_000),
        "alignment": ("500 taxa, 5,000 sites", alignment, 500, 5000),
        "simulation": ("40,000 tips", simulation, 40_000),
    }
)
