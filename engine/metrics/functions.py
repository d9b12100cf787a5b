"""Metric functions. `reference` is the baseline's array for one sample, and `actual` is the candidate's."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from burnish.passes import lazy_tensors

Array = lazy_tensors.Array

_MASK_MAGNITUDE, _MIN_MASK_RATIO = 9_000, 100
"""Masks go down to -10,000 less a score, and are at least this many times any ordinary element."""
_FRAME_LENGTH, _HOP_LENGTH, _MEL_BAND_COUNT = 1024, 256, 64


def is_float(array: Array) -> bool:
    # bfloat16 and the 8-bit floats are extension types, whose kind is not "f".
    return array.dtype.kind in "fc" or "float" in array.dtype.name


def _select_comparable(reference: Array, actual: Array) -> tuple[Array, Array]:
    """Flat float64 arrays, without the elements where the baseline is NaN or both hold the same infinity."""
    reference, actual = reference.astype(np.float64, copy=False).ravel(), actual.astype(np.float64, copy=False).ravel()
    if math.isfinite(reference.sum()):
        return reference, actual
    is_comparable = ~(np.isnan(reference) | (np.isinf(reference) & (reference == actual)))
    return reference[is_comparable], actual[is_comparable]


def _compute_norm(array: Array) -> float:
    # Not BLAS: its idle threads would spin against ONNX Runtime's.
    return math.sqrt(_compute_dot(array, array))


def _compute_dot(first: Array, second: Array) -> float:
    return float(np.einsum("i,i->", first, second))


def _iter_views(reference: Array, actual: Array) -> Iterator[tuple[Array, Array]]:
    """The comparable elements, then those without mask values, such as a logit of -1e9."""
    reference, actual = _select_comparable(reference, actual)
    yield reference, actual
    if reference.size and max(reference.max(), -reference.min()) >= _MASK_MAGNITUDE:
        sizes = np.abs(reference)
        is_unmasked = sizes < _MASK_MAGNITUDE
        if 0 < _MIN_MASK_RATIO * sizes[is_unmasked].max(initial=0) <= sizes[~is_unmasked].min():
            yield reference[is_unmasked], actual[is_unmasked]


def compute_relative_error(reference: Array, actual: Array, min_norm: float = 0.0) -> float:
    """The L2 norm of the difference over that of `reference`, or over `min_norm` if that is larger."""
    return max(_compute_relative_error(*view, min_norm) for view in _iter_views(reference, actual))


def _compute_relative_error(reference: Array, actual: Array, min_norm: float) -> float:
    difference, reference_norm = _compute_norm(actual - reference), max(_compute_norm(reference), min_norm)
    if difference == 0:
        return 0.0
    return difference / reference_norm if reference_norm > 0 and math.isfinite(difference) else math.inf


def compute_max_abs_error(reference: Array, actual: Array) -> float:
    reference, actual = _select_comparable(reference, actual)
    return float(np.abs(actual - reference).max(initial=0))


def compute_cosine(reference: Array, actual: Array) -> float:
    return min(itertools.starmap(_compute_cosine, _iter_views(reference, actual)))


def _compute_cosine(reference: Array, actual: Array) -> float:
    if np.array_equal(reference, actual):
        return 1.0
    sizes = _compute_norm(reference) * _compute_norm(actual)
    return min(_compute_dot(reference, actual) / sizes, 1.0) if sizes else 0.0


def compute_agreement(reference: Array, actual: Array) -> float:
    return float(np.mean(reference == actual)) if reference.size else 1.0


def compute_psnr(reference: Array, actual: Array) -> float:
    """The peak is 255 for 8-bit images, and otherwise the baseline's own range, or 1 if that is smaller."""
    is_8_bit = reference.dtype.itemsize == 1 and not is_float(reference)
    reference, actual = _select_comparable(reference, actual)
    error_norm = _compute_norm(actual - reference)
    if error_norm == 0:
        return math.inf
    data_range = 255 if is_8_bit else max(float(np.ptp(reference)), 1.0)
    return float(20 * np.log10(data_range * math.sqrt(reference.size) / error_norm))


def squeeze_class_scores(scores: Array) -> Array:
    """The scores with classes on the last axis, as from a head that ends in [batch, classes, 1, 1]."""
    while scores.ndim > 2 and scores.shape[-1] == 1:
        scores = scores[..., 0]
    return scores


