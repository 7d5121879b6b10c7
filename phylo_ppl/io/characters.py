"""Reading discrete characters and continuous traits."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Unpack

from phylo_ppl.data.cells import Column
from phylo_ppl.data.character_arrays import Selection
from phylo_ppl.data.characters import Characters
from phylo_ppl.data.coding import States, code_columns
from phylo_ppl.data.errors import DataError, check_choice
from phylo_ppl.data.text_table import TextColumn, missing_marks
from phylo_ppl.io import measurements
from phylo_ppl.io.files import FilePath, errors_in
from phylo_ppl.io.sources import FileOptions, Table, join_matrices, read_source

if TYPE_CHECKING:
    import pandas as pd


def read_characters(
    path: FilePath,
    *,
    columns: Selection | None = None,
    states: States | None = None,
    missing: str | Iterable[str] = (),
    **options: Unpack[FileOptions],
) -> Characters:
    """Read discrete characters from NEXUS, TNT, PHYLIP, FASTA, CSV, TSV or xlsx.

    In a table, `0&1` is polymorphic, `0/1` is uncertain, `-` is a gap, and `?`, `NA` or an empty
    cell is missing. Columns of measurements are left to `read_traits`.

    Parameters
    ----------
    path : str or path
        The format is told from the content. The file may be gzipped.
    columns : str, int, slice or list, optional
        The characters to read: by name, by character set, or by position from 0.
    states : sequence, or mapping from a character's name to a sequence, optional
        The state space, in order. It may have states that no taxon has.
    missing : str or list of str
        More ways in which a table says "unknown".

    Other Parameters
    ----------------
    taxon_column : str or int
        The column of taxon names, if it is neither the first nor headed like "species".
    header_line : int
        The line of a table's header, counted from 1; 0 if there is none.
    skip_lines : int or list of int
        Lines of a table to leave out, counted from 1.
    delimiter : str
        The character between a table's cells.
    sheet, block : str or int
        The sheet of a workbook, or the NEXUS block, by title or by position from 0.
    datatype : {"standard", "dna", "rna", "protein"}
        What the symbols of a PHYLIP or FASTA file are.
    layout : str
        For PHYLIP: "relaxed-" or "strict-", then "interleaved" or "sequential".
    format : {"nexus", "tnt", "phylip", "fasta", "table"}
        The format, where the content misleads.
    encoding : str
        For text that is not UTF-8 or Windows-1252 and has no byte-order mark.

    Raises
    ------
    DataError
        A `ValueError` that gives the file, the line, the cause and the remedy.

    Examples
    --------
    >>> path = getfixture("tmp_path") / "diet.csv"
    >>> _ = path.write_text("species;diet\\nHomo;fruit&meat\\nPan;fruit\\nGorilla;leaves\\nPongo;?")
    >>> read_characters(path)
    1 character of 4 taxa
      diet: fruit (1), leaves (1), meat (0); 1 polymorphic; 1 missing
    """
    with errors_in(path):
        source = read_source(path, columns, options)
        if not isinstance(source, Table):
            data = Characters.from_columns(*join_matrices(source, Column, columns))
            return data if states is None else data.with_states(states)
        marks = missing_marks(missing)
        declared = states if isinstance(states, Mapping) else ()
        discrete = [
            column
            for column in source.columns
            if columns is not None
            or column.name in declared
            or not measurements.is_measurement(column, marks)
        ]
        if not discrete:
            raise DataError(
                "Every column looks like a measurement. Read those with read_traits, or name the "
                "discrete ones with columns=.",
                (source.columns[0].lines or [1])[0],
            )
        return Characters.from_columns(discrete[0].taxa, code_columns(discrete, states, marks))


def read_traits(
    path: FilePath,
    *,
    columns: Selection | None = None,
    missing: str | Iterable[str] = (),
    decimal: Literal[".", ","] | None = None,
    **options: Unpack[FileOptions],
) -> "pd.DataFrame":
    """Read continuous traits from NEXUS, TNT, CSV, TSV or xlsx.

    Parameters
    ----------
    path : str or path
    columns, missing, **options
        As for `read_characters`.
    decimal : {".", ","}, optional
        The decimal mark, needed only if the numbers leave it open, as 1,234 does.

    Returns
    -------
    pandas.DataFrame
        Indexed by taxon, with float64 columns and NaN for missing values. A table's columns of
        words stay text, for use as predictors.

    Examples
    --------
    >>> path = getfixture("tmp_path") / "mass.csv"
    >>> _ = path.write_text("species;mass\\nHomo;62,5\\nPan;NA\\n")
    >>> read_traits(path)["mass"].to_dict()
    {'Homo': 62.5, 'Pan': nan}
    """
    import pandas as pd

    check_choice("decimal", decimal, [None, ".", ","])
    marks = missing_marks(missing)
    with errors_in(path):
        source = read_source(path, columns, options)
        taxa: Sequence[str]
        if isinstance(source, Table):
            taxa, traits = source.columns[0].taxa, source.columns
            numeric = [column for column in traits if measurements.is_numeric(column, marks)]
            if not numeric:
                message = "No column holds numbers. Read states with read_characters."
                raise DataError(message, (traits[0].lines or [1])[0])
            mark = decimal or measurements.find_decimal_mark(numeric, marks, source.delimiter)
        else:
            taxa, traits = join_matrices(source, TextColumn, columns)
            numeric, mark = traits, decimal or "."
        numbers = {
            column.name: measurements.parse_numbers(column, marks, mark) for column in numeric
        }

    def words(column: TextColumn) -> list[str | None]:
        known = set(measurements.known_texts(column, marks))
        return [text if text in known else None for text in column.texts]

    values = {column.name: numbers.get(column.name) or words(column) for column in traits}
    table = pd.DataFrame(values, index=pd.Index(taxa, name="taxon"))
    return table[~table.index.duplicated()]  # rows that repeat a taxon are known to agree
