"""Many chains, advanced in short jobs so that they can be moved, saved and stopped at any time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from phylo_ppl.devices import Device, on_device
from phylo_ppl.inference import chains, lockstep
from phylo_ppl.inference.chains import Density, Stretch
from phylo_ppl.inference.jobs import Client, Job, work_through
from phylo_ppl.inference.kernel import Settings, State

# The draws do not depend on these. A job on a cluster or a GPU must be worth sending.
_SECONDS_A_LOCAL_JOB, _SECONDS_A_REMOTE_JOB = 0.5, 5.0


@dataclass(frozen=True)
class Start:
    """What decides where a chain begins, and so all of its draws."""

    density: Density
    settings: Settings
    seed: int
    number: int
    given: Mapping[str, Any]
    """The first values of any sites."""


@dataclass(eq=False)
class Chain:
    """A chain under way. `made` is replaced whole, so Ctrl-C cannot leave it half changed."""

    density: Density
    settings: Settings
    made: Stretch
    num_discarded: int = 0
    """The first iterations, which are not kept."""
    power: float | None = None
    """Of the likelihood."""
    improve: Callable[[State], State] | None = None
    """Finds a better start, as a part of the first job."""


def begin(
    starts: Sequence[Start], client: Client, power: float | None = None, device: Device = "cpu"
) -> Iterator[Chain]:
    """Yield a chain from each start. Where the data are impossible, raise in its place."""
    jobs: dict[int, Job] = {}
    if client is None and device == "cpu":
        jobs[-1] = partial(chains.compile_loop, starts[0].density, starts[0].settings, power)
    jobs |= {n: partial(chains.start_chain, **vars(start)) for n, start in enumerate(starts)}
    states: dict[int, State] = {}

    def take(position: int, state: State) -> None:
        states[position] = state
        if position >= 0 and not chains.is_finite(state):
            jobs.clear()

    work_through(list(jobs), lambda position: jobs.pop(position, None), take, client)
    for position, start in enumerate(starts):
        if not chains.is_finite(states[position]):
            raise chains.explain_start(start.density, states[position])
        arguments = start.density, start.settings
        better = partial(chains.improved, *arguments, start.seed, start.number)
        made, improve = Stretch(states[position]), None if start.given else better
        yield Chain(*arguments, made, start.settings.num_warmup, power, improve)


def advance(
    running: Sequence[Chain],
    until: int,
    client: Client,
    report: Callable[[int], object],
    device: Device = "cpu",
) -> None:
    """Bring each chain to `until` iterations. `report` hears of the number that each job made."""
    is_batched = device == "gpu"
    seconds = _SECONDS_A_LOCAL_JOB if client is None and not is_batched else _SECONDS_A_REMOTE_JOB

    def job(batch: list[Chain]) -> Job | None:
        if batch[0].made.end >= until:
            return None
        # The draws so far stay here.
        bare = [replace(chain, made=chain.made._replace(parts=())) for chain in batch]
        return partial(_run_on_gpu if is_batched else _run_alone, bare, until, seconds)

    def take(batch: list[Chain], stretches: list[Stretch]) -> None:
        count = (stretches[0].end - batch[0].made.end) * len(batch)
        for chain, stretch in zip(batch, stretches, strict=True):
            chain.made = chain.made.followed_by(stretch)
        report(count)

    batches = _batches(running) if is_batched else [[chain] for chain in running]
    work_through(batches, job, take, client, 1 if is_batched else None)


def _batches(running: Sequence[Chain]) -> Iterator[list[Chain]]:
    alike: dict[tuple, list[Chain]] = {}
    for chain in running:
        key = chain.density, chain.settings, chain.made.end, chain.num_discarded, chain.power
        alike.setdefault(key, []).append(chain)
    for own in alike.values():
        count = lockstep.num_batches(own[0].density, own[0].settings, len(own))
        yield from (own[first::count] for first in range(count))


def _so_far(chain: Chain) -> Stretch:
    if chain.improve is None or chain.made.end:
        return chain.made
    return Stretch(chain.improve(chain.made.state))


def _run_alone(batch: list[Chain], until: int, seconds: float) -> list[Stretch]:
    (chain,) = batch
    rest = until, chain.num_discarded, chain.power, seconds
    return [chains.extend(chain.density, chain.settings, _so_far(chain), *rest)]


def _run_on_gpu(batch: list[Chain], until: int, seconds: float) -> list[Stretch]:
    densities, made = [chain.density for chain in batch], list(map(_so_far, batch))
    rest = until, batch[0].num_discarded, batch[0].power, seconds
    with on_device("gpu"):
        return lockstep.extend(densities, batch[0].settings, made, *rest)
