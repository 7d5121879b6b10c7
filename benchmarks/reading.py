"""Time the tree readers beside DendroPy, and show that time and memory grow linearly.

    uv run python benchmarks/reading.py

Each reading runs in a process of its own, so that its peak memory can be measured. Imports are
not timed. Times are CPU seconds, and memory is the peak above that of the idle process.
"""

import random
import tempfile
import time
from pathlib import Path

from harness import in_new_process, peak_megabytes


def random_newick(labels, rng):
    """Join random pairs of subtrees."""
    subtrees = list(labels)
    while len(subtrees) > 1:
        pair = []
        for _ in range(2):
            chosen = rng.randrange(len(subtrees))
            subtrees[chosen], subtrees[-1] = subtrees[-1], subtrees[chosen]
            pair.append(f"{subtrees.pop()}:{rng.random():.9f}")
        subtrees.append(f"({pair[0]},{pair[1]})")
    return subtrees[0] + ";"


def one_tree(num_tips):
    return random_newick((f"Genus_species{tip}" for tip in range(num_tips)), random.Random(1))


def ladder(num_tips):
    rungs = "".join(f",Genus_species{tip}:{tip}.5):1.0" for tip in range(1, num_tips))
    return "(" * (num_tips - 1) + "Genus_species0:1.5" + rungs + ";"


def posterior_sample(num_trees, num_tips=233):
    rng = random.Random(1)
    numbers = range(1, num_tips + 1)
    translation = ",\n".join(f"{tip} Genus_species{tip}" for tip in numbers)
    trees = "".join(
        f"tree STATE_{state} = [&R] {random_newick(numbers, rng)}\n" for state in range(num_trees)
    )
    return f"#NEXUS\nbegin trees;\ntranslate\n{translation};\n{trees}end;\n"


def load_reader(program):
    if program == "DendroPy":
        import dendropy

        return lambda path: dendropy.TreeList.get(
            path=path, schema=path.suffix[1:], preserve_underscores=True
        )
    from phylo_ppl.io import read_trees

    return read_trees


def read_once(program, path):
    read = load_reader(program)
    warm_up = path.with_name("small.newick")
    warm_up.write_text(one_tree(10))
    read(warm_up)
    idle = peak_megabytes()
    start = time.process_time()
    read(path)
    seconds = time.process_time() - start
    return seconds, peak_megabytes() - idle


def save(make, size, path):
    path.write_text(make(size))


def main():
    cases = [
        ("tips, random tree", one_tree, 100_000, "newick", True),
        ("tips, ladder", ladder, 100_000, "newick", False),  # too deep for DendroPy
        ("trees of 233 tips", posterior_sample, 1_000, "nexus", True),
    ]
    print(f"{'':30}{'phylo_ppl':>20}{'DendroPy':>20}{'ratio':>8}")
    with tempfile.TemporaryDirectory() as folder:
        for title, make, base_size, schema, compare in cases:
            for size in (base_size, 10 * base_size):
                path = Path(folder) / f"trees.{schema}"
                in_new_process(save, make, size, path)
                seconds, megabytes = in_new_process(read_once, "phylo_ppl", path)
                row = f"{f'{size:,} {title}':30}{seconds:9.2f} s{megabytes:6.0f} MB"
                if compare and size == base_size:
                    peer, megabytes = in_new_process(read_once, "DendroPy", path)
                    row += f"{peer:9.2f} s{megabytes:6.0f} MB{peer / seconds:7.1f}x"
                print(row, flush=True)


if __name__ == "__main__":
    main()
