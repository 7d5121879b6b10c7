import pickle

import dendropy
import jax
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

from phylo_ppl.data import DataError, Tree
from tests.data.strategies import everything_about, parent_arrays, trees

NEWICK = "((D:1,(C:0.5)x:0.5,B:1)95:2,A:3):0.25;"


def path_to_root(parent, node):
    path = [node]
    while parent[path[-1]] >= 0:
        path.append(int(parent[path[-1]]))
    return path


def test_arrays_of_a_worked_example():
    tree = Tree.from_newick(NEWICK)
    assert tree.tip_names == ("A", "B", "C", "D")
    assert tree.parent.tolist() == [6, 5, 4, 5, 5, 6, -1]
    assert tree.branch_lengths.tolist() == [3, 1, 0.5, 1, 0.5, 2, 0]
    assert tree.previous_sibling.tolist() == [-1, -1, -1, 1, 3, 0, -1]
    assert tree.last_child.tolist() == [-1, -1, -1, -1, 2, 4, 5]
    assert tree.preorder.tolist() == [1, 3, 6, 4, 5, 2, 0]
    assert tree.subtree_size.tolist() == [1, 1, 1, 1, 2, 5, 7]
    assert tree.branching_times.tolist() == [0.5, 1, 3]
    assert (tree.length, tree.height, tree.root, tree.root_edge) == (8, 3, 6, 0.25)
    assert tree.node_labels[4:] == ("x", "95", "")
    assert tree.node_names[4:] == ("C^1", "mrca(B, C)", "mrca(A, B)")
    assert [tree.describe_node(node) for node in (0, 4, 5, 6)] == [
        "tip 'A'",
        "the one-child node 1 above tip 'C'",
        "the ancestor of 'B' and 'C'",
        "the root",
    ]
    assert repr(tree).splitlines()[0] == (
        "Tree of 4 tips: rooted, height 3, length 8, ultrametric, 1 polytomy, 1 one-child node"
    )


def test_trees_are_immutable():
    tree = Tree.from_newick(NEWICK)
    leaves = jax.tree.leaves(tree)
    assert [leaf.dtype for leaf in leaves] == [np.int32, np.float64] + [np.int32] * 4
    assert not any(leaf.flags.writeable for leaf in [*leaves, tree.depths])
    with pytest.raises(AttributeError):
        tree.parent = tree.parent


@given(trees())
def test_arrays_follow_their_definitions(tree):
    nodes = range(tree.num_nodes)
    paths = [path_to_root(tree.parent, node) for node in nodes]
    children = [np.flatnonzero(tree.parent == node).tolist() for node in nodes]
    below = [[other for other in nodes if node in paths[other]] for node in nodes]
    keys = [(max(paths[n].index(node) for n in below[node]), min(below[node])) for node in nodes]
    assert keys == sorted(set(keys))
    assert tree.tip_names == tuple(sorted(tree.tip_names))
    assert np.argsort(tree.preorder).tolist() == sorted(nodes, key=lambda n: paths[n][::-1])
    assert len(set(tree.node_names)) == tree.num_nodes
    for node in nodes:
        assert np.flatnonzero(tree.clade_mask(node)).tolist() == below[node]
        assert tree.last_child[node] == max(children[node], default=-1)
        assert tree.previous_sibling[children[node]].tolist() == [-1, *children[node]][:-1]
        np.testing.assert_allclose(tree.depths[node], tree.branch_lengths[paths[node]].sum())
    for tip, name in enumerate(tree.tip_names):
        assert tree.mrca(name, tree.tip_names[0]) == min(set(paths[tip]) & set(paths[0]))


@given(parent_arrays(), st.randoms())
def test_node_order_does_not_depend_on_the_input_order(parent, random):
    size = len(parent)
    labels, lengths = np.array([f"n{node}" for node in range(size)]), np.arange(1.0, size + 1)
    tree = Tree.from_parents(parent, lengths, labels)
    assert tuple(labels[Tree.node_order(parent, labels)]) == tree.node_labels
    order = np.array(random.sample(range(size), size))
    shuffled = np.where(parent[order] < 0, -1, np.argsort(order)[parent[order]])
    assert Tree.from_parents(shuffled, lengths[order], labels[order]) == tree


@pytest.mark.parametrize(
    ("parent", "names", "message"),
    [
        ([2, 2, 3], "AB", "from 0 to 2"),
        ([-1, -1, 0], "AB", "one root"),
        ([-1, 0, 3, 2], "A", "own ancestor"),
        ([-1, 2, 1], "A", "no children"),
        ([2, 2, -1], "A", "1 names for 2 tips"),
        ([2, 2, -1], "AA", "Several tips are named 'A'"),
        ([2.0, 2.0, -1.0], "AB", "integers"),
    ],
)
def test_parents_that_are_no_tree_are_refused(parent, names, message):
    with pytest.raises(DataError, match=message):
        Tree.from_parents(parent, None, list(names))


