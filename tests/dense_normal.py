"""Continuous traits the slow way: dense covariance matrices, straight from their formulas."""

import numpy as np
from scipy.stats import multivariate_normal


def shared_history(tree, branch_rates=1.0):
    """Return, for all pairs of nodes, the length of the path from the root that they share."""
    below = np.array([tree.clade_mask(node) for node in range(tree.num_nodes)])
    return below.T @ (below * (tree.branch_lengths * branch_rates)[:, None])


def ornstein_uhlenbeck(tree, alpha):
    shared = shared_history(tree)
    apart = np.diag(shared) + np.diag(shared)[:, None] - 2 * shared
    return np.exp(-alpha * apart) * -np.expm1(-2 * alpha * shared) / (2 * alpha)


def pagel_lambda(tree, lambda_, branch_rates=1.0):
    shared = shared_history(tree, branch_rates)
    is_tip = np.arange(tree.num_nodes) < tree.num_tips
    return np.where(np.diag(is_tip), shared, lambda_ * shared)


def log_density(values, mean, covariance):
    """`mean` and `covariance` may go on past the values, to internal nodes."""
    seen = np.flatnonzero(~np.isnan(values))
    if not len(seen):
        return 0.0
    return multivariate_normal(mean[seen], covariance[np.ix_(seen, seen)]).logpdf(values[seen])


def conditional(values, mean, covariance, error=0.0):
    """Return the mean and variance of every entry, given noisy values of the first ones."""
    seen = np.flatnonzero(~np.isnan(values))
    noise = np.diag(np.broadcast_to(error, values.shape)[seen] ** 2)
    gain = np.linalg.solve(covariance[np.ix_(seen, seen)] + noise, covariance[seen]).T
    return (
        mean + gain @ (values[seen] - mean[seen]),
        np.diag(covariance - gain @ covariance[seen]),
    )


def generalized_least_squares(design, response, covariance):
    """Return the coefficients, their covariance over sigma2, and the weighted sum of squares."""
    precision = np.linalg.inv(covariance)
    unscaled = np.linalg.inv(design.T @ precision @ design)
    coefficients = unscaled @ design.T @ precision @ response
    residuals = response - design @ coefficients
    return coefficients, unscaled, residuals @ precision @ residuals
