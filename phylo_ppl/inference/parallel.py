"""Long work on all cores, with a progress bar. Compiled code runs without Python's lock."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib import import_module

from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from phylo_ppl._jax_setup import usable_cores
from phylo_ppl.devices import on_cpu

type Report = Callable[[int], None]


class _Abandoned(Exception):
    """Ends a thread whose result is no longer wanted."""


@contextmanager
def progress(description: str, total: int, show: bool, delay: float = 0) -> Iterator[tqdm]:
    """Show a progress bar, after `delay` seconds."""
    with tqdm(desc=description, total=total, disable=not show, delay=delay, unit=" draws") as bar:
        yield bar


@cache
def _blas() -> ThreadpoolController:
    import_module("scipy.linalg")  # Only a library that is loaded can be found.
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep BLAS to one core in all threads.

    L-BFGS-B's tiny triangular solves wake all of OpenBLAS's threads, which then spin. When the
    cores are busy, as our own threads keep them, that takes ten times as long as the search.
    """
    with _blas().limit(limits=1):
        yield


def in_threads[Task, Result](
    work: Callable[[Task, Report], Result], tasks: Sequence[Task], bar: tqdm
) -> Iterator[Result]:
    """Yield ``work(task, report)`` in order. Ctrl-C or an error stops all at their next report."""
    abandoned, lock = threading.Event(), threading.Lock()

    def report(count: int) -> None:
        if abandoned.is_set():
            raise _Abandoned
        with lock:
            bar.update(count)

    cores, work = usable_cores(), on_cpu(work)
    with ThreadPoolExecutor(cores) as pool:
        try:
            # Tasks are handed out a few at a time, so that unread results cannot pile up.
            running = [pool.submit(work, task, report) for task in tasks[: 2 * cores]]
            for upcoming in range(2 * cores, 2 * cores + len(tasks)):
                yield running.pop(0).result()
                running += [pool.submit(work, t, report) for t in tasks[upcoming : upcoming + 1]]
        finally:
            abandoned.set()
            pool.shutdown(cancel_futures=True)
