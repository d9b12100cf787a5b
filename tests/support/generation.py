"""Tiny seeded decoders and encoder-decoders, in the layouts of Optimum and onnxruntime-genai."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from support.engine import FAST_LATENCY_SECTION, save_model
from support.models import parse_model, random_normal

VOCABULARY_SIZE, WIDTH, HEAD_COUNT, HEAD_SIZE, LAYER_COUNT, CONTEXT_LENGTH = 300, 64, 2, 32, 2, 96
START_TOKEN, EOS_TOKEN = 1, 2
MAX_NEW_TOKENS = 8

_CACHE_SHAPE = f"batch_size,{HEAD_COUNT},{{}},{HEAD_SIZE}"
_CONSTANTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "two": np.int64(2),
    "last_axis": np.array([1]),
    "mask_axes": np.array([1, 2]),
    "head_shape": np.array([0, 0, HEAD_COUNT, HEAD_SIZE]),
    "merged_shape": np.array([0, 0, WIDTH]),
    "scale": np.float32(HEAD_SIZE**-0.5),
    "masked": np.float32(-1e4),
    "unmasked": np.float32(0),
    "gain": np.ones(WIDTH, np.float32),
}


@dataclass(frozen=True)
class DecoderOptions:
    noise: float = 0.0
    """The relative size of a random change of every weight."""
    zeroes_cache_from: int | None = None
    """From this length of the cache on, the past values are multiplied by zero."""
    cross_attention: bool = False


def _create_weights(noise, prefix="", layer_count=LAYER_COUNT):
    shapes = {"embedding": (VOCABULARY_SIZE, WIDTH), "positions": (CONTEXT_LENGTH, WIDTH)}
    shapes["head"] = (WIDTH, VOCABULARY_SIZE)
    for layer in range(layer_count):
        shapes |= {f"w{name}{layer}": (WIDTH, WIDTH) for name in ("q", "k", "v", "o", "cq", "ck", "cv", "co")}
    weights = {}
    for seed, (name, shape) in enumerate(shapes.items(), 100 * len(prefix)):
        weight = random_normal(seed, *shape, scale={"embedding": 1, "positions": 0.5, "head": 0.4}.get(name, 0.15))
        weights[name] = weight * (1 + random_normal(seed + 1000, *shape, scale=noise))
    return weights


def _project_heads(output, source, weight):
    return f"""{output}_flat = MatMul({source}, {weight})
        {output}_split = Reshape({output}_flat, head_shape)
        {output} = Transpose<perm=[0,2,1,3]>({output}_split)"""


def _attend(name, hidden, keys, values, bias, weights):
    """`weights` are the names of the query and output projections. The result is `name`."""
    return f"""{_project_heads(f"{name}_q", hidden, weights[0])}
        {name}_kt = Transpose<perm=[0,1,3,2]>({keys})
        {name}_dots = MatMul({name}_q, {name}_kt)
        {name}_scaled = Mul({name}_dots, scale)
        {name}_scores = Add({name}_scaled, {bias})
        {name}_p = Softmax<axis=-1>({name}_scores)
        {name}_heads = MatMul({name}_p, {values})
        {name}_rows = Transpose<perm=[0,2,1,3]>({name}_heads)
        {name}_merged = Reshape({name}_rows, merged_shape)
        {name}_out = MatMul({name}_merged, {weights[1]})
        {name}_sum = Add({hidden}, {name}_out)
        {name} = LayerNormalization({name}_sum, gain)"""


def _create_padding_bias(name, mask):
    return f"""{name}_flags = Cast<to=9>({mask})
        {name}_rows = Where({name}_flags, unmasked, masked)
        {name} = Unsqueeze({name}_rows, mask_axes)"""


def _create_decoder_body(options, has_past):
    """Cache tensors are called `pastN_key` and `presentN_key`, with `cross_` before `key` for the encoder's."""
    lines = [
        "ids_shape = Shape(input_ids)\n length = Gather(ids_shape, one)",
        "past_shape = Shape(past0_key)\n start = Gather(past_shape, two)" if has_past else "start = Identity(zero)",
        "total = Add(start, length)\n queries = Range(start, total, one)\n keys = Range(zero, total, one)",
        "query_column = Unsqueeze(queries, last_axis)\n is_visible = LessOrEqual(keys, query_column)",
        "causal = Where(is_visible, unmasked, masked)\n tokens = Gather(embedding, input_ids)",
        f"offsets = Gather(positions, {'queries' if options.cross_attention else 'position_ids'})",
        "h0 = Add(tokens, offsets)",
    ]
    if options.cross_attention:
        lines += ["bias = Identity(causal)", _create_padding_bias("cross_bias", "encoder_attention_mask")]
    else:
        lines += [_create_padding_bias("padding", "attention_mask"), "bias = Add(causal, padding)"]
    if has_past and options.zeroes_cache_from is not None:
        lines.append("is_intact = Less(start, fault_length)\n cache_gain = Cast<to=1>(is_intact)")
    for layer in range(LAYER_COUNT):
        for kind in ("key", "value"):
            past, present = f"past{layer}_{kind}", f"present{layer}_{kind}"
            lines.append(
                _project_heads(f"new{layer}_{kind}" if has_past else present, f"h{layer}", f"w{kind[0]}{layer}")
            )
            if has_past and options.zeroes_cache_from is not None and kind == "value":
                lines.append(f"[scale_cache{layer}] scaled_{past} = Mul({past}, cache_gain)")
                past = f"scaled_{past}"
            if has_past:
                lines.append(f"{present} = Concat<axis=2>({past}, new{layer}_{kind})")
            if options.cross_attention and not has_past:
                lines.append(
                    _project_heads(f"present{layer}_cross_{kind}", "encoder_hidden_states", f"wc{kind[0]}{layer}")
                )
        output = f"self{layer}" if options.cross_attention else f"h{layer + 1}"
        cache = f"present{layer}_key", f"present{layer}_value"
        lines.append(_attend(output, f"h{layer}", *cache, "bias", (f"wq{layer}", f"wo{layer}")))
        if options.cross_attention:
            cache = (f"{'past' if has_past else 'present'}{layer}_cross_{kind}" for kind in ("key", "value"))
            lines.append(_attend(f"h{layer + 1}", output, *cache, "cross_bias", (f"wcq{layer}", f"wco{layer}")))
    return "\n".join([*lines, f"logits = MatMul(h{LAYER_COUNT}, head)"])


