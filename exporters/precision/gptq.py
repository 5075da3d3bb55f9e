"""Rounding weights to INT8 by GPTQ (Frantar et al., 2022), so that the roundings cancel in the output."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, lapack

_LARGEST = 127
# The damping keeps the inverse sound where the frames were few or flat.
_DAMPING, _BIAS_DAMPING = 0.01, 1e-3
# Inputs whose errors are passed on in one matrix product.
_BLOCK = 64


class Rounded(NamedTuple):
    weights: np.ndarray
    """int8, with the output channels first."""
    step: np.ndarray
    """Per output channel."""
    bias: np.ndarray

    def as_float(self) -> np.ndarray:
        return self.weights * self.step.reshape(-1, *np.ones(self.weights.ndim - 1, int))


def round_weights(weights: np.ndarray, bias: np.ndarray, moments: np.ndarray | None) -> Rounded:
    """To the nearest step, or by GPTQ given the second moments of the inputs with a constant 1 last.

    GPTQ rounds one input's weights at a time. Those not yet rounded, and last the bias, absorb each
    rounding's effect on the output.
    """
    flat = weights.reshape(len(weights), -1)
    step = np.maximum(np.abs(flat).max(axis=1), 1e-8).astype(np.float32) / np.float32(_LARGEST)
    in_steps = np.vstack([flat.T, bias]).astype(float) / step
    if moments is not None:
        factor, errors = _inverse_factor(moments), np.zeros_like(in_steps)
        for first in range(0, len(in_steps), _BLOCK):
            block = slice(first, first + _BLOCK)
            in_steps[block] -= factor[block, :first] @ errors[:first]
            for row in range(*block.indices(len(in_steps))):
                in_steps[row] -= factor[row, first:row] @ errors[first:row]
                errors[row] = (in_steps[row] - _nearest(in_steps[row])) / factor[row, row]
    rounded = _nearest(in_steps[:-1].T).astype(np.int8).reshape(weights.shape)
    return Rounded(rounded, step, (in_steps[-1] * step).astype(np.float32))


def _nearest(values: np.ndarray) -> np.ndarray:
    return np.rint(values).clip(-_LARGEST, _LARGEST)


def _inverse_factor(moments: np.ndarray) -> np.ndarray:
    """The lower Cholesky factor of the damped moments' inverse, without forming that inverse."""
    damping = np.full(len(moments), _DAMPING * np.diag(moments)[:-1].mean() + 1e-9)
    damping[-1] = _BIAS_DAMPING
    backwards = (moments.astype(float) + np.diag(damping))[::-1, ::-1]
    return np.ascontiguousarray(lapack.dtrtri(cholesky(backwards))[0][::-1, ::-1])
