import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

from phylo_ppl import DataError, rates


@pytest.mark.parametrize(
    ("matrix", "expected"),
    [
        (rates.equal(7, 3), [[0, 7, 7], [7, 0, 7], [7, 7, 0]]),
        (rates.symmetric([1, 2, 3]), [[0, 1, 2], [1, 0, 3], [2, 3, 0]]),
        (rates.all_different([1, 2, 3, 4, 5, 6]), [[0, 1, 2], [3, 0, 4], [5, 6, 0]]),
        (rates.ordered([1, 2, 3, 4]), [[0, 1, 0], [2, 0, 3], [0, 4, 0]]),
        (rates.irreversible([1, 2]), [[0, 1, 0], [0, 0, 2], [0, 0, 0]]),
        (rates.ladder(1, 2, 3, skip=True), [[0, 1, 1], [2, 0, 1], [2, 2, 0]]),
        (rates.from_index([5, 6], [[np.nan, 2], [1, 9]]), [[0, 6], [5, 0]]),
    ],
)
def test_builders_fill_row_by_row(matrix, expected):
    assert matrix.tolist() == expected


def test_hidden_classes_against_a_loop():
    rng = np.random.default_rng(0)
    within, between = rng.random((7, 4, 3, 3)), rng.random((3, 4, 4))
    expected = np.zeros((7, 12, 12))
    for start, end in np.ndindex(12, 12):
        (old_class, old_state), (new_class, new_state) = divmod(start, 3), divmod(end, 3)
        if old_class == new_class and old_state != new_state:
            expected[:, start, end] = within[:, old_class, old_state, new_state]
        if old_class != new_class and old_state == new_state:
            expected[:, start, end] = between[old_state, old_class, new_class]
    assert np.array_equal(rates.hidden(within, between, by_state=True), expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rates.all_different([1, 2, 3]), "3 entries"),
        (lambda: rates.from_index([1, 2], [[0, 1], [3, 0]]), "without gaps"),
        (lambda: rates.from_index([1], [[0, 1]]), "square"),
        (lambda: rates.equal(1, 2.5), "whole number"),
        (lambda: rates.hidden(np.ones((2, 2)), 1), "a rate matrix for each class"),
        (lambda: rates.discretize(dist.Beta(1.0, 1.0), 4, "mean"), "median"),
        (lambda: rates.discretize(dist.Exponential(1.0), 0), "num_classes"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(DataError, match=message):
        build()


def scipy_classes(distribution, method):
    if method == "median":
        return distribution.ppf([1 / 8, 3 / 8, 5 / 8, 7 / 8])
    # The mean of a bin is the integral of the quantile function over it.
    return np.array([4 * integrate.quad(distribution.ppf, n / 4, (n + 1) / 4)[0] for n in range(4)])


@pytest.mark.parametrize("method", ["median", "mean"])
@pytest.mark.parametrize(
    ("ours", "theirs", "points"),
    [
        (lambda a: dist.Gamma(a, 2.0), lambda a: stats.gamma(a, scale=0.5), [0.02, 0.5, 3, 400]),
        (lambda sd: dist.LogNormal(0.0, sd), stats.lognorm, [0.01, 0.6, 1.5]),
    ],
    ids=["gamma", "lognormal"],
)
def test_classes_and_their_slopes_agree_with_scipy(ours, theirs, points, method):
    def classes(parameter):
        return rates.discretize(ours(parameter), 4, method)

    both = jax.jit(lambda parameter: (classes(parameter), jax.jacrev(classes)(parameter)))
    for point in map(float, points):
        found, slopes = both(point)
        np.testing.assert_allclose(
            found, scipy_classes(theirs(point), method), rtol=1e-6, atol=1e-12
        )
        above, below = (np.asarray(both(point * (1 + h))[0]) for h in (1e-6, -1e-6))
        np.testing.assert_allclose(slopes, (above - below) / (2e-6 * point), rtol=1e-5)


def test_any_quantile_function_gives_medians_with_batch_axes():
    found = jax.jit(lambda: rates.discretize(dist.Uniform(0.0, np.array([4.0, 8.0])), 2))()
    assert found.tolist() == [[1, 3], [2, 6]]


def test_gamma_classes_of_any_shape_that_a_sampler_tries():
    shapes = np.array([1e-30, 1e-6, 1e7, 1e40, 1e300])
    classes = np.asarray(jax.jit(lambda shape: rates.gamma_classes(shape, 4))(shapes))
    np.testing.assert_allclose(classes[:2], [[0, 0, 0, 4]] * 2, atol=1e-12)
    normal = -np.diff(stats.norm.pdf(stats.norm.ppf(np.arange(5) / 4))) * 4
    np.testing.assert_allclose(classes[2:], 1 + normal / shapes[2:, None] ** 0.5, atol=1e-6)