def _declare_cache(prefix, length, kinds=("key", "value")):
    shape = _CACHE_SHAPE.format(length)
    return [f"float[{shape}] {prefix}{layer}_{kind}" for layer in range(LAYER_COUNT) for kind in kinds]


def _parse_component(inputs, outputs, body, initializers, cross_attention=False):
    model = parse_model(f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}")
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in initializers.items() if name in used
    )
    names = {
        f"{prefix}{layer}_{part}{kind}": f"{optimum_prefix}.{layer}.{scope * cross_attention}{kind}"
        for prefix, optimum_prefix in (("past", "past_key_values"), ("present", "present"))
        for part, scope in (("", "decoder."), ("cross_", "encoder."))
        for layer in range(LAYER_COUNT)
        for kind in ("key", "value")
    }
    rename_values(model.graph, names)
    return model


def rename_values(graph, names):
    for value in (*graph.input, *graph.output):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]


def create_decoder(*, has_past=True, **keywords):
    options = DecoderOptions(**keywords)
    inputs = ["int64[batch_size,sequence_length] input_ids"]
    outputs = [
        f"float[batch_size,sequence_length,{VOCABULARY_SIZE}] logits",
        *_declare_cache("present", "total_length"),
    ]
    if options.cross_attention:
        inputs.append("int64[batch_size,encoder_sequence_length] encoder_attention_mask")
        cross_cache = _declare_cache("past" if has_past else "present", "encoder_length", ("cross_key", "cross_value"))
        inputs += (
            cross_cache if has_past else [f"float[batch_size,encoder_sequence_length,{WIDTH}] encoder_hidden_states"]
        )
        outputs += [] if has_past else cross_cache
    else:
        inputs += ["int64[batch_size,total_length] attention_mask", "int64[batch_size,sequence_length] position_ids"]
    inputs += _declare_cache("past", "past_sequence_length") * has_past
    initializers = _CONSTANTS | _create_weights(options.noise) | {"fault_length": options.zeroes_cache_from or 0}
    body = _create_decoder_body(options, has_past)
    return _parse_component(inputs, outputs, body, initializers, options.cross_attention)


