import dendropy
import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings

from phylo_ppl.data import Characters, DataError, Kind, MatchError, Tree
from tests.data.strategies import characters

TREE = Tree.from_newick("((A:1,B:1):1,C:2);")
TABLE = pd.DataFrame({"diet": ["c", "a&b", None], "tail": [1, 0, 1]}, index=["C", "A", "B"])


def column(*cells, **options):
    return Characters.from_dict({f"t{row}": cell for row, cell in enumerate(cells)}, **options)


def test_tips_are_in_tree_order_and_padded():
    data = Characters.from_pandas(TABLE)
    assert (data.taxa, data.names) == (("C", "A", "B"), ("diet", "tail"))
    assert data.states_by_character == (("a", "b", "c"), ("0", "1"))
    assert data.states == ("0", "1", "2")
    assert data.tips(TREE).dtype == np.float64
    assert data.tips(TREE).tolist() == [
        [[1, 1, 0], [1, 1, 1], [0, 0, 1]],
        [[1, 0, 0], [0, 1, 0], [0, 1, 0]],
    ]
    assert data["tail"].tips(TREE).tolist() == [[1, 0], [0, 1], [0, 1]]
    assert not data.likelihoods.flags.writeable
    assert repr(data).splitlines()[1] == "  diet: a (0), b (0), c (1); 1 polymorphic; 1 missing"


def test_selection():
    data = Characters.from_pandas(TABLE)
    assert data["tail"] == data[1] == data[-1] == data[1:] == data[["tail"]] == list(data)[1]
    assert data[[1, "diet"]].names == ("tail", "diet")
    for key, message in [("tails", "Did you mean 'tail'"), (2, "2 characters"), ([], "no char")]:
        with pytest.raises(DataError, match=message):
            data[key]


def test_traced_data_share_a_compilation_and_aligned_data_need_no_gather():
    traces = []

    @jax.jit
    def tips(tree, data):
        traces.append(None)
        return data["trait"].tips(tree)

    for states in ["xyx", "yyx"]:
        data = Characters.from_dict(dict(zip("CBA", states, strict=True)))
        assert np.array_equal(tips(TREE, data), data.tips(TREE))
    assert len(traces) == 1
    aligned = Characters.from_tips(TREE, data.tips(TREE))
    operations = jax.make_jaxpr(Characters.tips)(aligned, TREE).eqns
    assert {operation.primitive.name for operation in operations} <= {"reshape", "squeeze"}
    with pytest.raises(MatchError, match="1 tip has no data: 'C'"):
        tips(TREE, Characters.from_dict({"A": 0, "B": 1}))


@pytest.mark.parametrize(
    ("cell", "kind", "row"),
    [
        *[(cell, Kind.OBSERVED, [0, 1, 0]) for cell in (1, 1.0, "1.0", "1E+00", " 1 ", "1&1")],
        *[(cell, Kind.POLYMORPHIC, [1, 1, 0]) for cell in ("0&1", "1 & 0", "0+1", "(01)", "(0 1)")],
        *[(cell, Kind.UNCERTAIN, [1, 0, 1]) for cell in ("0/2", "0|2", "{02}", "{0,2}", {0, 2})],
        *[(cell, Kind.MISSING, [1, 1, 1]) for cell in ("?", "NA", "n/a", "", None, np.nan)],
        ("-", Kind.GAP, [1, 1, 1]),
    ],
)
def test_cells(cell, kind, row):
    data = column(cell, 0, 1, 2)
    assert (data.kinds[0, 0], data.likelihoods[0, 0].tolist()) == (kind, row)


@pytest.mark.parametrize(
    ("cells", "states"),
    [
        ([10, 2, 1], ("1", "2", "10")),
        ([1, 1], ("0", "1")),
        ([True, None], ("False", "True")),
        (["1,0", "0,0"], ("0", "1")),
        (["none", "Some", "all"], ("all", "none", "Some")),
        (["fore\N{COMBINING CIRCUMFLEX ACCENT}t", "forêt", "mer"], ("forêt", "mer")),
    ],
)
def test_inferred_states(cells, states):
    assert column(*cells).states == states


