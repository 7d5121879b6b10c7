"""SciPy's special functions of one positive parameter, made differentiable by interpolation.

JAX has no beta or gamma quantiles, and its incomplete gamma function all but hangs on the huge
shapes that a sampler tries in warm-up. A Chebyshev series takes a fixed, short time.
"""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev

from phylo_ppl.data.arrays import Array, on_common_backend

_DEGREE = 300


def interpolated(
    exact: Callable[[np.ndarray], np.ndarray], low: float, high: float
) -> Callable[[Array], Array]:
    """Return a stand-in for a function that is smooth in the logarithm of its argument.

    `exact` takes a column of arguments, and returns a row for each. The stand-in adds that row as
    a last axis, and is constant outside the range.
    """
    middle, reach = np.log(low * high) / 2, np.log(high / low) / 2
    series = chebyshev.chebinterpolate(
        lambda x: exact(np.exp(middle + reach * x[:, None])), _DEGREE
    )

    def evaluate(argument: Array) -> Array:
        backend, argument = on_common_backend(argument)
        # The arc cosine has no derivative at the very ends.
        place = backend.clip((backend.log(argument) - middle) / reach, -1 + 1e-9, 1 - 1e-9)
        return backend.cos(np.arange(_DEGREE + 1) * backend.arccos(place)[..., None]) @ series

    return evaluate
