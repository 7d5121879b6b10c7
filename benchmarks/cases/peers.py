"""Calls of R's packages that take a line or two. Longer ones are in the other benchmarks."""

import tempfile
from pathlib import Path

from harness import run_r

_TIMED = """
call <- function() found <<- {call}
report("{name} seconds", seconds_a_call(call, 0.05))
"""


def in_r(calls, tree=None, setup="", value=None, **variables):
    """Return a function that times R expressions, given by package.

    They can use `tree`, whose tips are in our order, and `tree_file`. `value` is an expression of
    what a call `found`.
    """

    def peers():
        script = setup + "".join(
            _TIMED.format(name=name, call=call)
            + (f'report("{name} value", {value})' if value else "")
            for name, call in calls.items()
        )
        if tree is None:
            reported = run_r(script, **variables)
        else:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "tree.nwk")
                path.write_text(tree.to_newick().removeprefix("[&R] "))
                reported = run_r(_READ_TREE + script, tree_file=path, **variables)
        fields = ["seconds", "value"] if value else ["seconds"]
        return {name: {field: reported[f"{name} {field}"] for field in fields} for name in calls}

    return peers


_READ_TREE = """
tree <- castor::read_tree(file = tree_file)
is_tip <- tree$edge[, 2] <= length(tree$tip.label)
tree$edge[is_tip, 2] <- as.integer(rank(tree$tip.label))[tree$edge[is_tip, 2]]
tree$tip.label <- sort(tree$tip.label)
"""
