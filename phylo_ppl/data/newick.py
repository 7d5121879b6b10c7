"""Newick text to and from a table of nodes, without recursion."""

import math
import re
from collections.abc import Sequence
from itertools import islice

import numpy as np

from phylo_ppl.data import limits
from phylo_ppl.data.errors import DataError, excerpt, line_at
from phylo_ppl.data.nodes import NodeTable
from phylo_ppl.data.syntax import COMMENT, COMMENTS, GAP, QUOTED, quote_label, unquote_label

_WORD = r"""[^\s()\[\],:;'"][^\s()\[\],:;]*+"""
_BRANCH_FIELD = r"[-+.0-9eE]++|\{[^{}()\[\];]*+\}|NaN|NA"

# One match is one node: the brackets that open before it, its label and length, and the mark
# that ends it. Nodes therefore arrive in postorder. The last group takes what cannot be a node.
_NODE_WITHOUT_END = (
    rf"([\s(]*+(?:{COMMENT}[\s(]*+)*+)((?:{_WORD}(?:[ ]++{_WORD})*+|{QUOTED})?+)({GAP})"
    rf"(?::({GAP})({_BRANCH_FIELD})({GAP}))?+"
)
_NODE = re.compile(rf"{_NODE_WITHOUT_END}([,);])|(.+)", re.DOTALL)
_STRIDE = _NODE.groups + 1
_ROOTING = re.compile(r"\[&([RU])\]", re.IGNORECASE)


def parse_newick(text: str, start: int, end: int) -> NodeTable:
    """Parse the tree that runs from `start` to the ';' at `end`.

    The rows of the result are in the order in which the text closes them.
    """
    source = text[start : end + 1]
    limits.enforce("MAX_TIPS", _count_tips_if_large(source), "tips")
    parts = _NODE.split(source)
    openings, labels, after_label, before_length, fields, after_length, marks, rest = (
        parts[group::_STRIDE] for group in range(1, _STRIDE)
    )
    del parts

    def error_at(node: int, message: str) -> DataError:
        found = next(islice(_NODE.finditer(source), node, None))
        return DataError(message, line_at(text, start + found.end(2)))

    if rest[-1] is not None:
        readable = re.compile(_NODE_WITHOUT_END).match(rest[-1])
        offset = len(source) - len(rest[-1]) + (readable.end() if readable else 0)
        raise DataError(
            f"The tree cannot be read at {excerpt(source[offset:])}, where a ',' or ')' or a "
            "branch length should be. A name with brackets, colons or commas needs single quotes.",
            line_at(text, start + offset),
        )

    comments = rooting = None
    if "[" in source:
        preamble = re.match(GAP, source)
        rooting = _ROOTING.search(source, 0, preamble.end() if preamble else 0)
        # Comments ahead of the first bracket describe the tree, not its first tip.
        openings[0] = COMMENTS.sub("", openings[0])
        if source.find("[", preamble.end() if preamble else 0) >= 0:
            comments = _gather_comments(openings, after_label, before_length, after_length)
            openings = [COMMENTS.sub("", gap) if "[" in gap else gap for gap in openings]
    if "'" in source or '"' in source:
        labels = [unquote_label(label) for label in labels]

    try:
        parent = _find_parents(openings, marks)
        lengths = _parse_lengths(fields)
    except _NodeError as error:
        raise error_at(*error.args) from None
    mapped = "{" in source and any(field and field[0] == "{" for field in fields)
    return NodeTable(
        parent,
        lengths,
        labels,
        comments,
        branch_fields=[field or "" for field in fields] if mapped else None,
        rooted=rooting[1] in "Rr" if rooting else None,
    )


class _NodeError(Exception):
    """A node's position in the text and what is wrong with it."""


def _count_tips_if_large(source: str) -> int:
    """Count tips by their commas, so that an oversized tree is refused before it is parsed."""
    if source.count(",") < limits.MAX_TIPS:
        return 0
    return re.sub(f"{COMMENT}|{QUOTED}|{{[^{{}}]*+}}", "", source).count(",") + 1


def _gather_comments(*gaps: list[str | None]) -> list[str]:
    joined = ("".join(filter(None, around)) for around in zip(*gaps, strict=True))
    return ["".join(COMMENTS.findall(text)) if "[" in text else "" for text in joined]


