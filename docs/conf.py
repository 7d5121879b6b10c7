"""Sphinx settings. The site's source is the repository, so that links work there and here."""

import re
import shutil
from collections import defaultdict
from importlib import import_module
from inspect import isclass, ismodule
from pathlib import Path

import jupytext

import phylo_ppl as pp

project = html_title = "phylo_ppl"
root_doc = "README"
source_suffix = {".md": "markdown", ".py": "markdown", ".rst": "restructuredtext"}
include_patterns = ["README.md", "docs/*.md", "docs/api/*.rst", "tutorials/*.py", "models/*.py"]
exclude_patterns = [".*", "site"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]

myst_heading_anchors = 3
default_role = "py:obj"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autosummary_generate = False
napoleon_use_ivar = True
napoleon_use_param = napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"
add_module_names = True

html_theme = "furo"
html_copy_source = html_show_copyright = False

DOCS = Path(__file__).parent
SUBJECTS = {
    "data": "Trees and characters",
    "io": "Files",
    "distributions": "Distributions",
    "inference": "Fitting",
    "analyses": "Analyses",
    "maps": "Stochastic maps",
    "simulation": "Simulation",
    "plots": "Plots",
    "report": "Reports",
}


def toctree(entries, caption="", options=":hidden:"):
    lines = ["```{toctree}", *([f":caption: {caption}"] if caption else []), options, "", *entries]
    return "\n\n" + "\n".join([*lines, "```"]) + "\n"


def api_pages():
    """Return the public names by page: a namespace such as `pp.models` has a page of its own."""
    pages = defaultdict(list)
    seen = {id(getattr(pp, name)) for name in pp.__all__}
    for name in pp.__all__:
        if not ismodule(found := getattr(pp, name)):
            home = found.__module__.split(".")[1]
            pages[home].append((pp, name))
        else:
            members = [n for n in found.__all__ if id(getattr(found, n)) not in seen]
            pages[name] += [(found, n) for n in members if callable(getattr(found, n))]
    report = import_module("phylo_ppl.report")
    pages["report"] += [(report, n) for n in report.__all__ if isclass(getattr(report, n))]
    return {name: pages[name] for name in [*SUBJECTS, *sorted(pages)]}


def write_api(app):
    shutil.rmtree(folder := DOCS / "api", ignore_errors=True)
    folder.mkdir()
    for page, members in api_pages().items():
        title = SUBJECTS.get(page, f"pp.{page}")
        names = [f"{module.__name__}.{name}" for module, name in members]
        lines = [title, "=" * len(title), "", ".. autosummary::", "   :signatures: none", ""]
        lines += [f"   ~{name}" for name in names]
        for name, member in zip(names, members, strict=True):
            is_class = isclass(getattr(*member))
            lines += ["", f".. auto{'class' if is_class else 'function'}:: {name}"]
            lines += ["   :members:"] if is_class else []
        (folder / f"{page}.rst").write_text("\n".join(lines) + "\n", encoding="utf-8")


def as_page(app, name, source):
    """Show scripts as pages, and make the site's contents from the README's tables."""
    text = source[0]
    if name.startswith("tutorials/"):
        notebook = jupytext.reads(text, "py:percent")
        notebook.metadata["jupytext"] = {"notebook_metadata_filter": "-all"}
        notebook.metadata["jupytext"]["main_language"] = "python"
        text = jupytext.writes(notebook, "md")
    elif name.startswith("models/"):
        text = f"# {Path(name).name}.py\n\n```python\n{text}```\n"
    elif name == "docs/examples":
        text += toctree(["/tutorials/*", "/models/*"], options=":hidden:\n:glob:")
    elif name == root_doc:
        for caption, table in re.findall(r"^\| (.*) \| Covers \|\n((?:\|.*\n)+)", text, re.M):
            pages = re.findall(r"^\| \[(.*?)\]\((.*?)\.md\)", table, re.M)
            text += toctree([f"{title} <{page}>" for title, page in pages], caption)
        text += toctree([f"docs/api/{page}" for page in api_pages()], "API reference")
    source[0] = text


def write_index(app, error):
    if error is None:
        shutil.copyfile(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app):
    app.connect("builder-inited", write_api)
    app.connect("source-read", as_page)
    app.connect("build-finished", write_index)