@pytest.mark.parametrize(
    ("cells", "message", "remedy", "states"),
    [
        (["egg", "Egg", "egg", "live"], "letter case", {"states": ["egg", "live"]}, 2),
        (["a", "A"], "letter case", {"states": ["a", "A"]}, 2),
        (["egg", "egg.", "live"], "punctuation", {"states": ["egg", "live"]}, 2),
        ([0, 1, 1, "x"], "unlike the other states", {"missing": "x"}, 2),
        ([0, 1, 1, "01"], "unlike the other states", {"states": [0, 1, "01"]}, 3),
        (["egg", "unknown", "live"], "may or may not", {"missing": ["unknown"]}, 2),
        (["+", "-", "+"], "may or may not", {"states": ["-", "+"]}, 2),
        (["NA", "SA", "EU"], "may or may not", {"states": ["NA", "SA", "EU"]}, 3),
        (["red", "black/white"], "one state or several", {"states": ["red", "black/white"]}, 2),
        (["red", "blue", "red?"], "made of other states", {"states": ["red", "blue", "red?"]}, 3),
        ([0.5, 1.5], "measurement", {"states": [0.5, 1.5]}, 2),
    ],
)
def test_ambiguous_cells_name_the_keyword_that_settles_them(cells, message, remedy, states):
    with pytest.raises(DataError, match=f"{message}.*{next(iter(remedy))}="):
        column(*cells)
    assert column(*cells, **remedy).num_states == states


def test_declared_states():
    data = column("b", None, states=["c", "b", "a"])
    assert data.likelihoods.tolist() == [[[0, 1, 0], [1, 1, 1]]]
    assert data.unused_states == (("c", "a"),)
    assert data.drop_unused_states().with_states(["c", "b", "a"]) == data
    with pytest.raises(DataError, match="'t0' has 'z', which is not among the declared"):
        column("z", states=["a", "b"])
    with pytest.raises(DataError, match="leaves out 'b', which 't0' has"):
        data.with_states(["a", "c"])
    with pytest.raises(DataError, match="distinct names"):
        data.with_states(["b", "b"])


def test_categories_declare_states():
    sizes = pd.Series(pd.Categorical(["big", None], ["small", "big"]), index=["A", "B"])
    assert Characters.from_pandas(sizes).likelihoods.tolist() == [[[0, 1], [1, 1]]]
    with pytest.raises(DataError, match="set_index"):
        Characters.from_pandas(sizes.reset_index())


def test_renaming_can_merge_states():
    merged = column(0, 1, 2, "1&2", "0/1").rename_states({0: "no", 1: "yes", 2: "yes"})
    assert merged == column("no", "yes", "yes", "yes", "no/yes")
    with pytest.raises(DataError, match="no state named '3'"):
        column(0, 1).rename_states({3: "many"})


def test_from_tips():
    tips = [[0, 1, 0], [1, 1, 1], [0.2, 0.8, 0]]
    data = Characters.from_tips(TREE, tips, states=["a", "b", "c"])
    assert data.tips(TREE).tolist() == tips
    assert data.kinds.tolist() == [[Kind.OBSERVED, Kind.MISSING, Kind.UNCERTAIN]]
    assert Characters.from_tips(TREE, [tips, tips]).names == ("1", "2")
    with pytest.raises(DataError, match="row of 'B'"):
        Characters.from_tips(TREE, [[1, 0], [0, 0], [0, 1]])
    with pytest.raises(DataError, match=r"shape \(2, 2\)"):
        Characters.from_tips(TREE, np.eye(2))


def test_from_dendropy():
    text = (
        "#NEXUS\nbegin data; dimensions ntax=2 nchar=3; format datatype=standard gap=-;"
        "matrix A 0(01)? B {12}-1; end;"
    )
    data = Characters.from_dendropy(dendropy.StandardCharacterMatrix.get(data=text, schema="nexus"))
    assert data.states == ("0", "1", "2")
    assert data.to_pandas().fillna("?").values.tolist() == [["0", "0&1", "?"], ["1/2", "-", "1"]]


def test_pandas_round_trip():
    data = Characters.from_pandas(TABLE)
    assert Characters.from_pandas(data.to_pandas()) == data


@settings(max_examples=15)
@given(characters())
def test_netcdf_round_trip(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "characters.nc"
    data.to_xarray().to_netcdf(path, engine="h5netcdf")
    assert Characters.from_xarray(xr.load_dataset(path, engine="h5netcdf")) == data
