import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import phylo_ppl as pp
from phylo_ppl.plots.colors import color_scale

MEANS = np.array([1.0, 1.001, 4.0, 9.0, 2.0, 3.0, 5.0])


@pytest.fixture
def values():
    columns = np.column_stack([MEANS, 0 * MEANS, MEANS - np.arange(7), MEANS + np.arange(7)])
    coords = {"node": np.arange(7), "statistic": ["mean", "sd", "lower", "upper"]}
    return xr.DataArray(columns, coords, attrs={"prob": 0.9})


def test_a_branch_is_graded_between_the_means_at_its_ends(tree, values, color_at):
    ax = pp.plot_trait(tree, values, linewidth=6)
    (row,) = [text.get_position()[1] for text in ax.texts if text.get_text() == "D"]
    assert_allclose(color_at(ax, (1, row)), color_scale(MEANS).to_rgba(8.0)[:3], atol=0.04)


def test_a_traitgram_joins_ages_and_values_and_keeps_names_apart(tree, values, part):
    ax = pp.plot_traitgram(tree, values, label=r"$\bad$")
    ax.figure.canvas.draw()
    assert_allclose(part(ax, "branches").get_segments()[4], [[3, 3], [1, 2]])
    assert_allclose(
        part(ax, "intervals").get_paths()[4].vertices[:4], [[3, -2], [1, -2], [1, 6], [3, 8]]
    )
    assert [text.get_text() for text in ax.texts] == list("ABCD")
    assert not ax.texts[0].get_window_extent().padded(-1).overlaps(ax.texts[1].get_window_extent())
    assert ax.get_legend().get_texts()[0].get_text() == "90% intervals"


def test_other_results_are_refused(tree, values):
    with pytest.raises(pp.DataError, match="liability=True"):
        pp.plot_traitgram(tree, values.rename(statistic="state"))
    with pytest.raises(pp.DataError, match=r"sel\(trait='mass'\)"):
        pp.plot_trait(tree, values.expand_dims(trait=["mass", "range"]))
