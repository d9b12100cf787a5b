"""How time and memory grow with prompts and generated tokens, on a seeded decoder with a KV cache. Needs no network.

python benchmarks/generation_scale.py
"""

import json
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from processes import BURNISH, ProcessCommand, ProcessCost, print_header, print_row, run_once

_VOCABULARY_SIZE, _WIDTH, _PROMPT_LENGTH = 8192, 64, 8
_CASES = {"prompts": ((20, 16), (200, 16)), "tokens": ((6, 50), (6, 500))}
"""Each run's number of prompts and of generated tokens."""

_DECODER_TEXT = f"""<ir_version: 8, opset_import: ["": 17]>
decoder (int64[batch, length] input_ids, float[batch, 1, past, {_WIDTH}] past_key_0)
    => (float[batch, length, {_VOCABULARY_SIZE}] logits, float[batch, 1, total, {_WIDTH}] present_key_0)
<int64[1] head_axis = {{1}}, int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}, float masked = {{-10000}}> {{
    tokens = Gather(embedding, input_ids)
    x = Unsqueeze(tokens, head_axis)
    key = MatMul(x, key_weight)
    present_key_0 = Concat<axis=2>(past_key_0, key)
    past_shape = Shape(past_key_0)
    present_shape = Shape(present_key_0)
    start = Gather(past_shape, two)
    end = Gather(present_shape, two)
    query_positions = Range(start, end, one)
    key_positions = Range(zero, end, one)
    query_column = Unsqueeze(query_positions, head_axis)
    is_future = Greater(key_positions, query_column)
    keys = Transpose<perm=[0, 1, 3, 2]>(present_key_0)
    products = MatMul(x, keys)
    scores = Where(is_future, masked, products)
    weights = Softmax(scores)
    attended = MatMul(weights, present_key_0)
    residual = Add(x, attended)
    hidden = Squeeze(residual, head_axis)
    copy = Identity(hidden)
    logits = MatMul(copy, head)
}}"""


def write_decoder(directory: Path) -> None:
    # Imported only in a helper process: a child's peak memory starts at that of its parent.
    import numpy as np
    import onnx

    model, generator = onnx.parser.parse_model(_DECODER_TEXT), np.random.default_rng(0)
    shapes = {"embedding": (_VOCABULARY_SIZE, _WIDTH), "key_weight": (_WIDTH,) * 2, "head": (_WIDTH, _VOCABULARY_SIZE)}
    for name, shape in shapes.items():
        weight = generator.standard_normal(shape, np.float32) * (1 if name == "embedding" else 0.1)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, directory / "model.onnx")
    vocabulary = {"type": "WordLevel", "vocab": {str(i): i for i in range(_VOCABULARY_SIZE)}, "unk_token": "0"}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": vocabulary}
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))


def measure_cost(directory: Path, prompt_count: int, token_count: int) -> ProcessCost:
    generator = random.Random(0)
    prompts = (generator.choices(range(_VOCABULARY_SIZE), k=_PROMPT_LENGTH) for _ in range(prompt_count))
    (directory / "prompts.txt").write_text("\n".join(" ".join(map(str, prompt)) for prompt in prompts))
    recipe = {"model": "model.onnx", "task": "generation", "data": "prompts.txt", "passes": ["cleanup", "fp16"]}
    (directory / "recipe.yaml").write_text(json.dumps(recipe | {"max_new_tokens": token_count}))
    flags = "--no-cache", "--set", "latency.seconds=0"
    return run_once(ProcessCommand([*BURNISH, "run", "recipe.yaml", *flags], [directory / "out"]), directory)


def main() -> None:
    print_header("`cleanup` and `fp16` on", "Cost", "With ten times as many", "Time", "Memory")
    with tempfile.TemporaryDirectory() as directory:
        with ProcessPoolExecutor(1) as helper:
            helper.submit(write_decoder, Path(directory)).result()
        for name, sizes in _CASES.items():
            small, large = (measure_cost(Path(directory), *size) for size in sizes)
            ratios = f"{large.seconds / small.seconds:.1f}x", f"{large.megabytes / small.megabytes:.2f}x"
            print_row("{} prompts, {} tokens".format(*sizes[0]), small, f"{name}: {large}", *ratios)


if __name__ == "__main__":
    main()
