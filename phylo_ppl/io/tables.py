"""Finding the taxa and the traits among the cells of a table."""

from collections.abc import Collection

from phylo_ppl.data.character_arrays import Selection, select
from phylo_ppl.data.errors import DataError, RowError, count, excerpt, list_some
from phylo_ppl.data.names import fold_name, repeated
from phylo_ppl.data.text_table import TextColumn
from phylo_ppl.io.headers import is_remark, is_taxon_heading, is_value, split_header
from phylo_ppl.io.sheets import Line, Sheet

_SUMMARY_ROWS = ("total", "totals", "grand total", "sum", "mean", "average")
_VAGUE_HEADINGS = ("name", "names", "label", "labels")
_ROW_NUMBER_HEADINGS = ("X", "...1", "Unnamed: 0")  # from R, readr and pandas, on a second saving


def read_table(
    sheet: Sheet,
    *,
    columns: Selection | None,
    taxon_column: str | int | None,
    header_line: int | None,
    skip_lines: Collection[int],
) -> list[TextColumn]:
    """Return the traits of a table. The keywords are those of `read_characters`."""
    lines = [line for line in sheet.lines if line.number not in skip_lines]
    header, body = split_header(lines, header_line)
    body = [line for line in body if line.cells != header.cells and not is_remark(line, header)]
    if not body:
        raise DataError("The table has no rows below its header.", header.number)
    names, texts = _square_up(header, body, sheet.delimiter)
    if len(names) < 2:
        raise DataError(
            "The table needs a column of taxa and one of traits. If it has them, name the "
            "character that parts them, as in delimiter=';'.",
            header.number,
        )

    if taxon_column is None:
        key = _find_taxon_column(names, texts)
        names, texts, key = _join_genus(names, texts, key)
    else:
        key = select(names, [taxon_column], {}, "column")[0]
    taxa, numbers = texts[key], [line.number for line in body]
    traits = [
        TextColumn(name, cells, taxa, numbers)
        for position, (name, cells) in enumerate(zip(names, texts, strict=True))
        if position != key and cells != taxa and not (position == 0 and _are_row_names(name, cells))
    ]
    if not traits:
        raise DataError("The table has taxa but no column of traits.", header.number)
    if twice := repeated(trait.name for trait in traits):
        raise DataError(
            f"Several columns are headed {list_some(twice)}. Rename them.", header.number
        )
    if columns is not None:
        traits = [
            traits[i] for i in select([trait.name for trait in traits], columns, {}, "column")
        ]
    _check_taxa(taxa, numbers, traits)
    return traits


def _square_up(header: Line, body: list[Line], delimiter: str) -> tuple[list[str], list[list[str]]]:
    """Return the heading and the cells of each column, leaving out blank columns."""
    names = [" ".join(cell.split()) for cell in header.cells]
    while names and not names[-1]:
        names.pop()
    if _omits_first_heading(header, body, delimiter):
        names.insert(0, "")
    for number, cells in body:
        if len(cells) < len(names) or any(cells[len(names) :]):
            raise RowError(
                f"The row of {excerpt(cells[0])} has {count(len(cells), 'cell')}, but the header "
                f"on line {header.number} has {len(names)}. Correct the row, or leave it out "
                f"with skip_lines=[{number}]. If the header is elsewhere, pass header_line=.",
                number,
                {number: cells[0]},
            )
    columns = [(name, [line.cells[i] for line in body]) for i, name in enumerate(names)]
    used = [(name, cells) for name, cells in columns if name or any(cells)]
    names = [name or (f"column {i + 1}" if i else "") for i, (name, _) in enumerate(used)]
    return names, [cells for _, cells in used]


def _omits_first_heading(header: Line, body: list[Line], delimiter: str) -> bool:
    """Say whether the header is that of R's write.table, which starts at the second column."""
    if not all(header.cells) or is_taxon_heading(header.cells[0]):
        return False
    if any(len(line.cells) != len(header.cells) + 1 or not line.cells[-1] for line in body):
        return False
    # Decimal commas left unquoted in a CSV file would make every row one cell too long as well.
    could_be_decimals = all("".join(line.cells[-2:]).lstrip("-").isdecimal() for line in body)
    return not (delimiter == "," and could_be_decimals)


def _find_taxon_column(names: list[str], texts: list[list[str]]) -> int:
    def could_be_taxa(cells: list[str]) -> bool:
        return 2 * len(set(cells)) > len(cells) and not all(map(is_value, cells))

    if not names[0] and could_be_taxa(texts[0]):
        return 0
    headed = [position for position, name in enumerate(names) if is_taxon_heading(name)]
    # Beside a column of distinct species, "name" is likely to be the common name.
    if len(headed) > 1 and fold_name(names[headed[0]]) in _VAGUE_HEADINGS:
        other = texts[headed[1]]
        headed = headed[1:] if len(set(other)) == len(other) else headed
    plausible = [position for position, cells in enumerate(texts) if could_be_taxa(cells)]
    return [*headed, *plausible, 0][0]


def _join_genus(
    names: list[str], texts: list[list[str]], key: int
) -> tuple[list[str], list[list[str]], int]:
    """Make one column of a genus and of species that are bare epithets, such as 'sapiens'."""
    headings = list(map(fold_name, names))
    if "genus" not in headings or headings[key] != "species":
        return names, texts, key
    genus = headings.index("genus")
    pairs = list(zip(texts[genus], texts[key], strict=True))
    if not all(
        first and last[:1].islower() and not fold_name(last).startswith(fold_name(first) + " ")
        for first, last in pairs
    ):
        return names, texts, key
    texts = [*texts[:key], [f"{first} {last}" for first, last in pairs], *texts[key + 1 :]]
    del texts[genus]
    return names[:genus] + names[genus + 1 :], texts, key - (genus < key)


def _are_row_names(name: str, cells: list[str]) -> bool:
    """Say whether a first column is the one that R or pandas adds."""
    numberings = ([str(start + row) for row in range(len(cells))] for start in (0, 1))
    return not name or (name in _ROW_NUMBER_HEADINGS and len(cells) > 2 and cells in numberings)


def _check_taxa(taxa: list[str], numbers: list[int], traits: list[TextColumn]) -> None:
    first_row: dict[str, int] = {}
    for row, taxon in enumerate(taxa):
        if not taxon or "\n" in taxon:
            raise RowError(
                "This row has no taxon name, or one with a line break. Correct it, leave it out "
                f"with skip_lines=[{numbers[row]}], or choose the names with taxon_column=.",
                numbers[row],
            )
        if fold_name(taxon).rstrip(":") in _SUMMARY_ROWS:
            raise RowError(
                f"{excerpt(taxon)} is a summary, not a taxon. Delete the row, or leave it out with "
                f"skip_lines=[{numbers[row]}].",
                numbers[row],
            )
        first = first_row.setdefault(taxon, row)
        if first != row and any(trait.texts[first] != trait.texts[row] for trait in traits):
            raise RowError(
                f"{excerpt(taxon)} also has a row on line {numbers[first]}, with different values. "
                f"Merge the two, leave one out with skip_lines=[{numbers[row]}], or choose other "
                "names with taxon_column=.",
                numbers[row],
            )
