"""Small detectors with raw heads, whose inputs are their own activations."""

import numpy as np

from support.models import parse_model

HEAD_KINDS = ("yolov8", "yolov5", "detr", "rt_detr", "ssd")
CLASS_COUNT = 5


def create_head_outputs(kind, seed, batch_size=1, object_count=4):
    """Outputs in which each of `object_count` objects has a confident box. Anchor heads also have two duplicates."""
    generator = np.random.default_rng(seed)
    box_count = {"detr": 30, "rt_detr": 30, "ssd": 1000}.get(kind, 64)
    shape = (batch_size, box_count)
    boxes = np.concatenate([generator.uniform(0.2, 0.8, (*shape, 2)), generator.uniform(0.05, 0.15, (*shape, 2))], -1)
    logits = generator.normal(-7, 0.5, (*shape, CLASS_COUNT))
    for index in range(object_count):
        boxes[:, 3 * index, :2] = (index + 1) / (object_count + 1)
        for duplicate in range(1 if "detr" in kind else 3):
            boxes[:, 3 * index + duplicate] = boxes[:, 3 * index] + 0.002 * duplicate
            logits[:, 3 * index + duplicate, index % CLASS_COUNT] = generator.uniform(3, 4) - duplicate
    scores, background = 1 / (1 + np.exp(-logits)), np.zeros((*shape, 1))
    if kind == "yolov8":
        outputs = {"output0": np.concatenate([640 * boxes, scores], -1).swapaxes(1, 2)}
    elif kind == "yolov5":
        conditional = 0.99 * scores / scores.sum(-1, keepdims=True)
        outputs = {"output0": np.concatenate([640 * boxes, scores.max(-1, keepdims=True), conditional], -1)}
    elif kind == "ssd":
        exponentials = np.exp(np.concatenate([background, logits], -1))
        corners = np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)
        outputs = {"confidences": exponentials / exponentials.sum(-1, keepdims=True), "locations": corners}
    else:
        logits = np.concatenate([logits, background], -1) + 5 if kind == "detr" else logits
        outputs = {"logits": logits, "pred_boxes": boxes}
    return {name: np.ascontiguousarray(array, np.float32) for name, array in outputs.items()}


def create_head_model(kind, opset=17):
    """A model that returns `create_head_outputs(kind, 0)`, scaled slightly by each sample of its input."""
    outputs = create_head_outputs(kind, 0)
    declarations = ", ".join(
        f"float[batch,{array.shape[1]},{array.shape[2]}] {name}" for name, array in outputs.items()
    )
    body = "\n".join(f"{name} = Mul({name}_values, factor)" for name in outputs)
    text = f"""g (float[batch,1,1] x) => ({declarations}) {{
        unit = Sigmoid(x)
        change = Mul(unit, amplitude)
        factor = Sub(one, change)
        {body}
    }}"""
    constants = {f"{name}_values": array for name, array in outputs.items()}
    return parse_model(text, opset=opset, amplitude=np.float32(0.005), one=np.float32(1), **constants)
