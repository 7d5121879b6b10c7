"""The key-value pairs that BEAST, MrBayes, RevBayes and NHX put in a node's comments."""

import re

from phylo_ppl.data.syntax import COMMENTS, unquote_label

type Annotation = float | str | bool | tuple["Annotation", ...]

_TOKEN = re.compile(r""""[^"]*+"|[{},=]|[^{},="]++""")


def parse_annotations(comments: str) -> dict[str, Annotation]:
    """Read the `[&key=value,...]` and `[&&NHX:key=value:...]` comments of one node.

    Examples
    --------
    >>> parse_annotations('[&rate=0.5,HPD={1,2.5},area="Old World"][a remark]')
    {'rate': 0.5, 'HPD': (1.0, 2.5), 'area': 'Old World'}
    """
    annotations: dict[str, Annotation] = {}
    for comment in COMMENTS.findall(comments):
        if comment.startswith("[&&NHX:"):
            pairs = (pair.partition("=") for pair in comment[len("[&&NHX:") : -1].split(":"))
            annotations.update((key, _parse_scalar(value)) for key, _, value in pairs)
        elif comment.startswith("[&"):
            annotations.update(_parse_pairs(comment[2:-1]))
    return annotations


def _parse_pairs(text: str) -> dict[str, Annotation]:
    pairs: dict[str, Annotation] = {}
    key = None
    open_lists: list[list[Annotation]] = [[]]
    for token in filter(None, map(str.strip, [*_TOKEN.findall(text), ","])):
        if key is None:
            key = None if token == "," else unquote_label(token)
        elif token == "{":
            open_lists.append([])
        elif token == "}" and len(open_lists) > 1:
            closed = tuple(open_lists.pop())
            open_lists[-1].append(closed)
        elif token == "," and len(open_lists) == 1:
            pairs[key] = open_lists[0][0] if open_lists[0] else True
            key, open_lists = None, [[]]
        elif token not in ",=":
            open_lists[-1].append(_parse_scalar(token))
    return pairs


def _parse_scalar(token: str) -> float | str:
    try:
        return unquote_label(token) if "_" in token else float(token)
    except ValueError:
        return unquote_label(token)
