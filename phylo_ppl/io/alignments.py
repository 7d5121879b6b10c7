"""PHYLIP and FASTA matrices, which do not say what kind of data they hold."""

import re
import string
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from phylo_ppl.data.errors import DataError, excerpt
from phylo_ppl.io import matrix
from phylo_ppl.io.alphabets import ALPHABETS, Alphabet
from phylo_ppl.io.matrix import Row, symbol_cells
from phylo_ppl.io.matrix_columns import Matrix, discrete_columns, taxa_of

PHYLIP_LAYOUTS = tuple(map("-".join, product(["relaxed", "strict"], ["interleaved", "sequential"])))
_STRICT_NAME_WIDTH = 10
_LEAST_SHARE_OF_BASES = 0.8


def _numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def read_fasta(text: str, datatype: str | None) -> Matrix:
    """Read aligned sequences. A taxon's name is the whole of its '>' line."""
    rows: list[Row] = []
    for number, line in _numbered_lines(text):
        if line.lstrip().startswith(">"):
            rows.append(Row(line.strip()[1:].strip()))
            rows[-1].add([], number)
        elif not rows:
            raise DataError("A FASTA file starts with '>' and a name.", number)
        elif not line.startswith(";"):
            rows[-1].add(symbol_cells(line), number)
    lengths = Counter(len(row.cells) for row in rows)
    width = max(lengths, key=lambda length: (lengths[length], length))
    for row in rows:
        if len(row.cells) != width or not width:
            raise DataError(
                f"The sequence of {excerpt(row.name)} has length {len(row.cells):,}, where "
                f"{width or 'more'} is expected. Sequences must be aligned and complete.",
                row.lines[-1],
            )
    return _to_matrix(rows, datatype)


def read_phylip(text: str, datatype: str | None, layout: str | None) -> Matrix:
    """Read a PHYLIP matrix in the one layout that fits its declared size."""
    (first_line, heading), *lines = _numbered_lines(text)
    sizes = re.match(r"\s*+([1-9][0-9]{0,11})\s++([1-9][0-9]{0,11})\b", heading)
    if sizes is None or not lines:
        message = "A PHYLIP file has the numbers of taxa and of characters, then the rows."
        raise DataError(message, first_line)
    num_taxa, width = map(int, sizes.groups())
    matrix.check_size(num_taxa, width)

    has_blocks = len(lines) > num_taxa and len(lines) % num_taxa == 0
    layouts = [name for name in PHYLIP_LAYOUTS if has_blocks or "sequential" in name]
    readings, errors = {}, []
    for name in [layout] if layout else layouts:
        try:
            readings[name] = _read_phylip_rows(lines, num_taxa, width, name)
        except DataError as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    rows, *others = readings.values()
    if any(other != rows for other in others):
        raise DataError(
            f"The matrix can be read in several ways. Pass layout= as one of {list(readings)}.",
            lines[0][0],
        )
    result = _to_matrix(rows, datatype)
    # LAGRANGE and BioGeoBEARS name their areas in brackets after the sizes.
    areas = heading.partition("(")[2].partition(")")[0].split()
    if areas and len(areas) != width:
        raise DataError(f"The heading names {len(areas)} characters, not {width}.", first_line)
    result.names.update(enumerate(areas))
    return result


def _read_phylip_rows(
    lines: list[tuple[int, str]], num_taxa: int, width: int, layout: str
) -> list[Row]:
    rows: list[Row] = []
    for position, (number, line) in enumerate(lines):
        if "interleaved" in layout:
            row = rows[position % num_taxa] if position >= num_taxa else None
            if row and line.split()[0] == row.name:  # some programs repeat the names
                line = line.replace(row.name, "", 1)
        else:
            row = rows[-1] if rows and len(rows[-1].cells) < width else None
        if row is None:
            name = line[:_STRICT_NAME_WIDTH] if "strict" in layout else line.split()[0]
            line = line.replace(name, "", 1)
            rows.append(row := Row(name.strip()))
        already = len(row.cells)
        row.add(symbol_cells(line), number)
        if len(row.cells) > width:
            ran_on = already and "sequential" in layout
            raise row.wrong_length(already if ran_on else len(row.cells), width)
    matrix.check_shape(rows, num_taxa, width, lines[-1][0])
    return rows


def _to_matrix(rows: list[Row], datatype: str | None) -> Matrix:
    matrix.fill_matches(rows, ".")
    columns = discrete_columns(rows, range(len(rows[0].cells)), _alphabet(rows, datatype), {})
    return Matrix(taxa_of(rows), [*columns])


def _alphabet(rows: list[Row], datatype: str | None) -> Alphabet:
    text = "".join("".join(row.cells) for row in rows).upper().encode("ascii", "ignore")
    counts = np.bincount(np.frombuffer(text, np.uint8), minlength=128).tolist()

    def total(symbols: str) -> int:
        return sum(counts[ord(symbol)] for symbol in symbols)

    digits, letters = total(string.digits), total(string.ascii_uppercase)
    if datatype == "standard" and letters and not digits:
        return replace(ALPHABETS["standard"], symbols=tuple(string.ascii_uppercase))
    if datatype:
        return ALPHABETS[datatype]
    if digits and digits + letters == total("01PB"):  # PHYLIP's "polymorphic" and "both"
        return replace(ALPHABETS["standard"], equates={"P": "(01)", "B": "(01)"})
    if digits >= letters:
        return ALPHABETS["standard"]
    if total("ACGTUN") >= _LEAST_SHARE_OF_BASES * letters:
        return ALPHABETS["rna" if total("U") > total("T") else "dna"]
    if total("EFILPQ"):
        return ALPHABETS["protein"]
    raise DataError(
        f"The symbols fit several kinds of data. Pass datatype= as one of {list(ALPHABETS)}.",
        rows[0].lines[0],
    )
