"""Closed forms of the birth-death process with rates that are constant between shifts.

Time is age. With R(t) the integral of speciation minus extinction from 0 to t, and rho the sampling
fraction, everything follows from

    F(t) = 1 + rho x the integral from 0 to t of speciation(s) exp(R(s)) ds.

A lineage of age t leaves a sampled species with probability rho exp(R) / F, and if it does, their
number is geometric with mean F. The node ages of the reconstructed tree are independent, each
younger than t with probability 1 - 1/F(t) (Lambert & Stadler 2013, Theor. Popul. Biol. 90:113).
All functions stay in NumPy unless an argument is traced.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from phylo_ppl.data.arrays import Array, on_common_backend

_SERIES_BELOW = 1e-4


class Skyline(NamedTuple):
    """The rates of each interval, youngest first, the ages between them, and the sampling."""

    speciation: Array
    extinction: Array
    shift_ages: Array
    sampling_fraction: Array


class Growth(NamedTuple):
    """The state of the process at some ages: their interval, R and log F."""

    interval: Array
    net: Array
    log_size: Array


def log_or_minus_infinity(backend: Any, values: Array) -> Array:
    """Take logs with no warning at 0, and no NaN in the gradient."""
    zero = values == 0
    return backend.where(zero, -np.inf, backend.log(backend.where(zero, 1.0, values)))


def log_one_minus_exp(backend: Any, values: Array) -> Array:
    """Return log(1 - exp(x)), accurate both near 0 and far below it."""
    near = values > -1
    return backend.where(
        near,
        log_or_minus_infinity(backend, -backend.expm1(backend.where(near, values, -1.0))),
        backend.log1p(-backend.exp(backend.where(near, -1.0, values))),
    )


def mean_of_exp(backend: Any, x: Array) -> Array:
    """Return (exp(x) - 1) / x for x up to 0, with the right gradient there."""
    small = x > -_SERIES_BELOW
    safe = backend.where(small, -1.0, x)
    return backend.where(small, 1 + x * (1 / 2 + x * (1 / 6 + x / 24)), backend.expm1(safe) / safe)


def log_births(backend: Any, speciation: Array, net_rate: Array, span: Array) -> Array:
    """Return the log of the integral of speciation x exp(net_rate s) over s from 0 to `span`."""
    exponent = net_rate * span
    grows = exponent > 0
    mean = mean_of_exp(backend, backend.where(grows, -exponent, exponent))
    scaled = log_or_minus_infinity(backend, speciation * span * mean)
    return scaled + backend.where(grows, exponent, 0.0)


def _interval_starts(backend: Any, skyline: Skyline) -> tuple[Array, Array, Array]:
    """Return the age, R and log F at the young end of each interval."""
    zero = backend.zeros(1)
    if len(skyline.shift_ages) == 0:
        return zero, zero, zero
    starts = backend.concatenate([zero, skyline.shift_ages])
    spans, net_rates = backend.diff(starts), (skyline.speciation - skyline.extinction)[:-1]
    net = backend.concatenate([zero, backend.cumsum(net_rates * spans)])
    births = skyline.sampling_fraction * skyline.speciation[:-1]
    terms = backend.concatenate([zero, net[:-1] + log_births(backend, births, net_rates, spans)])
    accumulate = np.logaddexp.accumulate if backend is np else jax.lax.cumlogsumexp
    return starts, net, accumulate(terms)


def _count_below(backend: Any, edges: Array, values: Array) -> Array:
    if backend is np:
        return np.searchsorted(edges, values)
    return backend.searchsorted(edges, values, method="scan_unrolled")


def growth_at(skyline: Skyline, ages: Array) -> Growth:
    """Evaluate the process at any array of ages. One at a shift belongs to the younger interval."""
    backend, ages, *arrays = on_common_backend(ages, *skyline)
    skyline = Skyline(*arrays)
    starts, net, log_size = _interval_starts(backend, skyline)
    interval = _count_below(backend, skyline.shift_ages, ages)
    # One lookup, so that the gradient is one sum by interval too.
    rates = skyline.sampling_fraction * skyline.speciation, skyline.speciation - skyline.extinction
    own = backend.stack([starts, net, log_size, *rates], -1)[interval]
    start, net, log_size, births, net_rate = backend.unstack(own, axis=-1)
    added = log_births(backend, births, net_rate, ages - start)
    return Growth(
        interval, net + net_rate * (ages - start), backend.logaddexp(log_size, net + added)
    )


def log_younger(skyline: Skyline, ages: Array) -> Array:
    """Return log(1 - 1/F): the log probability that a node is younger than each of the ages."""
    backend, log_size = on_common_backend(growth_at(skyline, ages).log_size)
    return log_one_minus_exp(backend, -log_size)


def node_age_quantile(skyline: Skyline, log_probability: Array) -> Array:
    """Invert `log_younger`."""
    backend, log_probability, *arrays = on_common_backend(log_probability, *skyline)
    skyline = Skyline(*arrays)
    starts, net, log_size = _interval_starts(backend, skyline)
    target = -log_one_minus_exp(backend, log_probability)
    interval = _count_below(backend, log_size[1:], target)
    speciation = skyline.speciation[interval]
    log_excess = target + log_one_minus_exp(backend, log_size[interval] - target)
    # The span that would be needed if the net rate in this interval were 0.
    span = backend.exp(log_excess - net[interval]) / (skyline.sampling_fraction * speciation)
    x = backend.maximum((speciation - skyline.extinction[interval]) * span, np.nextafter(-1, 0))
    safe = backend.where(x == 0, 1.0, x)
    return starts[interval] + span * backend.where(x == 0, 1.0, backend.log1p(safe) / safe)
