"""What the sections of a report are made of. All their text is plain text, never HTML."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure


@dataclass(frozen=True)
class Heading:
    """Starts a part of the page, which the table of contents links to."""

    text: str


@dataclass(frozen=True)
class Text:
    """A paragraph; or, if `verbatim`, lines in a fixed-width font."""

    text: str
    verbatim: bool = False


@dataclass(frozen=True)
class Caution:
    """A reason to doubt the results. It is repeated at the top of the page and on the terminal."""

    text: str


@dataclass(frozen=True)
class Facts:
    """Short labelled values."""

    items: Mapping[str, object]


@dataclass(frozen=True)
class Table:
    """Saved whole as `tables/<name>.csv`. The page shows its first rows, unless `file_only`."""

    name: str
    table: pd.DataFrame | xr.DataArray
    caption: str
    file_only: bool = False


@dataclass(frozen=True)
class Picture:
    """Shown on the page, and saved as `figures/<name>.pdf`."""

    name: str
    plot: Axes | Figure
    caption: str


@dataclass(frozen=True)
class File:
    """Any other file, such as `trees/maps.nex`. `write` is given the path to save it at."""

    name: str
    write: Callable[[Path], object]
    caption: str


type Block = Heading | Text | Caution | Facts | Table | Picture | File
