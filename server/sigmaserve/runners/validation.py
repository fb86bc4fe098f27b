"""The start-up check that every optimization passes, and the log line for one that does not."""

import logging

from torch import Tensor

from sigmaserve_models.utils.errors import get_first_line

log = logging.getLogger(__name__)

# Fused kernels round fewer intermediate values, which alone changes a half-precision output by a few percent.
_MAX_RELATIVE_ERROR = 0.05


def check_agreement(subject: str, actual: Tensor, expected: Tensor) -> None:
    """Raise ValueError if the optimized output `actual` differs from the plain path's by more than rounding."""
    error, norm = (actual - expected).norm(), expected.norm()
    if not error <= _MAX_RELATIVE_ERROR * norm:  # NaN fails too.
        raise ValueError(f"{subject} has relative error {float(error / norm):.2g}; the limit is {_MAX_RELATIVE_ERROR}")


def log_fallback(optimization: str, error: Exception) -> None:
    log.warning("Running without %s, which is slower: %s", optimization, get_first_line(error))
