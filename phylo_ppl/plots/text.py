"""Users' names as plain text, and how much room they take."""

import re
from collections.abc import Iterable
from typing import Any

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Properties that stop Matplotlib from reading a `$` or a backslash as mathematics."""

FONT_SIZE = 9.0
INK = "#222222"

_SPECIES = re.compile(r"[A-Z][a-z]*\.?(?:[_ ][a-z][a-z-]+){1,2}")
_LONGEST_LABEL = 60
_MOST_MEASURED = 12
_HINTING = 1.04  # text drawn on pixels can be this much wider than its outline


def is_species(name: str) -> bool:
    """Whether a name has the form of a Latin binomial or trinomial, which is set in italics."""
    return _SPECIES.fullmatch(name) is not None


def tip_label(name: str) -> str:
    """Return a name as written; but with spaces in a species' name, and cut if it is very long."""
    if is_species(name):
        name = name.replace("_", " ")
    return name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…"


def widest(texts: Iterable[str], size: float) -> float:
    """Return the width in points of the widest text, judged by the longest few."""
    lines = sorted((line for text in texts for line in text.splitlines()), key=len)
    font = FontProperties(size=size)
    measure = text_to_path.get_text_width_height_descent
    widths = [measure(line, font, False)[0] for line in lines[-_MOST_MEASURED:]]
    return _HINTING * max(widths, default=0.0)


def short_number(value: float, digits: int = 2) -> str:
    """Round to significant digits, with an exponent only where the plain form would be long."""
    return f"{float(f'{value:.{digits}g}'):g}"
