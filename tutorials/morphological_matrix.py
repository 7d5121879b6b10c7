# %% [markdown]
# # Where did the bears' anatomy change, and in what?
#
# A morphological matrix holds many characters that share one tree. Together they say how much
# changed along each branch, and that in turn sharpens the history of each. This lesson uses 62
# characters of 18 living and fossil bears (Abella et al. 2012), and takes about a minute.
#
# Run it with `uv run python tutorials/morphological_matrix.py`, or open it as a notebook with
# jupytext.

# %%
import arviz as az
import matplotlib.pyplot as plt
import numpy as np

import phylo_ppl as pp

matrix = pp.read_characters(pp.datasets.path("bears/bears_morphology.nex"))
print(matrix)

# %% [markdown]
# The topology is an assumption, here and in every result below. It needs no branch lengths.

# %%
tree = pp.Tree.from_newick(
    "(((((((Ailuropoda_melanoleuca,Ailurarctos_lufengensis),Agriarctos_spp),((Indarctos_arctoides,"
    "Indarctos_punjabiensis),Indarctos_vireti)),Kretzoiarctos_beatrix),(Ursavus_primaevus,"
    "Ursavus_brevirhinus)),(((((Ursus_americanus,Ursus_thibetanus),Helarctos_malayanus),"
    "(Ursus_arctos,Ursus_maritimus)),Melursus_ursinus),Tremarctos_ornatus)),"
    "(Ballusia_elmensis,Zaragocyon_daamsi));"
)

# %% [markdown]
# ## How were the characters chosen?
#
# Nobody records a character that is the same in all bears. A model that does not know this takes
# the absence of constant characters as a sign of fast change. The `coding` tells it which
# characters could have entered the matrix. Counting those that each coding rules out is a start:

# %%
for coding in ("variable", "informative"):
    print(coding, "allows", len(matrix.drop_contradicting(coding)), "of", len(matrix))

# %% [markdown]
# All characters vary, and a few do so in only one taxon. So the authors kept such characters, and
# the default, "variable", is right. The default also lets rates differ among characters, by a
# gamma distribution.

# %%
model = pp.models.character_matrix()
print(model)
idata = pp.fit(model, tree, matrix, seed=1)
print(az.summary(idata, ["tree_length", "gamma_shape"]))

# %% [markdown]
# ## Where did it change?
#
# `tree_length` is the expected number of changes in a character, over the whole tree. A large
# `gamma_shape` means that the characters' rates are much alike. Each branch has its own length:

# %%
lengths = idata.posterior["branch_length"].mean(["chain", "draw"])
fitted = tree.with_branch_lengths(np.append(lengths, 0))
for node in np.argsort(-lengths.values)[:3]:
    print(f"{lengths.values[node]:.2f} changes a character above {tree.describe_node(node)}")
pp.plot_tree(fitted, time_axis=False)

# %% [markdown]
# ## What changed?
#
# Ancestral states and maps have a `character` dimension. A character that differs between the two
# ends of a branch, in most maps, is a derived trait of the clade above it. These mark the living
# bears other than the panda:

# %%
clade = ["Tremarctos_ornatus", "Ursus_arctos"]
maps = pp.stochastic_maps(model, idata, num_maps=1000, seed=2)
on_stem = maps.changes(clade=clade, stem=True) - maps.changes(clade=clade)
differs = (on_stem.sum(["from_state", "to_state"]) % 2).mean(["chain", "draw"]).to_pandas()
print(differs[differs > 0.8].round(2).rename("P(changed on the stem)").to_string())

# %% [markdown]
# Here is the surest of them. A tip whose cell is missing would be predicted like any ancestor.

# %%
character = differs.idxmax()
states = pp.ancestral_states(model, idata, num_draws=1000)
pp.plot_pies(fitted, states.sel(character=character), time_axis=False)
plt.title(f"Character {character}")
plt.show()

# %% [markdown]
# ## Further
#
# - `models/coding_bias.py` shows by simulation what a wrong coding does.
# - `docs/matrices.md` covers ordered characters, partitions, unequal frequencies and DNA.
