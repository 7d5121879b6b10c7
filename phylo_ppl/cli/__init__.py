"""The `phylo-ppl` command."""

from phylo_ppl.cli.commands import main

__all__ = ["main"]
