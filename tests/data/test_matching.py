import numpy as np
import pandas as pd
import pytest

from phylo_ppl.data import Characters, DataError, Kind, MatchError, Tree, match

TREE = Tree.from_newick("((Homo_sapiens:1,Pan_paniscus:1):1,Gorilla_gorilla:2);")
PARTIAL = {"Pan paniscus": 1, "homo sapiens": 0, "Gorila_gorilla": 1, "Pongo": 0}


@pytest.mark.parametrize("build", [Characters.from_dict, pd.Series])
def test_the_error_counts_both_sides_with_near_matches_and_remedies(build):
    with pytest.raises(MatchError) as error:
        match(TREE, build(PARTIAL))
    for part in [
        "they share 2",
        "1 tip has no data: 'Gorilla_gorilla'",
        "2 taxa are not in the tree: 'Gorila_gorilla', 'Pongo'",
        "'Gorilla_gorilla' ~ 'Gorila_gorilla'",
        "'prune'",
        "'missing'",
    ]:
        assert part in str(error.value)


def test_prune():
    tree, data = match(TREE, Characters.from_dict(PARTIAL), unmatched="prune")
    assert tree == Tree.from_newick("(Homo_sapiens:1,Pan_paniscus:1);")
    assert data == Characters.from_dict({"Homo_sapiens": 0, "Pan_paniscus": 1})


def test_missing_fills_only_the_states_that_a_character_has():
    table = pd.DataFrame({"two": PARTIAL, "three": PARTIAL | {"Pongo": 2}})
    tree, data = match(TREE, Characters.from_pandas(table), unmatched="missing")
    assert (tree, data.taxa) == (TREE, TREE.tip_names)
    assert data.tips(tree)[:, 0].tolist() == [[1, 1, 0], [1, 1, 1]]
    assert data.kinds[:, 0].tolist() == [Kind.MISSING] * 2


def test_pandas_objects_keep_their_type():
    series = pd.Series(PARTIAL, name="mass")
    expected = pd.Series([np.nan, 0, 1], index=list(TREE.tip_names), name="mass")
    pd.testing.assert_series_equal(match(TREE, series, "missing")[1], expected)
    pd.testing.assert_frame_equal(match(TREE, series.to_frame(), "missing")[1], expected.to_frame())


def test_a_spelling_that_fits_two_tips_matches_neither():
    tree = Tree.from_newick("(a_b:1,A_b:1);")
    assert match(tree, pd.Series({"a_b": 0, "A_b": 1}))[1].tolist() == [1, 0]
    with pytest.raises(MatchError, match="not in the tree: 'a b'"):
        match(tree, pd.Series({"a b": 0, "A_b": 1}))


@pytest.mark.parametrize("build", [Characters.from_dict, pd.Series])
def test_rows_for_one_tip_must_agree(build):
    assert match(TREE, build(PARTIAL | {"Homo_sapiens": 0}), "prune")[0].num_tips == 2
    with pytest.raises(DataError, match=r"'homo sapiens' \('Homo_sapiens'\) has two rows"):
        match(TREE, build(PARTIAL | {"Homo_sapiens": 1}), "prune")


def test_repeated_rows_of_a_table_must_agree():
    assert Characters.from_pandas(pd.Series([0, 0, 1], index=["A", "A", "B"])).taxa == ("A", "B")
    with pytest.raises(DataError, match="'A' has two rows"):
        Characters.from_pandas(pd.Series([0, 1], index=["A", "A"]))


def test_nothing_in_common_is_never_all_missing():
    with pytest.raises(MatchError, match="no name in common"):
        match(TREE, pd.Series([1.0, 2.0]), unmatched="missing")


def test_bad_arguments():
    with pytest.raises(DataError, match="unmatched='drop'"):
        match(TREE, pd.Series(PARTIAL), unmatched="drop")
    with pytest.raises(TypeError, match="not dict"):
        match(TREE, PARTIAL)
