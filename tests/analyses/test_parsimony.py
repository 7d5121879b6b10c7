import itertools

import numpy as np
import pytest

import phylo_ppl as pp
from tests.oracles import awkward_tree

STEPS = abs(np.subtract.outer(range(3), range(3)))
ONE_WAY = np.array([[0, 0.1, 0.3], [np.inf, 0, 0.2], [np.inf, np.inf, 0]])


def random_sets(rng, shape):
    certain = np.eye(3)[rng.integers(3, size=shape)]
    return np.maximum(certain, rng.random(certain.shape) < 0.15)


@pytest.mark.parametrize(
    ("costs", "matrix"), [("fitch", np.minimum(STEPS, 1)), ("wagner", STEPS), (ONE_WAY, ONE_WAY)]
)
def test_against_every_history(costs, matrix):
    rng = np.random.default_rng(1)
    histories = np.array(list(itertools.product(range(3), repeat=9)))
    for _ in range(10):
        tree, tips = awkward_tree(rng), random_sets(rng, (4, 5))
        data = pp.Characters.from_tips(tree, tips)
        late, early = (pp.parsimony(tree, data, costs=costs, changes=c) for c in ("late", "early"))
        totals = matrix[histories[:, tree.parent[:-1]], histories[:, :-1]].sum(1)
        for character, rows in enumerate(tips):
            own = np.where(rows[range(5), histories[:, :5]].all(1), totals, np.inf)
            cheapest = histories[own <= own.min() + 1e-9]
            assert late.score[character] == pytest.approx(own.min())
            np.testing.assert_array_equal(late.is_optimal[character], np.eye(3)[cheapest].any(0))
            for found in (late, early):
                assert found.history[character].values.tolist() in cheapest.tolist()
                counts = found.changes[character].values
                assert counts[counts > 0] @ matrix[counts > 0] == pytest.approx(own.min())
        np.testing.assert_allclose(pp.parsimony_score(tree, data, costs=costs), late.score)


@pytest.mark.parametrize("num_tips", [255, 256, 700])
def test_a_star_costs_the_tips_outside_its_commonest_state(num_tips):
    tree = pp.Tree.from_newick(f"({','.join(f't{tip}' for tip in range(num_tips))});")
    states = np.array([np.zeros(num_tips, int), np.arange(num_tips) < 3])
    data = pp.Characters.from_tips(tree, np.eye(2)[states])
    assert pp.parsimony_score(tree, data).values.tolist() == [0, 3]


def test_ties_put_changes_late_or_early():
    tree = pp.Tree.from_newick("((((A,B),C),D),E);")
    trait = pp.Characters.from_dict({"A": 0, "B": 1, "C": 1, "D": 0, "E": 0})
    assert pp.parsimony(tree, trait).changes.values.tolist() == [[0, 2], [0, 0]]
    assert pp.parsimony(tree, trait, changes="early").changes.values.tolist() == [[0, 1], [1, 0]]


def test_declared_order_and_blocks(tmp_path, monkeypatch):
    path = tmp_path / "ordered.nex"
    path.write_text(
        '#NEXUS\nbegin data; dimensions ntax=3 nchar=4; format symbols="012";\n'
        "matrix\nA 0000\nB 2220\nC 2221\n;end;\n"
        "begin assumptions; typeset *types = ord: 2; end;"
    )
    monkeypatch.setitem(pp.parsimony.__globals__, "_ENTRIES_A_BLOCK", 30)
    scores = pp.parsimony_score(pp.Tree.from_newick("((A,B),C);"), pp.read_characters(path))
    assert scores.values.tolist() == [1, 2, 1, 1]


def test_no_common_mechanism_is_the_best_over_branch_lengths():
    rng = np.random.default_rng(2)
    ends = np.c_[list(itertools.product([0, 1e3], repeat=8)), np.zeros(256)]
    lengths = np.r_[ends, rng.exponential(size=(100, 9))]
    for _ in range(5):
        tree = awkward_tree(rng, zero_share=0)
        tips = random_sets(rng, (6, 5))
        tips[0] = 1
        logs = pp.Mk(tree, 1.0, 3, branch_rates=lengths[:, None] * 100).log_prob(tips)
        found = pp.no_common_mechanism(tree, pp.Characters.from_tips(tree, tips))
        np.testing.assert_allclose(found, np.max(logs, axis=0), atol=1e-9)


def test_bad_costs():
    tree, trait = pp.Tree.from_newick("(A,B);"), pp.Characters.from_dict({"A": 0, "B": 1})
    with pytest.raises(pp.DataError, match="2 x 2 matrix"):
        pp.parsimony_score(tree, trait, costs=STEPS)
    with pytest.raises(pp.DataError, match="finite cost"):
        pp.parsimony(tree, trait, costs=[[0, np.inf], [np.inf, 0]])


def test_scores_of_phangorn(data_dir):
    """The expected scores are from phangorn 2.12.1."""
    tree = pp.read_tree(data_dir / "primates/primates_tree.nex")
    expected = {"solitariness": 8, "activity_period": 4, "terrestrially": 16, "habitat": 10}
    for name, score in (expected | {"males": 30, "mating_system": 28, "diet": 38}).items():
        trait = pp.read_characters(data_dir / f"primates/primates_{name}.nex")
        assert pp.parsimony_score(tree, trait) == score
    tree = pp.read_tree(data_dir / "squamates/pyron_Scaledtree.tre")
    for name, score in {"PyronParityData": 116, "squamatareprod": 123}.items():
        trait = pp.read_characters(data_dir / f"squamates/{name}.csv")
        assert pp.parsimony_score(*pp.match(tree, trait, unmatched="prune")) == score
    tree, trait = pp.match(tree, trait, unmatched="prune")
    certain = pp.read_characters(data_dir / "squamates/PyronParityData.csv")
    assert pp.parsimony_score(*pp.match(tree, certain, unmatched="missing")) == 116
