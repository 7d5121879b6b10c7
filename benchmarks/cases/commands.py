"""The command line"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import peak_megabytes

import phylo_ppl as pp
from cases import inputs
from cases.tasks import Task, table_of


def twice(call):
    """Time a command with an empty disk cache, and again with what it left there."""

    def once():
        cpu, wall = sum(os.times()[2:4]), time.perf_counter()
        call()
        return sum(os.times()[2:4]) - cpu, time.perf_counter() - wall

    (cold, wall), (warm, _) = once(), once()
    megabytes = peak_megabytes(resource.RUSAGE_CHILDREN)
    return {"cold_wall": wall, "cold": cold, "warm": warm, "megabytes": megabytes}, None


def command(words, shape="Yule", num_tips=100):
    tree = inputs.tree(shape, num_tips)
    table = inputs.measurements(tree).assign(state=inputs.codes(tree, 2, 4 * inputs.SLOW)[0])
    with tempfile.TemporaryDirectory() as folder:
        pp.write_tree(tree, Path(folder, "TREE"), format="newick")
        columns = ["x", "y"] if "pgls" in words else ["state"]
        table[columns].to_csv(Path(folder, "DATA"), index_label="taxon")
        line = [sys.executable, "-m", "phylo_ppl", *words.split()]
        if words.startswith(("fit", "demo")):
            line += ["--out", "out", "--overwrite", "--seed", "1", "--quiet"]
        yield Task(
            f"`{words}`",
            lambda: subprocess.run(line, cwd=folder, check=True, stdout=subprocess.DEVNULL),
            measured_by=twice,
        )


CASES = table_of(
    {
        "cli-help": ("", command, "--help"),
        "cli-check": ("40,000 tips, ladder", command, "check TREE DATA", "ladder", 40_000),
        "cli-demo": ("100 tips", command, "demo"),
        "cli-bisse": ("100 tips, Yule", command, "fit TREE DATA --model bisse"),
    }
)