def create_encoder(noise=0.0):
    body = [
        "h0 = Gather(embedding, input_ids)",
        _create_padding_bias("bias", "attention_mask"),
        *(_project_heads(kind, "h0", f"w{kind[0]}0") for kind in ("key", "value")),
        _attend("last_hidden_state", "h0", "key", "value", "bias", ("wq0", "wo0")),
    ]
    inputs = [f"int64[batch_size,encoder_sequence_length] {name}" for name in ("input_ids", "attention_mask")]
    outputs = [f"float[batch_size,encoder_sequence_length,{WIDTH}] last_hidden_state"]
    return _parse_component(inputs, outputs, "\n".join(body), _CONSTANTS | _create_weights(noise, "encoder", 1))


def merge_decoders(first_step, later_steps):
    """As Optimum merges them: one If over shared weights, with empty cross-attention outputs after the first step."""
    helper, outputs = onnx.helper, first_step.graph.output
    empty = onnx.numpy_helper.from_array(np.zeros((0, HEAD_COUNT, 1, HEAD_SIZE), np.float32))
    missing = {value.name for value in outputs} - {value.name for value in later_steps.graph.output}
    placeholders = [helper.make_node("Constant", [], [name], value=empty) for name in sorted(missing)]
    branches = {}
    for key, nodes in (
        ("then_branch", [*later_steps.graph.node, *placeholders]),
        ("else_branch", first_step.graph.node),
    ):
        values = [helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, None) for value in outputs]
        branches[key] = helper.make_graph(nodes, key, [], values)
        rename_values(branches[key], {name: f"{key}/{name}" for node in nodes for name in node.output})
    graphs = first_step.graph, later_steps.graph
    inputs = [*{value.name: value for graph in graphs for value in graph.input}.values()]
    inputs.append(helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    weights = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}.values()
    node = helper.make_node("If", ["use_cache_branch"], [value.name for value in outputs], **branches)
    graph = helper.make_graph([node], "merged", inputs, outputs, weights)
    return helper.make_model(graph, ir_version=first_step.ir_version, opset_imports=first_step.opset_import)


def write_json(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content), encoding="utf-8")


def write_tokenizer(path="tokenizer.json", size=VOCABULARY_SIZE):
    """A tokenizer whose words are `w3`, `w4` and so on."""
    vocabulary = {"<pad>": 0, "<s>": 1, "</s>": 2} | {f"w{index}": index for index in range(3, size)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<pad>"}
    write_json(path, {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model})


def write_config(directory, **overrides):
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEAD_COUNT, "num_hidden_layers": LAYER_COUNT}
    config = {"model_type": "tiny", "eos_token_id": EOS_TOKEN, "max_position_embeddings": CONTEXT_LENGTH, **sizes}
    write_json(Path(directory, "config.json"), config | overrides)
    write_tokenizer(Path(directory, "tokenizer.json"))


def write_decoder_directory(directory="decoder", **options):
    save_model(create_decoder(**options), Path(directory, "model.onnx"))
    write_config(directory)
    return str(directory)


def write_encoder_decoder_directory(directory="translator", *, merged=True, encoder_noise=0.0, **options):
    first, later = (create_decoder(has_past=flag, cross_attention=True, **options) for flag in (False, True))
    decoders = {"decoder_model": first, "decoder_with_past_model": later}
    decoders = {"decoder_model_merged": merge_decoders(first, later)} if merged else decoders
    for name, model in {"encoder_model": create_encoder(encoder_noise), **decoders}.items():
        save_model(model, Path(directory, "onnx", f"{name}.onnx"))
    write_config(directory, is_encoder_decoder=True, decoder_start_token_id=START_TOKEN)
    return str(directory)


def create_prompts(count, length=None):
    generator = np.random.default_rng(0)
    rows = (generator.integers(3, VOCABULARY_SIZE, length or 4 + index % 5) for index in range(count))
    return [" ".join(f"w{token}" for token in row) for row in rows]


def write_prompts(count=8, length=None, path="prompts.txt"):
    Path(path).write_text("\n".join(create_prompts(count, length)), encoding="utf-8")
    return path


def create_generation_recipe(model, passes=(), **overrides):
    recipe = {"model": model, "passes": list(passes), "latency": FAST_LATENCY_SECTION, "output": "out"}
    data = {} if "data" in overrides else {"data": write_prompts()}
    return recipe | {"max_new_tokens": MAX_NEW_TOKENS} | data | overrides
