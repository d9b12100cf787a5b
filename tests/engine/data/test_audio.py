import json

import numpy as np
import pytest
import soundfile

from burnish.engine.data.audio_features import create_feature_extractor
from burnish.engine.data.discovery import list_data_files
from burnish.engine.data.spec import DataSpec
from burnish.engine.support.errors import DataError
from support.data import RecordingProgress, create_model_with_inputs, get_labels_by_sample, open_test_data
from support.errors import raises_code

WHISPER_SETTINGS = {"feature_extractor_type": "WhisperFeatureExtractor", "sampling_rate": 16000, "chunk_length": 1}
WHISPER_ENCODER = create_model_with_inputs("float[batch,80,100] input_features", "float[batch,50,8] y")
WAVEFORM_MODEL = create_model_with_inputs("float[batch,samples] input_values", "float[batch,frames,8] y")


def create_tone(sample_rate, seconds=0.5, frequency=440):
    return 0.5 * np.sin(2 * np.pi * frequency * np.arange(int(seconds * sample_rate)) / sample_rate)


def write_tone(path, sample_rate=16000, channel_count=1, subtype=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.tile(create_tone(sample_rate, **options)[:, None], channel_count), sample_rate, subtype)


@pytest.fixture
def open_clips(tmp_path):
    def open_directory(model=WHISPER_ENCODER, settings=WHISPER_SETTINGS, path=tmp_path / "clips", **options):
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model" / "preprocessor_config.json").write_text(json.dumps(settings))
        return open_test_data(model, tmp_path, path=path, model_location=str(tmp_path / "model"), **options)

    return open_directory


@pytest.mark.parametrize(
    ("name", "sample_rate", "channel_count", "subtype"),
    [
        ("a.wav", 8000, 1, "PCM_16"),
        ("a.WAV", 44100, 2, "PCM_24"),
        ("a.wav", 22050, 1, "FLOAT"),
        ("a.flac", 48000, 2, None),
    ],
)
def test_any_rate_and_encoding_gives_the_same_waveform(open_clips, tmp_path, name, sample_rate, channel_count, subtype):
    write_tone(tmp_path / "clips" / name, sample_rate, channel_count, subtype)
    (waveform,) = open_clips(WAVEFORM_MODEL, {}, sample_rate=16000)[0].feed["input_values"]
    np.testing.assert_allclose(waveform[400:-400], create_tone(16000)[400:-400], atol=1e-3)


def test_frequencies_above_the_new_rate_are_filtered_out(open_clips, tmp_path):
    write_tone(tmp_path / "clips" / "a.wav", 48000, frequency=12000)
    assert np.abs(open_clips(WAVEFORM_MODEL, {}, sample_rate=16000)[0].feed["input_values"][0, 400:-400]).max() < 1e-3


def test_log_mel_features_peak_in_the_band_of_the_tone(open_clips, tmp_path):
    write_tone(tmp_path / "clips" / "a.wav", 22050, frequency=1000)
    (features,) = open_clips()[0].feed["input_features"]
    # 1,000 Hz is 15 of the 45.25 mels below 8,000 Hz, which 81 equal steps divide.
    assert set(features[:, 5:45].argmax(0)) == {round(15 / 45.25 * 81) - 1}
    np.testing.assert_allclose(features[:, 55:], features.max() - 2, atol=1e-6)


@pytest.mark.parametrize(
    ("class_name", "options"),
    [("WhisperFeatureExtractor", {"feature_size": size}) for size in (80, 128)] + [("Wav2Vec2FeatureExtractor", {})],
)
def test_features_equal_those_of_transformers(class_name, options):
    transformers = pytest.importorskip("transformers", reason="the reference comes with the export extra")
    reference = getattr(transformers, class_name)(**options)
    waveform = (create_tone(16000) + np.random.default_rng(0).normal(0, 0.01, 8000)).astype(np.float32)
    expected = reference(waveform, sampling_rate=16000)[reference.model_input_names[0]][0]
    actual = create_feature_extractor(reference.to_dict(), None).compute_features(waveform)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_waveforms_of_a_batch_are_normalized_and_padded_under_a_mask(open_clips, tmp_path):
    write_tone(tmp_path / "clips" / "a.wav", seconds=0.1)
    write_tone(tmp_path / "clips" / "b.wav", seconds=0.2)
    model = create_model_with_inputs("float[batch,n] input_values, int64[batch,n] attention_mask", "float[batch,n,8] y")
    settings = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 16000}
    feed = open_clips(model, settings, batch_size=2)[0].feed
    assert feed["attention_mask"].sum(1).tolist() == [1600, 3200]
    assert feed["input_values"][0, :1600].std() == pytest.approx(1, abs=1e-3)
    assert not feed["input_values"][0, 1600:].any()


