"""Decode audio files, and compute a checkpoint's input features with NumPy."""

import importlib.util
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import lazy_loader
import numpy as np

from ..support.errors import DataError
from .inputs import Array

soundfile = lazy_loader.load("soundfile")
soxr = lazy_loader.load("soxr")

MAX_CLIP_SECONDS = 600

_SETTING_RANGES = {
    "sampling_rate": (4000, 384_000),
    "chunk_length": (1, MAX_CLIP_SECONDS),
    "n_fft": (2, 4000),
    "hop_length": (16, 4000),
    "feature_size": (1, 1024),
}
_WHISPER_DYNAMIC_RANGE = 8.0
"""In decades of power below the peak."""
_WHISPER_MAX_FREQUENCY = 8000.0
_MEL_BREAK_HERTZ, _MEL_BREAK, _MELS_PER_NEPER = 1000.0, 15.0, 27.0 / np.log(6.4)
"""Slaney's mel scale is linear up to the break, and logarithmic above it."""


@dataclass(frozen=True)
class FeatureExtractor:
    description: str
    sample_rate: int
    compute_features: Callable[[Array], Array]
    """Maps one mono waveform to the model's input, without the batch axis."""
    max_seconds: float = MAX_CLIP_SECONDS


def create_feature_extractor(settings: Mapping[str, Any], sample_rate: int | None) -> FeatureExtractor:
    """`settings` are the checkpoint's, if it has any. `sample_rate` is the recipe's."""
    kind, model_rate = settings.get("feature_extractor_type"), _read_setting(settings, "sampling_rate", 0)
    if not (rate := model_rate or sample_rate):
        raise DataError(
            "The data is audio, but the model has no preprocessor_config.json with a `sampling_rate`. Put that file "
            "beside the model, or set `data.sample_rate` if the model takes the waveform.",
            "no_feature_extractor",
        )
    if sample_rate not in (None, rate):
        raise DataError(
            f"`data.sample_rate` is {sample_rate}, but the model's is {rate}. Remove it: files are resampled."
        )
    if not model_rate:
        return FeatureExtractor("waveform", rate, lambda waveform: waveform)
    if kind == "Wav2Vec2FeatureExtractor":
        normalize = _normalize_waveform if settings.get("do_normalize", True) else lambda waveform: waveform
        return FeatureExtractor("the checkpoint's waveform normalization", rate, normalize)
    if kind == "WhisperFeatureExtractor":
        seconds, window_length = _read_setting(settings, "chunk_length", 30), _read_setting(settings, "n_fft", 400)
        filters = _create_mel_filters(_read_setting(settings, "feature_size", 80), window_length, rate)
        hop_length = _read_setting(settings, "hop_length", 160)
        compute = partial(_compute_log_mel, filters, window_length, hop_length, seconds * rate)
        return FeatureExtractor("Whisper's log-mel features", rate, compute, seconds)
    return FeatureExtractor(f"the checkpoint's {kind}", rate, _load_library_extractor(str(kind), settings))


def _read_setting(settings: Mapping[str, Any], key: str, default: int) -> int:
    if (value := settings.get(key)) is None:
        return default
    minimum, maximum = _SETTING_RANGES[key]
    if not isinstance(value, int | float) or not minimum <= value <= maximum or value % 1:
        problem = f"The model's preprocessor config has `{key}: {value}`, not an integer from {minimum} to {maximum}."
        raise DataError(f"{problem} Download or save it again.", "invalid_config")
    return int(value)


def read_duration(path: Path) -> float:
    """Return the length in seconds, from the file's header."""
    with _open_sound_file(path) as file:
        return float(file.frames / file.samplerate)


def read_waveform(path: Path, sample_rate: int, max_seconds: float = MAX_CLIP_SECONDS) -> Array:
    """Return the first `max_seconds` of the file as float32 mono samples at `sample_rate`."""
    with _open_sound_file(path) as file:
        samples = file.read(min(file.frames, int(max_seconds * file.samplerate)), "float32", always_2d=True)
        waveform: Array = soxr.resample(samples.mean(axis=1), file.samplerate, sample_rate)
    if not waveform.size or not np.isfinite(waveform).all():
        raise DataError(f"{path} has no samples, or some that are not finite. Remove it.", "invalid_audio")
    return waveform[: int(max_seconds * sample_rate)]


@contextmanager
def _open_sound_file(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            if not file.frames:
                raise DataError(f"{path} has no samples. Remove it.", "invalid_audio")
            yield file
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}.", "invalid_audio") from error
    except soundfile.SoundFileError as error:
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise DataError(f"{path} cannot be decoded: {cause}. Convert it to WAV or FLAC.", "invalid_audio") from error


def _normalize_waveform(waveform: Array) -> Array:
    normalized: Array = (waveform - waveform.mean()) / np.sqrt(waveform.var() + 1e-7)
    return normalized


def _create_mel_filters(band_count: int, window_length: int, sample_rate: int) -> Array:
    """Return triangular filters of unit area, as [bands, frequency bins]."""
    top_mel = _MEL_BREAK + np.log(_WHISPER_MAX_FREQUENCY / _MEL_BREAK_HERTZ) * _MELS_PER_NEPER
    mels = np.linspace(0, top_mel, band_count + 2)
    edges = _MEL_BREAK_HERTZ * np.where(
        mels < _MEL_BREAK, mels / _MEL_BREAK, np.exp((mels - _MEL_BREAK) / _MELS_PER_NEPER)
    )
    frequencies = np.fft.rfftfreq(window_length, 1 / sample_rate)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.stack([np.interp(frequencies, band, (0, 2 / (band[2] - band[0]), 0)) for band in corners])


def _compute_log_mel(filters: Array, window_length: int, hop_length: int, sample_count: int, waveform: Array) -> Array:
    padded = np.pad(np.pad(waveform, (0, sample_count - len(waveform))), window_length // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, window_length)[::hop_length][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(window_length + 1)[:-1])) ** 2
    log_mel = np.log10(np.maximum(filters @ power.T, 1e-10))
    features: Array = (np.maximum(log_mel, log_mel.max() - _WHISPER_DYNAMIC_RANGE) + 4) / 4
    return features.astype(np.float32)


def _load_library_extractor(kind: str, settings: Mapping[str, Any]) -> Callable[[Array], Array]:
    """Return one of Transformers' other extractors, such as AST's filter banks."""
    is_available = kind.endswith("FeatureExtractor") and importlib.util.find_spec("transformers")
    try:
        extractor = getattr(importlib.import_module("transformers") if is_available else None, kind).from_dict(
            dict(settings)
        )
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        raise DataError(
            f"The model's feature extractor, {kind}, is not built in and cannot be loaded from Transformers. "
            "Install the `export` extra, or compute the features in a loader.",
            "no_feature_extractor",
        ) from error
    name = extractor.model_input_names[0]
    return lambda waveform: np.asarray(extractor(waveform, sampling_rate=extractor.sampling_rate)[name][0])