def _find_parents(openings: list[str], marks: list[str]) -> np.ndarray:
    opened = np.array([opening.count("(") for opening in openings])
    closes = np.frombuffer("".join(marks).encode(), dtype=np.uint8) == ord(")")
    is_internal = np.concatenate([[False], closes[:-1]])
    depth = np.cumsum(opened - is_internal)

    if opened[0] == 0:
        raise _NodeError(0, "A Newick tree starts with '('.")
    if (misplaced := is_internal & (opened > 0)).any():
        raise _NodeError(misplaced.argmax(), "A ',' is missing between ')' and '('.")
    if (outside := depth[:-1] <= 0).any():
        raise _NodeError(outside.argmax(), "The tree goes on after its last ')': a '(' is missing.")
    if depth[-1] != 0:
        raise _NodeError(len(depth) - 1, f"The tree ends with {depth[-1]} '(' still open.")

    # Sorted by depth, siblings lie together and end at a ')'; the node after that is their parent.
    by_depth = np.argsort(depth, kind="stable")[1:]
    ends_family = closes[by_depth]
    parent = np.full(len(depth), -1)
    parent[by_depth] = by_depth[ends_family][np.cumsum(ends_family) - ends_family] + 1
    return parent


def _parse_lengths(fields: list[str | None]) -> np.ndarray:
    lengths = []
    for field in fields:
        try:
            lengths.append(float(field or "nan"))
        except ValueError:
            lengths.append(_parse_special_length(field or "", len(lengths)))
    return np.array(lengths)


def _parse_special_length(field: str, node: int) -> float:
    """Read R's NA, or add up the segments of a SIMMAP field."""
    if field == "NA":
        return math.nan
    try:
        segments = [float(segment.split(",", 1)[1]) for segment in field[1:-1].split(":")]
        if all(0 <= length < math.inf for length in segments):
            return sum(segments)
    except (ValueError, IndexError):
        pass
    raise _NodeError(
        node, f"{excerpt(field)} is neither a branch length nor a {{state,length:...}} history."
    )


def format_newick(nodes: NodeTable, preorder: np.ndarray) -> str:
    """Write a table of nodes as Newick; `preorder` ranks its rows in a depth-first walk."""
    fields = nodes.branch_fields or [
        "" if math.isnan(length) else repr(length) for length in nodes.lengths.tolist()
    ]
    comments = nodes.comments or [""] * len(fields)
    _check_texts("comments", nodes.comments, f"(?:{COMMENT})*+", "[&key=value]", len(preorder))
    _check_texts("branch_fields", nodes.branch_fields, _BRANCH_FIELD, "{a,0.5:b,1}", len(preorder))
    texts = [
        (label and quote_label(label)) + comment + (field and ":" + field)
        for label, comment, field in zip(nodes.labels, comments, fields, strict=True)
    ]

    parent, is_internal = nodes.parent.tolist(), (nodes.num_children > 0).tolist()
    pieces: list[str] = []
    open_nodes = [-1]
    for node in np.argsort(preorder).tolist():
        while open_nodes[-1] != parent[node]:
            pieces.append(")" + texts[open_nodes.pop()])
        if pieces and pieces[-1] != "(":
            pieces.append(",")
        pieces.append("(" if is_internal[node] else texts[node])
        if is_internal[node]:
            open_nodes.append(node)
    pieces.extend(")" + texts[node] for node in reversed(open_nodes[1:]))
    rooting = {None: "", True: "[&R] ", False: "[&U] "}[nodes.rooted]
    return rooting + "".join(pieces) + ";"


def _check_texts(
    argument: str, texts: Sequence[str] | None, pattern: str, example: str, num_nodes: int
) -> None:
    """Refuse text that would break out of its place in the tree."""
    if texts is None:
        return
    if len(texts) != num_nodes:
        raise DataError(f"{argument} has {len(texts)} entries for a tree of {num_nodes} nodes.")
    allowed = re.compile(pattern)
    for node, text in enumerate(texts):
        if text and not allowed.fullmatch(text):
            raise DataError(f"{argument}[{node}] is {excerpt(text)}; write it like {example!r}.")