def test_traced_trees_give_the_same_values_and_share_a_compilation():
    traces = []

    def measure(tree):
        traces.append(None)
        node = tree.mrca("B", "D")
        return tree.length, tree.height, tree.branching_times, node, tree.clade_mask(node)

    compiled = jax.jit(measure)
    for newick in [NEWICK, "[&R] (((B:1,A:2)[&rate=2]:1,C:1)label:4,D:1);"]:
        tree = Tree.from_newick(newick)
        for traced, concrete in zip(compiled(tree), measure(tree), strict=True):
            np.testing.assert_allclose(traced, concrete, atol=1e-15)
    assert len(traces) == 2 + 1
    assert type(tree.mrca("A", "B")) is int
    assert jax.jit(lambda tree: tree)(tree) == tree


def test_gradients_reach_branch_lengths():
    tree = Tree.from_newick(NEWICK)
    gradient = jax.jit(jax.grad(lambda lengths: tree.with_branch_lengths(lengths).depths[2]))
    assert gradient(tree.branch_lengths).tolist() == [0, 0, 1, 0, 1, 1, 0]


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([1, 1], r"shape \(2,\).*\(3,\)"),
        ([1, -2, 0], "tip 'B' has a negative length, -2"),
        ([np.nan, np.nan, 0], "tip 'A' has no length"),
        ([np.inf, 1, 0], "tip 'A' has an infinite length"),
    ],
)
def test_bad_new_lengths_are_refused(lengths, message):
    with pytest.raises(DataError, match=message):
        Tree.from_newick("(A:1,B:1);").with_branch_lengths(lengths)


def test_unknown_tips_and_nodes_are_refused():
    tree = Tree.from_newick("((Homo_sapiens:1,Pan:1):1,Gorilla:2);")
    assert tree.mrca("homo sapiens", "Pan") == 3
    with pytest.raises(DataError, match="Did you mean 'Gorilla'"):
        tree.mrca("Pan", "Gorila")
    with pytest.raises(DataError, match="from 0 to 4"):
        tree.clade_mask(5)


def test_a_tree_without_lengths_says_so_when_they_are_needed():
    tree = Tree.from_newick("((A,B),C);")
    assert np.isnan(tree.branch_lengths[:-1]).all()
    with pytest.raises(DataError, match=r"missing_lengths=1\.0"):
        tree.require_branch_lengths()


@pytest.mark.parametrize(
    ("newick", "is_rooted"),
    [
        ("(A:1,B:2,C:3);", False),
        ("(A:1,B:2,C:3):0.0;", False),
        ("[&U] ((A:1,B:1):1,C:2);", False),
        ("[&R] (A:1,B:2,C:3);", True),
        ("(A:1,B:1,C:1);", True),
        ("(A:1,B:2,C:3,D:4);", True),
    ],
)
def test_rooting(newick, is_rooted):
    tree = Tree.from_newick(newick)
    assert tree.is_rooted is is_rooted
    if not is_rooted:
        with pytest.raises(DataError, match=r"unrooted.*reroot.*rooted=True"):
            tree.require_root()


def test_a_ladder_of_100000_tips_needs_no_recursion():
    size = 100_000
    rungs = "".join(f",t{tip}:{tip}):1" for tip in range(1, size))
    tree = Tree.from_newick("(" * (size - 1) + "t0:1" + rungs + ";")
    assert (tree.height, tree.is_ultrametric) == (size - 1, True)
    assert np.array_equal(np.sort(tree.preorder), np.arange(2 * size - 1))
    assert tree.to_newick().count("(") == size - 1
    assert tree.prune(keep=["t0", "t5"]) == Tree.from_newick("(t0:5,t5:5);")


@settings(max_examples=30)
@given(trees())
def test_conversions_keep_everything(tree):
    whole = everything_about(tree)
    assert everything_about(Tree.from_dendropy(tree.to_dendropy())) == whole
    assert everything_about(pickle.loads(pickle.dumps(tree))) == whole


@pytest.mark.parametrize("newick", [NEWICK, "[&U] (é,B,C);", "(A[&x=1]:{a,1:b,2},B:{a,3});"])
def test_netcdf_keeps_everything(newick, tmp_path):
    tree = Tree.from_newick(newick)
    tree.to_xarray().to_netcdf(tmp_path / "tree.nc", engine="h5netcdf")
    stored = xr.load_dataset(tmp_path / "tree.nc", engine="h5netcdf")
    assert stored["node"].values.tolist() == list(range(tree.num_nodes))
    assert everything_about(Tree.from_xarray(stored)) == everything_about(tree)
    assert Tree.from_xarray(stored).branch_fields == tree.branch_fields


def test_dendropy_measures_the_converted_tree_alike():
    converted = Tree.from_newick("((A:1,B:2):3,C:4);").to_dendropy()
    assert isinstance(converted, dendropy.Tree)
    depths = {leaf.taxon.label: leaf.distance_from_root() for leaf in converted.leaf_node_iter()}
    assert depths == {"A": 4, "B": 5, "C": 4}
