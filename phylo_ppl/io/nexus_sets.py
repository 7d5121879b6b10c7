"""Character sets, ordered types and exclusions, from NEXUS's own blocks and from MrBayes's."""

import re

from phylo_ppl.data.errors import excerpt
from phylo_ppl.data.names import fold_name
from phylo_ppl.data.syntax import QUOTED, unquote_label
from phylo_ppl.io.matrix_columns import Matrix
from phylo_ppl.io.nexus import Block, Command

_BLOCKS = ("data", "characters", "sets", "assumptions", "mrbayes", "paup")
_ORDERED = ("ord", "ordered")
_SETS_THAT_PAUP_COMPUTES = ("constant", "gapped", "missambig", "uninf")

_DEFINITION = re.compile(
    rf"\s*+(\*?)\s*+({QUOTED}|[^\s(=]++)\s*+(?:\(((?:{QUOTED}|[^()])*+)\))?\s*+=(.*)", re.DOTALL
)
_MEMBER = re.compile(
    r"([0-9]{1,12}|\.)(?:\s*+-\s*+([0-9]{1,12}|\.))?(?:\s*+\\\s*+([1-9][0-9]{0,11}))?(?![^\s,])"
    rf"|({QUOTED}|[^\s,]++)"
)
_TYPE = re.compile(rf"(?:^|,)\s*+({QUOTED}|[^\s:,]++)\s*+:")


def apply_block(block: Block, matrices: list[Matrix]) -> None:
    """Record what a block says about the matrices read so far."""
    if block.name not in _BLOCKS:
        return
    linked = block.link("characters")
    for command in block.commands:
        if command.name in ("charset", "exset", "typeset"):
            _apply_definition(command, matrices, linked)
            continue
        matrix = _choose(command, matrices, linked)
        if command.name == "ctype":
            _apply_types(command, matrix, command.body)
        elif command.name in ("exclude", "eliminate"):
            matrix.excluded.update(_members(command, matrix, command.body.split("/")[0]))
        elif command.name == "include":
            matrix.excluded.difference_update(_members(command, matrix, command.body.split("/")[0]))
        elif (
            command.name == "options" and command.settings().get("deftype", "").lower() in _ORDERED
        ):
            matrix.ordered.update(range(len(matrix.columns)))


def _choose(command: Command, matrices: list[Matrix], title: str | None) -> Matrix:
    """Return the matrix of that title, or the latest."""
    titled = [
        matrix for matrix in matrices if title and fold_name(matrix.title) == fold_name(title)
    ]
    if title and not titled and len(matrices) > 1:
        raise command.error(f"No CHARACTERS block above has the title {excerpt(title)}.")
    return (titled or matrices)[-1]


def _apply_definition(command: Command, matrices: list[Matrix], linked: str | None) -> None:
    if (definition := _DEFINITION.match(command.body)) is None:
        raise command.error(f"Expected '{command.name.upper()} name = ...;'.")
    is_default, name, options, listing = definition.groups("")
    target = re.search(rf"characters\s*+=\s*+({QUOTED}|\S++)", options, re.IGNORECASE)
    matrix = _choose(command, matrices, unquote_label(target[1]) if target else linked)
    is_vector = "vector" in re.sub(QUOTED, "", options).lower().split()

    if command.name == "typeset":
        if is_default and is_vector:
            kinds = _check_vector(command, matrix, listing.lower().split())
            matrix.ordered = {position for position, kind in enumerate(kinds) if kind in _ORDERED}
        elif is_default:
            _apply_types(command, matrix, listing)
        return
    if is_vector:
        flags = _check_vector(command, matrix, re.findall(r"\S", listing))
        members = [position for position, flag in enumerate(flags) if flag == "1"]
    else:
        members = _members(command, matrix, listing)
    if command.name == "charset":
        matrix.sets[unquote_label(name)] = members
    elif is_default:
        matrix.excluded = set(members)


def _check_vector(command: Command, matrix: Matrix, entries: list[str]) -> list[str]:
    if len(entries) != len(matrix.columns):
        raise command.error(f"The vector has {len(entries)} entries, not {len(matrix.columns)}.")
    return entries


def _apply_types(command: Command, matrix: Matrix, listing: str) -> None:
    before, *parts = _TYPE.split(listing)
    if before.strip():
        raise command.error("Types are listed as in 'ord: 1 4-6, unord: 2 3'.")
    for kind, members in zip(parts[::2], parts[1::2], strict=True):
        is_ordered = unquote_label(kind).lower() in _ORDERED
        change = matrix.ordered.update if is_ordered else matrix.ordered.difference_update
        change(_members(command, matrix, members))


def _members(command: Command, matrix: Matrix, listing: str) -> list[int]:
    r"""Read a list such as `1 4-9\3 12-. other_set` as positions from 0."""
    width = len(matrix.columns)
    members: set[int] = set()
    for first, last, step, word in _MEMBER.findall(listing):
        if word:
            members.update(_named_members(command, matrix, unquote_label(word)))
            continue
        low, high = (width if end == "." else int(end) for end in (first, last or first))
        if not 1 <= low <= high <= width:
            span = f"{low}-{high}" if last else low
            raise command.error(f"{command.name.upper()} lists {span}, but NCHAR is {width}.")
        members.update(range(low - 1, high, int(step or 1)))
    return sorted(members)


def _named_members(command: Command, matrix: Matrix, word: str) -> list[int]:
    key = fold_name(word)
    for name, members in matrix.sets.items():
        if fold_name(name) == key:
            return members
    if named := [position for position, name in matrix.names.items() if fold_name(name) == key]:
        return named
    if key == "all":
        return list(range(len(matrix.columns)))
    if key in _SETS_THAT_PAUP_COMPUTES:
        return []
    raise command.error(f"{excerpt(word)} is not a character, a range or a character set.")