def _prepare_class_scores(reference: Array, actual: Array) -> tuple[Array, Array]:
    """Both models' scores, where a binary classifier's one probability or logit becomes one for each class."""
    pair = np.stack([np.atleast_1d(squeeze_class_scores(scores)) for scores in (reference, actual)]).astype(np.float64)
    if pair.shape[-1] == 1:
        are_probabilities = pair.min() >= 0 and pair.max() <= 1
        pair = np.concatenate([1 - pair if are_probabilities else np.zeros_like(pair), pair], axis=-1)
    return pair[0], pair[1]


def compute_top1_agreement(reference: Array, actual: Array) -> float:
    """The fraction of positions whose best class or token is the same."""
    if not is_float(reference) or reference.size == 0:
        return compute_agreement(reference, actual)
    return compute_agreement(*(scores.argmax(-1) for scores in _prepare_class_scores(reference, actual)))


def compute_kl_divergence(reference: Array, actual: Array) -> float:
    """KL(baseline || candidate) over the last axis, as a mean over the other axes."""
    if reference.size == 0:
        return 0.0
    reference, actual = _prepare_class_scores(reference, actual)
    if reference.min() >= 0 and np.allclose(reference.sum(-1), 1, atol=1e-3):
        # Probabilities under fp16's smallest number round to zero, which says nothing of the distribution.
        reference, actual = np.log(np.maximum(reference, 1e-7)), np.log(np.maximum(actual, 1e-7))
    log_p, log_q = _compute_log_softmax(reference), _compute_log_softmax(actual)
    p = np.exp(log_p)
    return max(float(np.where(p > 0, p * (log_p - log_q), 0).sum(-1).mean()), 0.0)


def _compute_log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return result


def compute_mask_iou(reference: Array, actual: Array) -> float:
    """The mean intersection over union of the classes that either mask holds."""
    if is_float(reference):
        reference, actual = _convert_to_masks(reference, actual)
    classes, class_indices = np.unique(np.concatenate([reference.ravel(), actual.ravel()]), return_inverse=True)
    first, second = np.split(class_indices, 2)
    intersection = np.bincount(first[first == second], minlength=len(classes))
    return float(np.mean(intersection / (np.bincount(class_indices) - intersection))) if len(classes) else 1.0


def _convert_to_masks(reference: Array, actual: Array) -> tuple[Array, Array]:
    if np.array_equal(reference, np.round(reference)) and (reference.ndim < 4 or 1 in reference.shape[1::2]):
        return reference, np.round(actual)  # Class indices, stored as floats.
    if reference.ndim >= 4:
        # The spatial axes are the neighbors of more nearly equal length: NCHW unless the shape says NHWC.
        _, first, second, *_, last = reference.shape
        axis = -1 if last < first and abs(first - second) < abs(second - last) else 1
        if reference.shape[axis] > 1:
            return reference.argmax(axis), actual.argmax(axis)
    threshold = 0.5 if reference.min(initial=0) >= 0 and reference.max(initial=0) <= 1 else 0.0
    return reference > threshold, actual > threshold


def compute_spectral_distance(reference: Array, actual: Array) -> float:
    """The relative error of the mel spectrogram, which ignores phase. The shorter signal is padded with silence."""
    reference, actual = _split_channels(reference), _split_channels(actual)
    if len(reference) != len(actual):
        return math.inf
    length = max(reference.shape[1], actual.shape[1])
    return compute_relative_error(_compute_mel_spectrogram(reference, length), _compute_mel_spectrogram(actual, length))


def _split_channels(audio: Array) -> Array:
    if audio.size <= 1:
        return audio.reshape(1, -1)
    return np.moveaxis(audio, int(np.argmax(audio.shape)), -1).reshape(-1, max(audio.shape))


def _compute_mel_spectrogram(audio: Array, length: int) -> Array:
    padding = _FRAME_LENGTH // 2
    padded = np.pad(audio.astype(np.float64), ((0, 0), (padding, padding + length - audio.shape[1])))
    frames = np.lib.stride_tricks.sliding_window_view(padded, _FRAME_LENGTH, axis=1)[:, ::_HOP_LENGTH]
    power = np.abs(np.fft.rfft(frames * np.hanning(_FRAME_LENGTH))) ** 2
    bands: Array = np.sqrt(np.add.reduceat(power, _compute_band_starts(), axis=-1))
    return bands


@functools.cache
def _compute_band_starts() -> Array:
    """Bands of equal width in mel = log(1 + f / 700), as for audio at 24 kHz."""
    nyquist = 12_000
    hertz = 700 * np.expm1(np.linspace(0, np.log1p(nyquist / 700), _MEL_BAND_COUNT, endpoint=False))
    return np.unique(np.round(hertz / nyquist * (_FRAME_LENGTH // 2)).astype(np.intp))
