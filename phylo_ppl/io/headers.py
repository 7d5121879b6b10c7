"""Telling the header of a table from titles above it and data below it."""

import re

from phylo_ppl.data.errors import DataError, list_some
from phylo_ppl.data.names import fold_name
from phylo_ppl.data.text_table import GAP_MARKS, MISSING_MARKS
from phylo_ppl.io.sheets import Line

_TAXON_HEADING = re.compile(
    r"(?:tax(?:on|a)|species|spp?|tips?|otu|terminal|scientific|binomial|name|label)s?"
    r"(?:[ .]?(?:name|label|id)s?)?\.?"
)
_NUMERIC = re.compile(r"[-+]?[0-9.,&/]*[0-9](?:[eE][-+]?[0-9]+)?")
_MOST_TITLE_ROWS = 20


def is_taxon_heading(cell: str) -> bool:
    """Say whether a cell is a word such as 'species' or 'tip_label'."""
    return _TAXON_HEADING.fullmatch(fold_name(cell).lstrip("# ")) is not None


def split_header(lines: list[Line], header_line: int | None) -> tuple[Line, list[Line]]:
    """Return the header, made up if the table has none, and the rows below it."""
    if not lines:
        raise DataError("The table is empty.", 1)
    if header_line == 0:
        return _numbered_header(lines[0]), lines
    if header_line is not None:
        for position, line in enumerate(lines):
            if line.number == header_line:
                return line, lines[position + 1 :]
        raise DataError(f"header_line={header_line!r}, but there is nothing on that line.")

    top = lines[: _MOST_TITLE_ROWS + 1]
    wide = [position for position, line in enumerate(top) if _filled(line) > 1]
    for position in wide:
        if _is_evident_header(top[position], [top[row] for row in wide if row < position]):
            return lines[position], lines[position + 1 :]
    widest = max(map(_filled, top))
    wide = [position for position in wide if not _is_title(top[position], widest)]
    if not wide:
        return lines[0], lines[1:]

    first, *below = lines[wide[0] :]
    above = lines[wide[0] - 1] if wide[0] else None
    if not first.cells[0] or not _looks_like_data(first, below):
        if not _is_set_apart(first, below):
            return first, below
    # R heads one trait with a single word, over the second column or before the first.
    elif above and (not above.cells[0] or len(above.cells) == len(first.cells) - 1):
        return above, [first, *below]
    elif above is None and _recurs_below(first, below) and not _counts_up(first.cells[1:]):
        return _numbered_header(first), lines
    raise DataError(
        f"This row, {list_some(first.cells, 4)}, may or may not be the header. Pass "
        f"header_line={first.number} if it is, another line if that is, or header_line=0 for none.",
        first.number,
    )


def _numbered_header(first: Line) -> Line:
    return Line(first.number, ["taxon", *map(str, range(1, len(first.cells)))])


def is_value(cell: str) -> bool:
    """Say whether a cell is a number, a coded state or a mark for missing data."""
    return bool(_NUMERIC.fullmatch(cell)) or cell.lower() in MISSING_MARKS | GAP_MARKS


def _filled(line: Line) -> int:
    return sum(map(bool, line.cells))


def is_remark(line: Line, header: Line) -> bool:
    """Say whether a row below the header is a '#' comment."""
    return line.cells[0].startswith("#") and len(line.cells) < len(header.cells)


def _is_evident_header(line: Line, wide_lines_above: list[Line]) -> bool:
    """Say whether a row heads a column of taxa, unlike data such as 'Rosa, terminal' or 'sp, 0'."""
    cells = [cell for cell in line.cells if cell]
    leads_with_heading = is_taxon_heading(cells[0])
    if leads_with_heading and not wide_lines_above:
        return True
    is_widest = all(_filled(above) < len(cells) for above in wide_lines_above)
    has_heading = leads_with_heading or (is_widest and any(map(is_taxon_heading, cells)))
    return has_heading and not any(map(is_value, cells))


def _is_title(line: Line, widest: int) -> bool:
    """Say whether a row of several cells is a remark, a 'Source: ...' or too short for a header."""
    return (
        line.cells[0].startswith("#") or line.cells[0].endswith(":") or _filled(line) < widest - 1
    )


def _is_set_apart(first: Line, below: list[Line]) -> bool:
    """Say whether a blank line parts a row from another that could be the header."""
    if len(below) < 2 or below[0].number == first.number + 1:
        return False
    return below[1].number == below[0].number + 1 and not _looks_like_data(below[0], below[1:])


def _column_below(position: int, first: Line, below: list[Line]) -> set[str]:
    return {
        line.cells[position]
        for line in below
        if position < len(line.cells) and line.cells != first.cells
    }


def _looks_like_data(first: Line, below: list[Line]) -> bool:
    return any(
        is_value(cell) or cell in _column_below(position, first, below)
        for position, cell in enumerate(first.cells)
        if position and cell
    )


def _recurs_below(first: Line, below: list[Line]) -> bool:
    traits = list(enumerate(first.cells))[1:]
    return all(cell in _column_below(position, first, below) for position, cell in traits)


def _counts_up(cells: list[str]) -> bool:
    """Say whether cells could be the numbers of two or more characters."""
    counts = ([str(start + step) for step in range(len(cells))] for start in (0, 1))
    return len(cells) > 1 and cells in counts
