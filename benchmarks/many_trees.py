"""Fit hidden rates on 100 primate trees, and check that Dask and a checkpoint give those draws.

    uv run python benchmarks/many_trees.py local fits.nc    # first: times the fit, and saves it
    uv run python benchmarks/many_trees.py dask fits.nc
    uv run python benchmarks/many_trees.py resume fits.nc

`local` runs in a fresh process with an empty compilation cache. Its wall time counts starting
Python, reading, `fit_trees` and the check of convergence. A tree's draws depend on its position
only, so a run on the first trees can be compared with the whole.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import re
import signal
import tempfile
import threading
import time
import warnings
from pathlib import Path

from harness import in_new_process, measure, peak_megabytes

SECONDS_BETWEEN_SAVES = 3


def fit(num_trees, **options):
    import phylo_ppl as pp

    trees = pp.read_trees(pp.datasets.path("primates_posterior/primates-100.nex"))
    table = pp.datasets.path("primates_posterior/primates-social.csv")
    trait, options = pp.read_characters(table, columns="S"), {"progress_bar": False} | options
    with warnings.catch_warnings(action="ignore", category=pp.ConvergenceWarning):
        return pp.fit_trees(pp.models.hidden_rates(), trees[:num_trees], trait, seed=1, **options)


def compared(fits, path):
    import phylo_ppl as pp

    groups, saved = ("posterior", "sample_stats"), pp.load(path)
    same = sum(all(fits[n][g].equals(saved[n][g]) for g in groups) for n in fits.labels)
    return f"{same} of {len(fits)} trees have the same draws"


def analyse(path, num_trees, began):
    import phylo_ppl as pp

    fits = fit(num_trees)
    wall, cpu = time.time() - began, time.process_time()
    print(f"fit_trees: {wall:.0f} s, {cpu:.0f} CPU s, {peak_megabytes():.0f} MB")
    table = pp.convergence_table(fits)
    print(f"{(table['problems'] == '').sum()} trees converged", *pp.convergence_problems(fits))
    print(table.describe().loc[["min", "50%", "max"]])
    for summary in (pp.clade_states, pp.clade_changes):
        cost = measure(summary, pp.models.hidden_rates(), fits, progress_bar=False)
        print(f"{summary.__name__}: {cost.wall:.1f} s")
    print(f"save: {measure(pp.save, fits, path).wall:.1f} s, {path.stat().st_size / 1e6:.0f} MB")


def local(path, num_trees):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        in_new_process(analyse, path, num_trees, time.time())


def done_by(progress):
    """Read the iterations made and wanted off the text of a progress bar."""
    return tuple(map(int, [(0, 1), *re.findall(r"(\d+)/(\d+) ", progress)][-1]))


def dask(path, num_trees):
    from distributed import Client, LocalCluster

    workers = {"n_workers": 2, "threads_per_worker": 1, "silence_logs": 100}
    with (
        LocalCluster(host="127.0.0.1", dashboard_address=None, **workers) as cluster,
        Client(cluster) as client,
    ):
        print("two workers:", compared(fit(num_trees, client=client), path), flush=True)
        victim, bar, killed_at = min(client.run(os.getpid).values()), io.StringIO(), []

        def kill_midway():
            while (done := done_by(bar.getvalue()))[0] < done[1] / 2:
                time.sleep(0.5)
            os.kill(victim, signal.SIGKILL)
            killed_at.append(done[0] / done[1])

        threading.Thread(target=kill_midway, daemon=True).start()
        with contextlib.redirect_stderr(bar):
            fits = fit(num_trees, client=client, progress_bar=True)
        print(f"one killed at {killed_at[0]:.0%}:", compared(fits, path))


def fit_with_log(num_trees, folder, log):
    with log.open("w") as file, contextlib.redirect_stderr(file):
        saving = {"checkpoint": folder, "checkpoint_seconds": SECONDS_BETWEEN_SAVES}
        fit(num_trees, progress_bar=True, **saving)


def resume(path, num_trees):
    import numpy as np

    with tempfile.TemporaryDirectory() as name:
        folder, log = Path(name, "checkpoint"), Path(name, "log")
        log.touch()
        spawn = multiprocessing.get_context("spawn")
        (process := spawn.Process(target=fit_with_log, args=(num_trees, folder, log))).start()
        while (done := done_by(log.read_text()))[0] < done[1] / 2 and process.is_alive():
            time.sleep(0.05)
        process.kill()
        chunks = sorted(folder.glob("chunk-*"))
        age = time.time() - chunks[-1].stat().st_mtime
        contents = [json.loads(np.load(chunk)["contents"].item()) for chunk in chunks]
        sizes = [sum(one["end"] - one["start"] for one in c["stretches"]) for c in contents]
        print(
            f"killed after {done[0]} of {done[1]} iterations, {age:.1f} s after a save; "
            f"lost {done[0] - sum(sizes)}, where the chunks hold {sizes}"
        )
        print("resumed:", compared(fit(num_trees, checkpoint=folder), path))


if __name__ == "__main__":
    steps = {step.__name__: step for step in (local, dask, resume)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("step", choices=steps)
    parser.add_argument("path", type=Path, help="where `local` saves its fits")
    parser.add_argument("--trees", type=int, default=100, help="use only the first so many")
    arguments = parser.parse_args()
    steps[arguments.step](arguments.path, arguments.trees)
