"""Confidence intervals and paired tests with identities, not queries, as the independent units.

The variance of a score is the leave-one-identity-out jackknife estimate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from fastvehicle.utils.memory import Array

CONFIDENCE_LEVEL = 0.95


@dataclass(frozen=True)
class PairedDifference:
    """A paired difference of two scores, its 95% interval, and its two-sided p-value."""

    value: float
    low: float
    high: float
    p: float


def compute_standard_error(
    values: Array, identities: Array, sizes: Array | None = None
) -> tuple[float, float, int]:
    """Return `sum(values) / sum(sizes)`, its standard error and the number of identities."""
    codes = np.unique(identities, return_inverse=True)[1]
    sums = np.bincount(codes, values)
    counts = np.bincount(codes, sizes)
    mean = float(sums.sum() / counts.sum())
    identity_count = len(sums)
    if identity_count < 2:
        return mean, math.inf, identity_count
    jackknife_means = (sums.sum() - sums) / (counts.sum() - counts)
    return mean, math.sqrt((identity_count - 1) * jackknife_means.var()), identity_count


def _compute_t_quantile(identity_count: int) -> float:
    """Return the two-sided critical value of Student's t at `CONFIDENCE_LEVEL`."""
    return float(special.stdtrit(max(identity_count - 1, 1), (1 + CONFIDENCE_LEVEL) / 2))


def compute_confidence_interval(
    values: Array, identities: Array, sizes: Array | None = None
) -> tuple[float, float]:
    """Return the 95% confidence interval of `sum(values) / sum(sizes)`, a mean in [0, 1].

    It is Wilson's interval at the effective sample size that gives the jackknife variance, so it
    stays within [0, 1] and is skewed away from the nearer bound. That variance ignores vehicle
    populations absent from the test set, which may be large if there are few identities. The lower
    bound is therefore capped at that of a perfect score with one observation per identity, and the
    upper bound is floored likewise.
    """
    mean, error, identity_count = compute_standard_error(values, identities, sizes)
    if identity_count < 2:
        return 0.0, 1.0
    t_squared = _compute_t_quantile(identity_count) ** 2
    bernoulli_variance = max(mean * (1 - mean), 0)
    # `shrinkage` is t**2 / n for the effective sample size n.
    shrinkage = t_squared / len(values)
    if error > 1e-9:
        shrinkage = t_squared * error**2 / bernoulli_variance
    center = (mean + shrinkage / 2) / (1 + shrinkage)
    half_width = math.sqrt(shrinkage * bernoulli_variance + shrinkage**2 / 4) / (1 + shrinkage)
    unobserved_fraction = t_squared / (identity_count + t_squared)
    low = min(center - half_width, mean, 1 - unobserved_fraction)
    high = max(center + half_width, mean, unobserved_fraction)
    return max(low, 0.0), min(high, 1.0)


def compute_paired_difference(first: Array, second: Array, identities: Array) -> PairedDifference:
    """Return the mean of the per-query `first - second`, with its interval and p-value."""
    mean, error, identity_count = compute_standard_error(first - second, identities)
    if identity_count < 2:
        return PairedDifference(mean, -1.0, 1.0, 1.0)
    if error < 1e-12:  # Every identity has the same difference, so use the sign test.
        p_value = 1.0 if abs(mean) < 1e-12 else 2.0 ** (1 - identity_count)
        return PairedDifference(mean, mean, mean, p_value)
    half_width = _compute_t_quantile(identity_count) * error
    p_value = 2 * float(special.stdtr(identity_count - 1, -abs(mean) / error))
    return PairedDifference(mean, mean - half_width, mean + half_width, p_value)


def compute_welch_p_value(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the two-sided p-value of Welch's t-test on two samples, such as per-seed scores."""
    from scipy.stats import ttest_ind_from_stats  # Slow to import.

    if max(np.ptp(first), np.ptp(second)) < 1e-12:  # The statistic is undefined without variance.
        return float(abs(first[0] - second[0]) < 1e-12)
    first_summary = (np.mean(first), np.std(first, ddof=1), len(first))
    second_summary = (np.mean(second), np.std(second, ddof=1), len(second))
    return float(ttest_ind_from_stats(*first_summary, *second_summary, equal_var=False).pvalue)
