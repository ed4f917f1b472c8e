"""Learns the coefficients of a linear cost from timings, while serving."""

from collections.abc import Iterable, Sequence
from math import exp, log
from operator import mul

# Variances, in log space. The prior may be 100x off as a whole; its proportions are roughly right.
SCALE_VARIANCE = 9.0
SHAPE_VARIANCE = 1.0
NOISE_VARIANCE = 0.04
# Each timing gives back this share of the prior's doubt, so that learning never stops.
FORGETTING = 5e-5
# Beyond two standard deviations a timing is an outlier; this many in a row mean that the model is wrong.
OUTLIER_SQUARED = 4.0
OUTLIER_RUN = 3
MAX_FACTOR = 1e4
# Of the latest timing, in the typical error.
ERROR_WEIGHT = 0.05


class Estimator:
    """A Kalman filter over the coefficients' logarithms, which keeps them positive and errors relative."""

    def __init__(self, prior: Sequence[float]) -> None:
        self.coefficients = list(prior)
        self.error = 0.1  # typical relative error of a prediction
        self._prior = prior
        self._doubt = [[SCALE_VARIANCE] * len(prior) for _ in prior]
        for term, row in enumerate(self._doubt):
            row[term] += SHAPE_VARIANCE
        self._covariance = self._doubt
        self._outliers = [0] * len(prior)  # signed run length, by a timing's largest term

    def observe(self, features: Sequence[float], seconds: float) -> float:
        """Returns log(observed / predicted)."""
        terms = list(map(mul, self.coefficients, features))
        predicted = sum(terms)
        if predicted <= 0 or seconds <= 0:
            return 0.0
        residual = log(seconds / predicted)
        shares = [term / predicted for term in terms]
        spread, variance = self._project(shares)
        outlier = residual**2 > OUTLIER_SQUARED * variance
        largest_term = terms.index(max(terms))
        if self._extend_outlier_run(largest_term, outlier, residual) >= OUTLIER_RUN:
            self._covariance = self._doubt
            spread, variance = self._project(shares)
        variance = max(variance, residual**2 / OUTLIER_SQUARED)
        gains = [value / variance for value in spread]
        self.coefficients = [
            min(max(value * exp(gain * residual), prior / MAX_FACTOR), prior * MAX_FACTOR)
            for value, gain, prior in zip(self.coefficients, gains, self._prior, strict=True)
        ]
        self._covariance = [
            [
                (value - gain * other) * (1 - FORGETTING) + doubt * FORGETTING
                for value, other, doubt in zip(row, spread, doubts, strict=True)
            ]
            for row, gain, doubts in zip(self._covariance, gains, self._doubt, strict=True)
        ]
        self.error += ERROR_WEIGHT * (min(abs(residual), 1.0) - self.error)
        return residual

    def scale(self, terms: Iterable[int], factor: float) -> None:
        """For terms whose unit has changed."""
        for term in terms:
            self.coefficients[term] *= factor

    def _project(self, shares: list[float]) -> tuple[list[float], float]:
        spread = [sum(map(mul, row, shares)) for row in self._covariance]
        return spread, sum(map(mul, spread, shares)) + NOISE_VARIANCE

    def _extend_outlier_run(self, term: int, outlier: bool, residual: float) -> int:
        """Returns how many outliers in a row have been on this side."""
        run = self._outliers[term]
        self._outliers[term] = 0
        if not outlier:
            return 0
        side = 1 if residual > 0 else -1
        length = max(run * side, 0) + 1
        if length < OUTLIER_RUN:
            self._outliers[term] = side * length
        return length
