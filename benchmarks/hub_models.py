"""The public models that the benchmarks use."""

from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from burnish.engine.models.locator import locate_model
from burnish.engine.support.progress import Progress

MODELS = {
    "ResNet-50": "hf://microsoft/resnet-50",
    "MiniLM": "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx",
    "SmolLM2": "hf://HuggingFaceTB/SmolLM2-135M-Instruct",
    "Piper": "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "Kokoro": "hf://onnx-community/Kokoro-82M-v1.0-ONNX/onnx/model.onnx",
    "ViT-B/16": "hf://google/vit-base-patch16-224",
    "DINOv2": "hf://facebook/dinov2-small",
    "BERT-base": "hf://google-bert/bert-base-uncased",
    "GPT-2": "hf://openai-community/gpt2",
}


def fetch_model_path(name: str) -> Path:
    """Fetched or exported in another process, since a child's peak memory starts at that of its parent."""
    with ProcessPoolExecutor(1) as executor:
        path = executor.submit(locate_model, MODELS[name], Progress()).result()
    return path / "model.onnx" if path.is_dir() else path
