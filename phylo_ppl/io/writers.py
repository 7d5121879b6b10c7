"""Writing trees and characters so that they read back the same."""

import string
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np

from phylo_ppl.data.cells import Cell, Column, Kind
from phylo_ppl.data.characters import Characters
from phylo_ppl.data.errors import DataError, check_choice
from phylo_ppl.data.syntax import quote_label
from phylo_ppl.data.tree import Tree
from phylo_ppl.io.alphabets import ALPHABETS, SYMBOLS
from phylo_ppl.io.files import FilePath, write_text

_NEXUS_SUFFIXES = {".nex", ".nexus", ".nxs", ".trees"}
_ALL_SYMBOLS = SYMBOLS + string.ascii_lowercase


def write_tree(
    tree: Tree, path: FilePath, *, format: Literal["newick", "nexus"] | None = None
) -> None:
    """Save a tree with its labels, comments, rooting and root edge.

    Parameters
    ----------
    tree : Tree
    path : str or path
        A name that ends in `.gz` is compressed.
    format : {"newick", "nexus"}, optional
        By default NEXUS for `.nex`, `.nexus`, `.nxs` and `.trees`, and otherwise Newick.

    Examples
    --------
    >>> path = getfixture("tmp_path") / "apes.nwk"
    >>> write_tree(Tree.from_newick("('Homo sapiens':6,Pan:6);"), path)
    >>> path.read_text()
    "('Homo sapiens':6.0,Pan:6.0);\\n"
    """
    write_trees([tree], path, format=format)


def write_trees(
    trees: Iterable[Tree], path: FilePath, *, format: Literal["newick", "nexus"] | None = None
) -> None:
    """Save several trees in one file. The other parameters are those of `write_tree`."""
    trees = list(trees)
    if not trees:
        raise DataError("There are no trees to write.")
    newicks = [tree.to_newick() for tree in trees]
    if wants_nexus(path, format):
        taxa = sorted(set().union(*(tree.tip_names for tree in trees)))
        write_text(path, format_nexus_trees(taxa, newicks, [tree.name for tree in trees]))
    else:
        write_text(path, "".join(newick + "\n" for newick in newicks))


def wants_nexus(path: FilePath, format: Literal["newick", "nexus"] | None) -> bool:
    """Say whether trees go to a file as NEXUS: by `format`, or else by the file's name."""
    check_choice("format", format, [None, "newick", "nexus"])
    named_as_nexus = not _NEXUS_SUFFIXES.isdisjoint(map(str.lower, Path(path).suffixes))
    return named_as_nexus if format is None else format == "nexus"


def format_nexus_trees(
    taxa: Sequence[str], newicks: Sequence[str], names: Sequence[str] = ()
) -> str:
    """Wrap Newick strings, as from `Tree.to_newick`, in a NEXUS file. Blank names are numbered."""
    commands = [
        f"TREE {quote_label(name or f'tree_{number}')} = {newick.removesuffix(';')}"
        for number, (newick, name) in enumerate(
            zip(newicks, names or [""] * len(newicks), strict=True), 1
        )
    ]
    return nexus_heading(taxa) + _block("TREES", commands)


def write_characters(data: Characters, path: FilePath) -> None:
    """Save characters as NEXUS, with their names, states, sets, ordering and exclusions.

    Examples
    --------
    >>> from phylo_ppl.io import read_characters
    >>> data = Characters.from_dict({"Homo": "fruit&meat", "Pan": "fruit", "Pongo": None})
    >>> write_characters(data, path := getfixture("tmp_path") / "diet.nex")
    >>> read_characters(path) == data
    True
    """
    if not np.isin(data.likelihoods, [0, 1]).all():
        raise DataError("NEXUS cannot hold likelihoods other than 0 and 1; use data.to_xarray().")
    standard = [len(info.states) for info in data.info if info.datatype == "standard"]
    if max(standard, default=0) > len(_ALL_SYMBOLS):
        raise DataError(f"NEXUS has symbols for {len(_ALL_SYMBOLS)} states; use data.to_xarray().")
    settings = [f"DATATYPE={_datatype(data)}", "MISSING=?", "GAP=-"]
    if standard:
        settings += ["RESPECTCASE"] * (max(standard) > len(SYMBOLS))
        settings += [f'SYMBOLS="{_ALL_SYMBOLS[: max(standard)]}"']

    rows = zip(data.taxa, *map(_cell_texts, data.to_columns()), strict=True)
    commands = [
        f"DIMENSIONS NCHAR={data.num_characters}",
        "FORMAT " + " ".join(settings),
        *(["CHARSTATELABELS" + ",".join(labels)] if (labels := list(_labels(data))) else []),
        "MATRIX"
        + "".join(f"\n    {_label(taxon)} {''.join(cells)}" for taxon, *cells in rows)
        + "\n  ",
    ]
    text = nexus_heading(data.taxa) + _block("CHARACTERS", commands)
    write_text(path, text + _block("SETS", _sets(data)) + _block("ASSUMPTIONS", _assumptions(data)))


def _label(name: str) -> str:
    """Quote a name; a bare underscore would mean "no label"."""
    return "'_'" if name == "_" else quote_label(name)


def nexus_heading(taxa: Sequence[str]) -> str:
    """Return the start of a NEXUS file, with its TAXA block."""
    labels = "".join(f"\n    {quote_label(taxon)}" for taxon in taxa)
    return "#NEXUS\n" + _block("TAXA", [f"DIMENSIONS NTAX={len(taxa)}", f"TAXLABELS{labels}\n  "])


def _block(name: str, commands: Sequence[str]) -> str:
    body = "".join(f"  {command};\n" for command in commands)
    return body and f"\nBEGIN {name};\n{body}END;\n"


def _datatype(data: Characters) -> str:
    runs, passed = [], 0
    for datatype, members in groupby(info.datatype.upper() for info in data.info):
        first, passed = passed + 1, passed + len(list(members))
        runs.append(f"{datatype}:{first}-{passed}")
    return f"MIXED({','.join(runs)})" if len(runs) > 1 else data.info[0].datatype.upper()


def _labels(data: Characters) -> Iterator[str]:
    for number, info in enumerate(data.info, start=1):
        if info.datatype == "standard":
            yield f"\n    {number} {_label(info.name)} / {' '.join(map(_label, info.states))}"
        elif info.name != str(number):
            yield f"\n    {number} {_label(info.name)}"


def _cell_texts(column: Column) -> list[str]:
    datatype = column.info.datatype
    symbols = _ALL_SYMBOLS if datatype == "standard" else ALPHABETS[datatype].symbols

    def write(cell: Cell) -> str:
        named = "".join(symbols[state] for state in cell.states)
        forms = {
            Kind.MISSING: "?",
            Kind.GAP: "-",
            Kind.POLYMORPHIC: f"({named})",
            Kind.UNCERTAIN: f"{{{named}}}",
        }
        return forms.get(cell.kind, named)

    texts = list(map(write, column.cells))
    return [texts[code] for code in column.codes.tolist()]


def _numbers(positions: Iterable[int]) -> str:
    return " ".join(str(position + 1) for position in positions)


def _sets(data: Characters) -> list[str]:
    sets = data.character_sets.items()
    return [f"CHARSET {quote_label(name)} = {_numbers(members)}" for name, members in sets]


def _assumptions(data: Characters) -> list[str]:
    flags = {"TYPESET * types = ord:": data.ordered, "EXSET * excluded =": data.excluded}
    return [f"{start} {_numbers(np.flatnonzero(on))}" for start, on in flags.items() if any(on)]
