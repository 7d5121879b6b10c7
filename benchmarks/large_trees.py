"""Show that reading a tree and taking a gradient is linear in tips, and compiling is constant.

    uv run python benchmarks/large_trees.py

Each row is a process of its own with no compilation cache; its memory is the whole process's peak.
"""

import os
import tempfile
from pathlib import Path

from harness import in_new_process, measure, peak_megabytes, seconds_a_call
from reading import ladder


def balanced(num_tips):
    level = [f"Genus_species{tip}" for tip in range(num_tips)]
    while len(level) > 1:
        pairs = [f"({a}:1.0,{b}:1.5)" for a, b in zip(level[::2], level[1::2], strict=False)]
        level = pairs + level[2 * len(pairs) :]
    return level[0] + ";"


def read_and_differentiate(path):
    import jax
    import numpy as np

    import phylo_ppl as pp

    reading = measure(pp.read_tree, path)
    tips = np.eye(2)[np.random.default_rng(1).integers(2, size=reading.result.num_tips)]
    rates = pp.rates.hidden(pp.rates.equal([0.01, 0.1], 2), 0.02)

    def log_prob(rates, tree, tips):
        return pp.PhyloCTMC(tree, rates, classes=2).log_prob(tips)

    gradient = jax.jit(jax.value_and_grad(log_prob))
    arguments = jax.device_put((rates, reading.result, tips))
    first = measure(gradient, *arguments)
    assert np.isfinite(first.result[1]).all()
    return reading.cpu, first.cpu, seconds_a_call(gradient, *arguments), peak_megabytes()


def main():
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "0"
    print(f"{'4 states':24}{'reading':>10}{'first call':>12}{'gradient':>12}{'memory':>10}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tree.nwk"
        for shape in (balanced, ladder):
            for size in (10_000, 100_000):
                path.write_text(shape(size))
                reading, first, again, memory = in_new_process(read_and_differentiate, path)
                print(
                    f"{f'{size:,} tips, {shape.__name__}':24}{reading:8.2f} s{first:10.2f} s"
                    f"{again * 1e3:9.1f} ms{memory:7.0f} MB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