def test_long_clip_is_truncated_with_a_message(open_clips, tmp_path):
    write_tone(tmp_path / "clips" / "a.wav", seconds=1.5)
    progress = RecordingProgress()
    assert open_clips(progress=progress)[0].feed["input_features"].shape == (1, 80, 100)
    assert progress.messages == ["Some files of clips are longer than 1 s, and are truncated."]


@pytest.mark.parametrize(
    ("files", "path"),
    [
        ({"a.txt": "One,\ntwo.\n", "b.txt": ""}, ""),
        ({"metadata.csv": 'file_name,transcription\na.wav,"One, two."\nb.wav,\n'}, ""),
        ({"x.jsonl": '{"audio": "a.wav", "text": "One, two."}\n{"audio": "b.wav", "text": ""}'}, "x.jsonl"),
    ],
)
def test_transcripts_are_references_and_part_of_the_cache_key(open_clips, tmp_path, files, path):
    directory = tmp_path / "clips"
    for name in ("a.wav", "b.wav"):
        write_tone(directory / name)
    for name, content in files.items():
        (directory / name).write_text(content)
    assert open_clips(path=directory / path, batch_size=2)[0].references == ("One, two.", "")
    assert set(list_data_files(DataSpec(path=directory / path))) == set(directory.iterdir())


def test_subdirectories_are_the_classes_of_a_classifier_only(open_clips, tmp_path):
    for name in ("no/a.wav", "yes/b.wav"):
        write_tone(tmp_path / "clips" / name)
    classifier = create_model_with_inputs("float[batch,1,4000] x", "float[batch,2] y")
    assert get_labels_by_sample(open_clips(classifier, {}, sample_rate=16000)) == {"no/a.wav": 0, "yes/b.wav": 1}
    assert not open_clips().labelled


@pytest.mark.parametrize(
    ("files", "options", "code"),
    [
        ({"b.wav": "not audio"}, {}, "invalid_audio"),
        ({"b.wav": "", "b.txt": "Two."}, {}, "no_transcript"),
        ({"metadata.csv": "file_name,text\nc.wav,Three.\n"}, {}, "data_not_found"),
        ({"metadata.csv": "clip,text\na.wav,One.\n"}, {}, "unknown_column"),
        ({}, {"settings": {}}, "no_feature_extractor"),
        ({}, {"settings": {"sampling_rate": 16000, "feature_extractor_type": "Unknown"}}, "no_feature_extractor"),
        ({}, {"settings": WHISPER_SETTINGS | {"feature_size": 128}}, "shape_mismatch"),
    ],
)
def test_bad_audio_data_is_refused(open_clips, tmp_path, files, options, code):
    write_tone(tmp_path / "clips" / "a.wav")
    for name, content in files.items():
        (tmp_path / "clips" / name).write_text(content)
    with raises_code(code, DataError):
        open_clips(**options)


def test_an_input_for_the_sample_rate_gets_that_of_the_waveform(open_clips, tmp_path):
    write_tone(tmp_path / "clips" / "a.wav", 22050)
    model = create_model_with_inputs("float[batch,samples] input, int64 sr", "float[batch,1] y")
    assert open_clips(model, {}, sample_rate=8000)[0].feed["sr"].tolist() == 8000


@pytest.mark.parametrize("setting", [{"n_fft": 0}, {"hop_length": "160"}, {"chunk_length": 1.5}, {"sampling_rate": []}])
def test_an_invalid_preprocessor_setting_is_named(setting):
    with raises_code("invalid_config", DataError, next(iter(setting))):
        create_feature_extractor(WHISPER_SETTINGS | setting, None)
