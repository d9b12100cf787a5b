"""Write a model in the directory layout that an application's library loads."""

from .base import Layout as Layout
from .base import LayoutRequest as LayoutRequest
from .onnxruntime_genai import create_genai_layout
from .transformers_js import create_transformers_js_layout

_LAYOUT_FACTORIES = {"transformers.js": create_transformers_js_layout, "onnxruntime-genai": create_genai_layout}


def create_layout(request: LayoutRequest) -> Layout:
    """Raise `OutputError` if the library could not load the model. Nothing is written yet."""
    return _LAYOUT_FACTORIES[request.layout_name](request)
