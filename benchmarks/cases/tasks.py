"""What a case is, and how each piece of its work is timed."""

import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from harness import measure, peak_megabytes, seconds_a_call

_BRIEF = 0.5  # CPU seconds, below which a warm call is repeated


@dataclass(frozen=True)
class Task:
    """One row of a table. A case is a generator of tasks, and is sent the result of each."""

    work: str
    call: Callable
    peers: Callable | None = None
    """Returns, by each peer's name, its `seconds` and any `value` or `amount`."""
    value: Callable | None = None
    """From the result to a number that the peers must agree on."""
    amount: Callable | None = None
    """From the result to how much was achieved, where a peer achieves more or less."""
    measured_by: Callable | None = None
    """Replaces the timing of `call` in this process, as a command needs."""


def table_of(cases):
    """Bind each case, given by name as its input in words, its generator and the arguments."""
    return {name: (words, partial(*rest)) for name, (words, *rest) in cases.items()}


def run(case, path, with_peers):
    """Time a case's tasks, and add a line of JSON to a file as each ends."""
    warnings.filterwarnings("ignore", ".* may not have converged")  # The chains are short.
    tasks, result = case(), None
    while True:
        try:
            task = tasks.send(result)
        except StopIteration:
            return
        row, result = (task.measured_by or _cold_and_warm)(task.call)
        row |= {"work": task.work, "amount": task.amount and float(task.amount(result))}
        if with_peers and task.peers:
            row |= _beside(task.peers(), task.value and float(task.value(result)))
        with path.open("a") as file:
            print(json.dumps(row), file=file)


def _cold_and_warm(call):
    cold, warm = measure(call), measure(call)
    seconds = seconds_a_call(call, seconds=0.03) if warm.cpu < _BRIEF else warm.cpu
    row = {"cold_wall": cold.wall, "cold": cold.cpu, "warm": seconds}
    return row | {"megabytes": peak_megabytes()}, cold.result


def _beside(peers, value):
    name = min(peers, key=lambda name: peers[name]["seconds"] / peers[name].get("amount", 1))
    peer = peers[name]
    row = {"peer": name, "peer_seconds": peer["seconds"], "peer_amount": peer.get("amount")}
    return row if value is None else row | {"difference": abs(peer["value"] / value - 1)}
