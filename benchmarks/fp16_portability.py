"""Convert to fp16 for the default target, then measure the result on WebGPU on sentences that the run never saw.

    python benchmarks/fp16_portability.py [--only data|generated] T5=encoder.onnx SmolLM2 Piper

`NAME=PATH` reads a local export instead of the hub's model. T5 needs one: the encoder of google/flan-t5-small.
Requires the `export` and `webgpu` extras. Exits with 1 if a result misses its size or error bound.
"""

# ruff: noqa: RUF001 (the phonemes are in IPA)
import argparse
import functools
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import onnxruntime_ep_webgpu as webgpu
from hub_models import fetch_model_path
from huggingface_hub import hf_hub_download
from processes import print_header, print_row
from tokenizers import Tokenizer

import burnish
from burnish.passes.simulation import deterministic_random

Feed = dict[str, np.ndarray]

MAX_ERROR = 0.02
MAX_SIZE_RATIOS = {"T5": 0.55, "SmolLM2": 0.55, "Piper": 0.75}
TOKENIZERS = {"T5": "google/flan-t5-small", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PIPER_CONFIG = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json")
NO_TIMING = {"latency.seconds": 0}

# Each sentence with its phonemes in eSpeak's IPA (model-written). The first four are the run's data.
SENTENCES = {
    "The ferry leaves at seven.": "ðə fˈɛɹi lˈiːvz æt sˈɛvən.",
    "Why does bread rise faster in a warm kitchen?": "wˌaɪ dˈʌz bɹˈɛd ɹˈaɪz fˈæstɚɹ ɪn ɐ wˈɔːɹm kˈɪtʃən?",
    "She bought a piano last year.": "ʃiː bˈɔːt ɐ piˈænoʊ lˈæst jˈɪɹ.",
    "Turn left after the bridge, and follow the river.": "tˈɜːn lˈɛft ˈæftɚ ðə bɹˈɪdʒ, ænd fˈɑːloʊ ðə ɹˈɪvɚ.",
    "Hello!": "həlˈoʊ!",
    "Translate to German: the house is small.": "tɹænslˈeɪt tə dʒˈɜːmən: ðə hˈaʊs ɪz smˈɔːl.",
    "Water boils at 100 degrees.": "wˈɔːɾɚ bˈɔɪlz æt wˈʌn hˈʌndɹɪd dᵻɡɹˈiːz.",
    "Who wrote the first book about chess?": "hˌuː ɹˈoʊt ðə fˈɜːst bˈʊk ɐbˌaʊt tʃˈɛs?",
    "Please close the window before you go.": "plˈiːz klˈoʊs ðə wˈɪndoʊ bᵻfˌoːɹ juː ɡˈoʊ.",
    "It rained all night, so the match was moved to Sunday, and nobody came.": (
        "ɪt ɹˈeɪnd ˈɔːl nˈaɪt, sˌoʊ ðə mˈætʃ wʌz mˈuːvd tə sˈʌndeɪ, ænd nˈoʊbɑːdi kˈeɪm."
    ),
}
DATA_SENTENCES, HOLDOUT_SENTENCES = list(SENTENCES)[:4], list(SENTENCES)[4:]


def load_piper_config() -> tuple[dict[str, list[int]], list[float]]:
    """Return the voice's phoneme ids and its `scales` input."""
    config = json.loads(Path(hf_hub_download(*PIPER_CONFIG)).read_text(encoding="utf-8"))
    return config["phoneme_id_map"], [config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]


def encode_sentences(name: str, sentences: list[str]) -> list[Feed]:
    """Return one feed of the model `name` for each sentence."""
    if name in TOKENIZERS:
        tokenizer = Tokenizer.from_file(hf_hub_download(TOKENIZERS[name], "tokenizer.json"))
        rows = [np.int64([tokenizer.encode(sentence).ids]) for sentence in sentences]
        return [{"input_ids": row, "attention_mask": np.ones_like(row)} for row in rows]
    id_map, scales = load_piper_config()
    rows = [np.int64([[id_map[symbol][0] for symbol in "_".join(f"^{SENTENCES[text]}$")]]) for text in sentences]
    return [{"input": row, "input_lengths": np.int64([row.size]), "scales": np.float32(scales)} for row in rows]


def describe_generated_data(name: str) -> dict[str, Any] | None:
    """Return the `data` section of a run without data. Piper's `scales` cannot be inferred from its graph."""
    return {"generate": {"scales": {"value": load_piper_config()[1]}}} if name == "Piper" else None


@functools.cache
def find_webgpu_device() -> ort.OrtEpDevice:
    ort.register_execution_provider_library("webgpu", webgpu.get_library_path())
    return next(device for device in ort.get_ep_devices() if device.ep_name == webgpu.get_ep_name())


def run_model(path: Path, feeds: list[Feed], *, on_webgpu: bool) -> list[np.ndarray]:
    """Return the first output for each feed from a plain session. Random operators are made deterministic."""
    options, model = ort.SessionOptions(), ir.load(path)
    options.log_severity_level = 3
    if on_webgpu:
        options.add_provider_for_devices([find_webgpu_device()], {})
    if is_random := deterministic_random.has_random_ops(model):
        feeds = [feed | deterministic_random.create_batch_feed(index) for index, feed in enumerate(feeds)]
    loadable = ir.to_proto(deterministic_random.replace_random_ops(model)).SerializeToString() if is_random else path
    session = ort.InferenceSession(loadable, options, enable_fallback=False)
    return [session.run(None, feed)[0] for feed in feeds]


def measure_on_webgpu(source: Path, candidate: Path, feeds: list[Feed]) -> float:
    """Return the largest relative L2 error against `source` on the CPU. A changed shape or a NaN gives inf."""
    pairs = zip(run_model(source, feeds, on_webgpu=False), run_model(candidate, feeds, on_webgpu=True), strict=True)
    errors = [
        np.linalg.norm(actual - expected) / np.linalg.norm(expected) if actual.shape == expected.shape else np.inf
        for expected, actual in pairs
    ]
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def run_case(name: str, source: Path, has_data: bool, directory: Path) -> bool:
    """Print one row of the table, and return whether it meets the bounds."""
    data = {"feeds": encode_sentences(name, DATA_SENTENCES)} if has_data else {"data": describe_generated_data(name)}
    recipe, start = {"model": source, "passes": ["cleanup", "fp16"]}, time.process_time()
    report = burnish.run(recipe, **data, output=directory, overrides=NO_TIMING, cache=False)
    cpu_seconds, label = time.process_time() - start, "4 sentences" if has_data else "generated"
    if not report.passed:
        print_row(name, label, f"{report.verdict}: {report.reasons}")
        return False
    row = report.result
    size_ratio = row.size_bytes / report.source.size_bytes
    error = measure_on_webgpu(source, directory / "model.onnx", encode_sentences(name, HOLDOUT_SENTENCES))
    reported = row.accuracy.outputs[0].metrics["relative_error"].worst
    counts = f"{row.shares['multiply_adds_in_fp16']:.1%}", row.counts.get("trial_models", 0), f"{cpu_seconds:.0f}"
    print_row(name, label, f"{size_ratio:.3f}", f"{reported:.2g}", f"{error:.2g}", *counts)
    return size_ratio <= MAX_SIZE_RATIOS[name] and error <= MAX_ERROR


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", metavar="NAME[=PATH]", help=f"NAME is one of {list(MAX_SIZE_RATIOS)}.")
    parser.add_argument("--only", choices=["data", "generated"], help="Run only with data, or only without.")
    options = parser.parse_args()
    print_header("Model", "Data", "Size", "Reported error", "Error on WebGPU", "MACs in fp16", "Trials", "CPU seconds")
    results = []
    for name, _, path in (argument.partition("=") for argument in options.models):
        if name not in MAX_SIZE_RATIOS or (name == "T5" and not path):
            parser.error(f"expected T5=PATH, SmolLM2[=PATH] or Piper[=PATH], not {name!r}")
        for kind in [options.only] if options.only else ["data", "generated"]:
            with tempfile.TemporaryDirectory() as directory:
                results.append(
                    run_case(name, Path(path or fetch_model_path(name)), kind == "data", Path(directory, "output"))
                )
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
