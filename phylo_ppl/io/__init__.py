"""Reading and writing trees, character matrices and trait tables."""

from phylo_ppl.io.characters import read_characters, read_traits
from phylo_ppl.io.check import Report, check_files
from phylo_ppl.io.csv_tables import write_csv
from phylo_ppl.io.trees import read_tree, read_trees
from phylo_ppl.io.writers import format_nexus_trees, write_characters, write_tree, write_trees

__all__ = [
    "Report",
    "check_files",
    "format_nexus_trees",
    "read_characters",
    "read_traits",
    "read_tree",
    "read_trees",
    "write_characters",
    "write_csv",
    "write_tree",
    "write_trees",
]
