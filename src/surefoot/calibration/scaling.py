"""Post-hoc calibration: temperature scaling of logits, and scaling of standard deviations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from surefoot.calibration.conformal import log_softmax

MAX_TEMPERATURE = 20.0  # The minimum temperature is its reciprocal.
BIAS_PRIOR_STDS = (0.25, 0.5, 1.0, 2.0)  # Candidate Gaussian priors on a class's bias, in logits.
MIN_STD = 1e-100  # The minimum standard deviation. It is positive because it divides residuals.


def scale_logits(
    logits: np.ndarray, temperature: float, biases: Sequence[float] | None = None
) -> np.ndarray:
    """Apply temperature scaling.

    Args:
        logits: `[N, C]`.
        temperature: The divisor of the logits.
        biases: Added to each class's logit after the division.

    Returns:
        The calibrated log-probabilities, `[N, C]`.
    """
    scaled = logits / temperature
    return log_softmax(scaled if biases is None else scaled + np.asarray(biases))


def fit_temperature(logits: np.ndarray, targets: np.ndarray) -> float:
    """Fit temperature scaling by maximum likelihood (Guo et al. 2017), with smoothed targets.

    Args:
        logits: The logits of validation rows, `[N, C]`.
        targets: Their true class indices, `[N]`.

    Returns:
        The divisor of the logits. It is 1 if there are no rows.
    """
    from scipy.optimize import minimize_scalar  # Slow to import, and prediction does not need it.

    if not len(targets):
        return 1.0
    smoothed_targets = _smooth_targets(targets, logits.shape[1])

    def compute_loss(log_temperature: float) -> float:
        return -(smoothed_targets * scale_logits(logits, math.exp(log_temperature))).sum()

    log_limit = math.log(MAX_TEMPERATURE)
    result = minimize_scalar(compute_loss, bounds=(-log_limit, log_limit), method="bounded")
    return math.exp(result.x)


def fit_temperature_and_biases(
    logits: np.ndarray, targets: np.ndarray
) -> tuple[float, list[float]]:
    """Fit bias-corrected temperature scaling (Alexandari et al. 2020), which adapts to label shift.

    This is the maximum a posteriori estimate under a Gaussian prior on the biases. So the bias of
    a class that `targets` lacks is finite, and near zero unless the model expected that class.
    The prior is the one of BIAS_PRIOR_STDS with the highest marginal likelihood, which shrinks the
    biases toward zero if the class frequencies have not changed.

    Args:
        logits: The logits of validation rows, `[N, C]`.
        targets: Their true class indices, `[N]`.

    Returns:
        The temperature, and the bias of each class.
    """
    fits = [_fit_with_prior(logits.astype(np.float64), targets, std) for std in BIAS_PRIOR_STDS]
    _, temperature, biases = max(fits)
    return temperature, biases


def _fit_with_prior(
    logits: np.ndarray, targets: np.ndarray, prior_std: float
) -> tuple[float, float, list[float]]:
    """Return the log evidence (a diagonal Laplace approximation), temperature and biases."""
    from scipy.optimize import minimize  # Slow to import, and prediction does not need it.

    class_count = logits.shape[1]
    smoothed_targets = _smooth_targets(targets, class_count)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        inverse_temperature = parameters[0]
        biases = parameters[1:]
        log_p = log_softmax(logits * inverse_temperature + biases)
        loss = -(smoothed_targets * log_p).sum() + biases @ biases / (2 * prior_std**2)
        residuals = np.exp(log_p) - smoothed_targets
        bias_gradient = residuals.sum(0) + biases / prior_std**2
        return loss, np.append((residuals * logits).sum(), bias_gradient)

    initial = np.append(1.0, np.zeros(class_count))
    bounds = [(1 / MAX_TEMPERATURE, MAX_TEMPERATURE), *[(-math.inf, math.inf)] * class_count]
    result = minimize(compute_loss_and_gradient, initial, jac=True, bounds=bounds)
    temperature = float(1 / result.x[0])
    biases = result.x[1:].tolist()
    probabilities = np.exp(scale_logits(logits, temperature, biases))
    curvatures = (probabilities * (1 - probabilities)).sum(0)
    log_evidence = -result.fun - np.log1p(prior_std**2 * curvatures).sum() / 2
    return float(log_evidence), temperature, biases


def _smooth_targets(targets: np.ndarray, class_count: int) -> np.ndarray:
    """Smooth one-hot targets (Platt 1999), so that separable rows give a positive temperature."""
    row_count = len(targets)
    smoothed = np.full((row_count, class_count), 1 / (row_count + 2) / (class_count - 1))
    smoothed[np.arange(row_count), targets] = (row_count + 1) / (row_count + 2)
    return smoothed


@dataclass(frozen=True)
class StdScaling:
    """Maps an uncertainty u to a predictive standard deviation, √(floor² + (gain × u)²).

    Attributes:
        floor: The standard deviation at zero uncertainty.
        gain: The factor on the uncertainty.
    """

    floor: float = 0.0
    gain: float = 1.0

    def __call__(self, raw_std: np.ndarray) -> np.ndarray:
        """Convert uncertainties to calibrated standard deviations.

        Args:
            raw_std: Each row's uncalibrated uncertainty, `[N]`.

        Returns:
            Each row's predictive standard deviation, `[N]`.
        """
        return np.hypot(self.floor, self.gain * raw_std)


def fit_std_scaling(raw_std: np.ndarray, residuals: np.ndarray) -> StdScaling:
    """Fit the scale that maximizes the Gaussian likelihood of the residuals.

    Args:
        raw_std: Each row's uncalibrated uncertainty, `[N]`.
        residuals: Each row's target minus its prediction, `[N]`.

    Returns:
        The fitted scale. It is the identity if there are no rows.
    """
    if not len(residuals):
        return StdScaling()
    if not residuals.any():
        return StdScaling(floor=MIN_STD, gain=0.0)
    mean_square = np.mean(raw_std**2) or 1.0
    # Grid search over the fraction of the variance that depends on the uncertainty. It stays below
    # 1, so that no interval has zero width. The total variance has a closed form for each fraction.
    fractions = np.linspace(0, 0.95, 20)[:, None] if raw_std.any() else np.zeros((1, 1))
    relative_variances = 1 - fractions + fractions * raw_std**2 / mean_square
    total_variances = (residuals**2 / relative_variances).mean(1)
    losses = np.log(total_variances) + np.log(relative_variances).mean(1)
    best_index = np.argmin(losses)
    variance = total_variances[best_index]
    fraction = fractions[best_index, 0]
    return StdScaling(
        floor=math.sqrt(variance * (1 - fraction)),
        gain=math.sqrt(variance * fraction / mean_square),
    )
