"""From a path to text and back, and which format a text is in."""

import gzip
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory

from phylo_ppl.data import limits
from phylo_ppl.data.errors import DataError, line_at
from phylo_ppl.data.syntax import GAP

type FilePath = str | PathLike[str]

_CHUNK_BYTES = 2**24
_TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}
_SIGNATURES = {
    "nexus": re.compile(rf"{GAP}(?:#nexus|begin\s++\w++\s*+;)", re.IGNORECASE),
    "newick": re.compile(rf"(?:\s*+\d++(?:[ \t]++\d++)?+[ \t]*+\n)?+{GAP}\((?![^(),\n]*+\))"),
    "revbayes log": re.compile(r"\s*+Iteration\t"),
    "fasta": re.compile(r"\s*+>"),
    "phylip": re.compile(r"\s*+\d++[ \t]++\d++[ \tIS]*+(?:\([^()\n]*+\)[ \t]*+)?+\n"),
    "tnt": re.compile(r"(?:[^;]*+;)*?\s*+(?:xread|tread)(?![^\s'(])", re.IGNORECASE),
}
_OTHER_FILES = {
    rb"\{\\rtf": "rich text (RTF). Save it as plain text",
    rb"(?i)\s*+<(?:!doctype html|html)": "a web page. Download the raw file that it shows",
    rb"\s*+<\?xml": "XML, such as NeXML or phyloXML. Export it as NEXUS, Newick or CSV",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with 'git lfs pull'",
    rb"\xd0\xcf\x11\xe0": "an old Office file, such as .xls. Save it as .xlsx or as text",
    rb"PK\x03\x04|BZh\d1AY|\xfd7zXZ": "a zip, bzip2 or xz archive. Unpack it; only gzip is read",
}


@contextmanager
def errors_in(path: FilePath) -> Iterator[None]:
    """Add the name of a file to the errors raised while it is read."""
    try:
        yield
    except DataError as error:
        error.path = fspath(path)
        raise


def read_bytes(path: FilePath) -> bytes:
    """Return a file's content, decompressed if it is gzip."""
    path = Path(path).expanduser()
    limits.enforce("MAX_FILE_BYTES", path.stat().st_size, "bytes in the file")
    chunks: list[bytes] = []
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        try:
            while chunk := stream.read(_CHUNK_BYTES):
                chunks.append(chunk)
                limits.enforce("MAX_FILE_BYTES", sum(map(len, chunks)), "bytes once decompressed")
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DataError(f"The gzip file is damaged or cut short ({error}).") from None
    return b"".join(chunks)


def decode(content: bytes, encoding: str | None) -> str:
    """Return text with Unix line ends. A byte-order mark decides, then UTF-8, then Windows-1252."""
    from bs4 import UnicodeDammit

    for start, kind in _OTHER_FILES.items():
        if re.match(start, content):
            raise DataError(f"This is {kind}.", 1)
    encodings = [encoding] if encoding else ["utf-8", "windows-1252", "latin-1"]
    # The line end keeps an empty file from being logged as undecodable.
    decoded = UnicodeDammit(content or b"\n", user_encodings=encodings)
    if encoding and decoded.original_encoding != decoded.find_codec(encoding):
        raise DataError(f"The file cannot be read with encoding={encoding!r}.")
    text = (decoded.unicode_markup or "").removesuffix("\x1a")  # DOS's end-of-file mark
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise DataError(
            "This is not plain text. Save it as UTF-8 text (or a workbook as .xlsx), or name its "
            "encoding, as in encoding='utf-16-le'.",
            line_at(text, text.index("\0")),
        )
    if not text or text.isspace():
        raise DataError("The file is empty.", 1)
    return text


def identify(text: str, path: FilePath) -> str:
    """Name a text's format from how it begins; "table" if it has no other signature."""
    named_as_table = not _TABLE_SUFFIXES.isdisjoint(map(str.lower, Path(path).suffixes))
    for name, signature in _SIGNATURES.items():
        if signature.match(text) and (name == "nexus" or not named_as_table):
            return name
    return "table"


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Give a temporary path that takes the place of `path` once it is written whole."""
    path = Path(path).expanduser().resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to write {path.name} in.")
    with TemporaryDirectory(dir=path.parent, prefix=".writing-") as folder:
        yield Path(folder, path.name)
        Path(folder, path.name).replace(path)


def write_text(path: FilePath, text: str | Iterable[str]) -> None:
    """Save text, or its parts in turn, as UTF-8; compressed if the name ends in `.gz`."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        is_gzip = temporary.suffix == ".gz"
        with gzip.GzipFile("", "wb", 6, file, mtime=0) if is_gzip else file as stream:
            stream.writelines(map(str.encode, [text] if isinstance(text, str) else text))
