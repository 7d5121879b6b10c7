"""Many chains, advanced in short jobs so that they can be moved, saved and stopped at any time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from phylo_ppl.inference import chains
from phylo_ppl.inference.chains import Density, Stretch
from phylo_ppl.inference.jobs import Client, Job, work_through
from phylo_ppl.inference.kernel import Settings, State

# The draws do not depend on these. A job on a cluster must be worth sending.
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


def begin(starts: Sequence[Start], client: Client, power: float | None = None) -> Iterator[Chain]:
    """Yield a chain from each start. Where the data are impossible, raise in its place."""
    jobs: dict[int, Job] = {}
    if client is None:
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
    running: Sequence[Chain], until: int, client: Client, report: Callable[[int], object]
) -> None:
    """Bring each chain to `until` iterations. `report` hears of the number that each job made."""
    seconds = _SECONDS_A_LOCAL_JOB if client is None else _SECONDS_A_REMOTE_JOB

    def job(chain: Chain) -> Job | None:
        if chain.made.end >= until:
            return None
        # The draws so far stay here.
        bare = replace(chain, made=chain.made._replace(parts=()))
        return partial(_run_for, bare, until, seconds)

    def take(chain: Chain, stretch: Stretch) -> None:
        count = stretch.end - chain.made.end
        chain.made = chain.made.followed_by(stretch)
        report(count)

    work_through(running, job, take, client)


def _run_for(chain: Chain, until: int, seconds: float) -> Stretch:
    made = chain.made
    if chain.improve is not None and not made.end:
        made = Stretch(chain.improve(made.state))
    return chains.extend(
        chain.density, chain.settings, made, until, chain.num_discarded, chain.power, seconds
    )
