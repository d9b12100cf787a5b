"""List the audio files of a directory or a manifest, with their transcripts or labels."""

from dataclasses import dataclass
from pathlib import Path

from ..support.errors import DataError
from .discovery import AUDIO_COLUMNS, DataSource
from .spec import DataSpec
from .tables import open_table
from .text_files import read_text_lines
from .text_samples import LABEL_COLUMNS, REFERENCE_COLUMNS


@dataclass(frozen=True)
class AudioClip:
    name: str
    path: Path
    reference: str | None = None
    label: str | None = None


def list_audio_clips(source: DataSource, spec: DataSpec, *, classifies: bool) -> list[AudioClip]:
    if source.manifest_path:
        return _read_manifest(source, source.manifest_path, spec, classifies)
    if spec.text or spec.label or spec.reference:
        raise DataError(f"{source.path} has no metadata.csv. Remove `data.text`, `label` and `reference`, or add one.")
    transcripts = {name: (source.path / name).with_suffix(".txt") for name in source.members}
    missing = [file for file in transcripts.values() if not file.is_file()]
    if 0 < len(missing) < len(transcripts):
        raise DataError(f"{missing[0]} is missing, but other audio files have a transcript. Add it.", "no_transcript")
    return [
        AudioClip(name, source.path / name, None if missing else " ".join("".join(read_text_lines(file)).split()))
        for name, file in transcripts.items()
    ]


def _read_manifest(source: DataSource, path: Path, spec: DataSpec, classifies: bool) -> list[AudioClip]:
    table = open_table(path, AUDIO_COLUMNS)
    reference_name = spec.reference or next(iter(spec.text), None)
    reference_column = table.select_column("reference", reference_name, (*REFERENCE_COLUMNS, "text", "sentence"))
    label_column = table.select_column("label", spec.label, LABEL_COLUMNS if classifies and not spec.labels else ())
    clips = []
    for name, row in zip(source.members, table, strict=True):
        if not (file := source.path / name).is_file():
            raise DataError(f"{row.location}: there is no file {file}. Correct or remove the row.", "data_not_found")
        # The transcript of silence is empty.
        reference = (
            (row.get_text(reference_column) if row.cells.get(reference_column) else "") if reference_column else None
        )
        clips.append(AudioClip(name, file, reference, row.get_label(label_column)))
    return clips
