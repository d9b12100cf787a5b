"""GPTQ: quantize one input channel at a time, and compensate its error in the remaining channels.

The squared output error is e H e', for rounding errors e and Hessian H. With H = U D U', U upper triangular with a
unit diagonal, term k of it is minimal when w[k] + e[:k] U[:k, k] is rounded in place of w[k].
"""

from collections.abc import Callable

import numpy as np

from ..graph.lazy_tensors import Array

_DAMPING = 0.01
_CHANNELS_PER_UPDATE = 64
_CHOLESKY_BLOCK_SIZE = 128


class GptqQuantizer:
    """Visits channels in activation order. The caller's grid is fixed beforehand, so the result needs no `g_idx`.

    Each diagonal element is damped in proportion to its sum with `typical_square`, by default the diagonal's mean.
    `shrinkage` is the additional damping when there are as many rows as channels.
    """

    def __init__(
        self, hessian: Array, row_count: int, *, shrinkage: float = 0.5, typical_square: float | None = None
    ) -> None:
        squares = np.diag(hessian)
        self._order = np.argsort(-squares, kind="stable")
        damped = hessian[np.ix_(self._order, self._order)]
        # Few rows give spurious correlations and channels that are zero by chance, so they need more damping.
        damping = _DAMPING + shrinkage * len(squares) / row_count
        diagonal: Array = np.diag(damped) + np.float32(typical_square or float(squares.mean()))
        damped[np.diag_indices_from(damped)] += damping * diagonal / 2
        damped /= squares.max()
        self.error_weights = np.empty_like(squares)
        """D, by channel: the squared output error per unit of a channel's squared rounding error."""
        self.error_weights[self._order] = factorize_in_place(damped) * squares.max()
        self._error_coefficients = damped

    def divide_inputs(self, scales: Array) -> None:
        """Adapt to input channels that are divided by `scales`, keeping their order and the factorization."""
        self.error_weights /= np.square(scales)
        self._error_coefficients *= scales[self._order, None]
        self._error_coefficients /= scales[self._order]

    def round_weights(self, weights: Array, round_channel: Callable[[int, Array], Array]) -> Array:
        """Round `weights`, of shape [input channels, outputs]. `round_channel` maps one row to the nearest values."""
        unrounded = weights[self._order]
        errors, rounded = np.empty_like(unrounded), np.empty_like(unrounded)
        for start in range(0, len(unrounded), _CHANNELS_PER_UPDATE):
            coefficients = self._error_coefficients[start : start + _CHANNELS_PER_UPDATE]
            targets = unrounded[start : start + _CHANNELS_PER_UPDATE] + coefficients[:, :start] @ errors[:start]
            for index, (target, row) in enumerate(zip(targets, coefficients, strict=True), start):
                channel = self._order[index]
                rounded[channel] = round_channel(channel, target + row[start:index] @ errors[start:index])
                errors[index] = unrounded[index] - rounded[channel]
        return rounded


def factorize_in_place(matrix: Array) -> Array:
    """Overwrite the strict lower triangle of `matrix` = U D U' with that of U', and return the diagonal of D.

    The factorization is blocked, because `np.linalg.cholesky` holds three float64 copies of its argument.
    """
    for end in range(len(matrix), 0, -_CHOLESKY_BLOCK_SIZE):
        start = max(end - _CHOLESKY_BLOCK_SIZE, 0)
        panel = matrix[start:end, :end]
        panel -= matrix[end:, start:end].T @ matrix[end:, :end]
        upper = np.linalg.cholesky(panel[::-1, start:][:, ::-1].astype(np.float64))[::-1, ::-1]
        panel[:, :start] = np.linalg.inv(upper) @ panel[:, :start]
        panel[:, start:] = upper.T
    pivots = matrix.diagonal().copy()
    matrix /= pivots[:, None]
    return np.square(pivots)
