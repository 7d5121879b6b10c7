"""Inputs made from a seed with NumPy alone, so that making them compiles nothing."""

import numpy as np
import pandas as pd

import phylo_ppl as pp

SLOW, FAST = 0.05, 5.0  # expected changes on a branch of mean length


def tree(shape, num_tips, seed=1):
    """Return a dated "Yule", "coalescent", "ladder" or "bushy" tree of height 1."""
    rng = np.random.default_rng(seed)
    parent, ages, lineages = [-1] * num_tips, [0.0] * num_tips, list(range(num_tips))
    while (count := len(lineages)) > 1:
        rate = {"coalescent": count * (count - 1), "ladder": 1}.get(shape, count)
        ages.append(ages[-1] + rng.exponential(1 / rate))
        for _ in range(min(count, rng.integers(2, 20)) if shape == "bushy" else 2):
            chosen = -1 if shape == "ladder" else rng.integers(len(lineages))
            lineages[chosen], lineages[-1] = lineages[-1], lineages[chosen]
            parent[lineages.pop()] = len(parent)
        lineages.append(len(parent))
        parent.append(-1)
    lengths = (np.take(ages, parent) - ages) / ages[-1]
    return pp.Tree.from_parents(parent, lengths, [f"taxon_{n:06}" for n in range(num_tips)])


def rates(tree, num_states, speed=SLOW):
    """Return a matrix whose rates all differ."""
    matrix = np.random.default_rng(2).gamma(4, size=(num_states, num_states))
    np.fill_diagonal(matrix, 0)
    return matrix / matrix.sum(1).mean() * speed * tree.num_nodes / tree.length


def codes(tree, num_states, speed=SLOW, count=1):
    """Return states as (characters, tips), where each change is to a state drawn anew."""
    rng = np.random.default_rng(3)
    kept = np.exp(-speed * tree.num_nodes / tree.length * tree.branch_lengths)
    states = rng.integers(num_states, size=(tree.num_nodes, count), dtype=np.int8)
    for node in reversed(range(tree.root)):
        np.copyto(states[node], states[tree.parent[node]], where=rng.random(count) < kept[node])
    return states[: tree.num_tips].T


def characters(tree, num_states, speed=SLOW, count=1):
    tips = np.eye(num_states)[codes(tree, num_states, speed, count)]
    return pp.Characters.from_tips(tree, tips[0] if count == 1 else tips)


def sequences(tree, speed, count):
    """Return an alignment as the text of a FASTA file."""
    letters = np.array(list("ACGT"))[codes(tree, 4, speed, count).T]
    rows = zip(tree.tip_names, map("".join, letters), strict=True)
    return "".join(f">{name}\n{row}\n" for name, row in rows)


def measurements(tree):
    """Return a table in which y depends on x, with Brownian and independent noise."""
    rng = np.random.default_rng(4)
    values = rng.normal(size=(tree.num_nodes, 2)) * np.sqrt(tree.branch_lengths)[:, None]
    for node in reversed(range(tree.root)):
        values[node] += values[tree.parent[node]]
    x, noise = values[: tree.num_tips].T + rng.normal(0, 0.4, (2, tree.num_tips))
    return pd.DataFrame({"x": x, "y": 1 + 0.5 * x + noise}, tree.tip_names)
