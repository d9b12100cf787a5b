"""Seeded decoders and other small models for the int4 pass."""

import numpy as np
import onnx
from onnx import numpy_helper

import burnish
from support.int8 import create_optimized_session
from support.models import parse_model, random_normal

VOCABULARY_SIZE, WIDTH = 160, 96
LOOSE_LIMITS = {"relative_error": 10}


def create_decoder(layer_count=2, seed=0, *, head="Transpose", sensitive_layer=None):
    """A pre-norm decoder with gated MLPs, outlier channels, and a table that `head` ties to the output layer.

    The table has low rank plus noise, so the channels are correlated, as GPTQ assumes.
    """
    seeds = iter(range(100 * seed, 100 * seed + 100))
    table = random_normal(next(seeds), VOCABULARY_SIZE, 12) @ random_normal(next(seeds), 12, WIDTH, scale=0.1)
    weights = {"table": table + random_normal(next(seeds), VOCABULARY_SIZE, WIDTH, scale=0.1), "axis": np.int64(1)}
    lines = [
        "[embed] e = Gather(table, input_ids)",
        "prefix = CumSum(e, axis)",
        "mixed = Tanh(prefix)",
        "h0 = Add(e, mixed)",
    ]
    for index in range(layer_count):
        scale = 0.2 if index == sensitive_layer else 0.02
        weights |= {
            f"gain{index}": np.exp(random_normal(next(seeds), WIDTH)) / 2,
            f"gate{index}": random_normal(next(seeds), WIDTH, 128, scale=0.1),
            f"up{index}": random_normal(next(seeds), WIDTH, 128, scale=0.1),
            f"down{index}": random_normal(next(seeds), 128, WIDTH, scale=scale),
        }
        lines += [
            f"n{index} = LayerNormalization(h{index}, gain{index})",
            f"[gate_{index}] g{index} = MatMul(n{index}, gate{index})",
            f"[up_{index}] u{index} = MatMul(n{index}, up{index})",
            f"a{index} = Sigmoid(g{index})",
            f"m{index} = Mul(a{index}, u{index})",
            f"[down_{index}] d{index} = MatMul(m{index}, down{index})",
            f"h{index + 1} = Add(h{index}, d{index})",
        ]
    if head == "Transpose":
        lines.append("output_weight = Transpose(table)")
    else:
        weights["output_weight"] = weights["table"].T.copy()
    weights["final_gain"] = np.full(WIDTH, 0.2, np.float32)
    lines += [f"final = LayerNormalization(h{layer_count}, final_gain)", "[head] logits = MatMul(final, output_weight)"]
    signature = f"(int64[batch,tokens] input_ids) => (float[batch,tokens,{VOCABULARY_SIZE}] logits)"
    return parse_model(f"decoder {signature} {{{'\n'.join(lines)}}}", **weights)


def create_token_feeds(count=24, seed=0, length=64):
    generator = np.random.default_rng(seed)
    return [{"input_ids": generator.integers(0, VOCABULARY_SIZE, (1, length))} for _ in range(count)]


def run_int4_pass(directory, proto, feeds, accuracy=LOOSE_LIMITS, *, recipe=None, later_passes=(), **options):
    """Return the report and, unless the run failed, the written model."""
    directory.mkdir(exist_ok=True)
    onnx.save(proto, directory / "source.onnx")
    settings = {
        "model": str(directory / "source.onnx"),
        "passes": [{"int4": options}, *later_passes],
        "latency": {"seconds": 0},
        "target": {"provider": "cpu", "session": {"intra_op_num_threads": 1}},
        "accuracy": accuracy,
    }
    report = burnish.run(settings | (recipe or {}), feeds=feeds, output=directory / "out", cache=False)
    if report.verdict in ("failed", "incomplete"):
        return report, None
    model = onnx.load(directory / "out" / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    return report, model


def get_bit_widths(proto):
    """Return the bits of each MatMulNBits and GatherBlockQuantized of the main graph, by node name."""
    return {node.name: item.i for node in proto.graph.node for item in node.attribute if item.name == "bits"}


def get_initializers(proto):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}


def compute_kl_divergence(proto, source, feeds):
    """Return the mean KL divergence per token, with the kernels that users get."""

    def compute_log_probabilities(model):
        session = create_optimized_session(model)
        logits = np.concatenate([session.run(["logits"], feed)[0] for feed in feeds]).astype(np.float64)
        return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)

    expected, actual = compute_log_probabilities(source), compute_log_probabilities(proto)
    return (np.exp(expected) * (expected - actual)).sum(-1).mean()
