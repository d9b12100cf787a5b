"""The error that the fp16 simulation predicts, against the real error on WebGPU. Prints a table of docs/simulation.md.

    python benchmarks/simulation_accuracy.py [--seeds 3] [--only TEXT] [--model NAME MODEL.onnx INPUTS.npz...]

It needs Burnish's `webgpu` extra. Each seed draws new weights and inputs. A `--model` is an fp32 file, and each .npz
file holds one batch of its inputs. Burnish's `fp16` pass converts every model, from its structure alone.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from processes import print_header, print_row
from seeded_models import Feed, ModelWithFeeds, SeededGraphBuilder

import burnish
from burnish.engine.runtime.session_factory import open_session
from burnish.engine.targets.registry import TARGETS
from burnish.passes.simulation import simulate_rounding


def build_matmul(
    graph: SeededGraphBuilder, depth: int, threshold: float = -np.inf, outlier: int | None = None
) -> ModelWithFeeds:
    x = graph.sample_normal(64, depth)
    x[x < threshold] = 0
    if outlier is not None:
        x[:, outlier] *= 100
    graph.add_linear("x", depth, 64)
    return graph.build_case(x)


def build_positive_matmul(graph: SeededGraphBuilder) -> ModelWithFeeds:
    graph.add_node("MatMul", "x", abs(graph.sample_normal(2048, 64)))
    return graph.build_case(abs(graph.sample_normal(16, 2048)))


def build_conv(graph: SeededGraphBuilder, **options: int) -> ModelWithFeeds:
    graph.add_conv("x", 128, 128, **options)
    return graph.build_case(graph.sample_normal(1, 128, 12, 12))


def build_conv_transpose(graph: SeededGraphBuilder) -> ModelWithFeeds:
    graph.add_conv_transpose("x", 128, 32)
    return graph.build_case(np.maximum(graph.sample_normal(1, 128, 12, 12), 0))


def build_unet(graph: SeededGraphBuilder) -> ModelWithFeeds:
    def add_block(x: str, channels: int, filters: int) -> str:
        x = graph.add_node("Relu", graph.add_conv(x, channels, filters))
        return graph.add_node("Relu", graph.add_conv(x, filters, filters))

    x, skips = add_block("x", 3, 16), []
    for width in (16, 32):
        skips.append(x)
        x = add_block(graph.add_node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), width, 2 * width)
    for width in (32, 16):
        x = graph.add_node("Concat", graph.add_conv_transpose(x, 2 * width, width), skips.pop(), axis=1)
        x = add_block(x, 2 * width, width)
    graph.add_conv(x, 16, 4, size=1)
    return graph.build_case(graph.sample_normal(1, 3, 32, 32))


def build_resnet(graph: SeededGraphBuilder) -> ModelWithFeeds:
    x = graph.add_node("Relu", graph.add_conv("x", 3, 128, size=7, stride=2))
    for _ in range(4):
        branch = graph.add_node("Relu", graph.add_conv(x, 128, 32, size=1))
        branch = graph.add_node("Relu", graph.add_conv(branch, 32, 32))
        x = graph.add_node("Relu", graph.add_node("Add", x, graph.add_conv(branch, 32, 128, size=1)))
    features = graph.add_node("Flatten", graph.add_node("GlobalAveragePool", x))
    graph.add_node("Gemm", features, graph.sample_normal(100, 128, scale=0.1), transB=1)
    return graph.build_case(graph.sample_normal(2, 3, 32, 32))


def build_transformer(graph: SeededGraphBuilder) -> ModelWithFeeds:
    x, width, add_node = "x", 128, graph.add_node
    for _ in range(3):
        normalized = add_node("LayerNormalization", x, np.ones(width, np.float32))
        query, key, value = (graph.add_linear(normalized, width, width) for _ in range(3))
        scores = add_node("MatMul", query, add_node("Transpose", key, perm=[0, 2, 1]))
        probabilities = add_node("Softmax", add_node("Mul", scores, np.array(width**-0.5, np.float32)))
        x = add_node("Add", x, graph.add_linear(add_node("MatMul", probabilities, value), width, width))
        hidden = graph.add_linear(add_node("LayerNormalization", x, np.ones(width, np.float32)), width, 4 * width)
        x = add_node("Add", x, graph.add_linear(add_node("Gelu", hidden), 4 * width, width))
    return graph.build_case(graph.sample_normal(2, 24, width))


BUILDERS: dict[str, Callable[[SeededGraphBuilder], ModelWithFeeds]] = {
    "MatMul, depth 256": partial(build_matmul, depth=256),
    "MatMul, depth 2,048": partial(build_matmul, depth=2048),
    "MatMul, depth 2,048, positive terms": build_positive_matmul,
    "MatMul, depth 1,024, 90% zeros": partial(build_matmul, depth=1024, threshold=1.3),
    "MatMul, depth 1,024, outlier first": partial(build_matmul, depth=1024, outlier=0),
    "MatMul, depth 1,024, outlier last": partial(build_matmul, depth=1024, outlier=-1),
    "Conv, 3 x 3 x 128": build_conv,
    "Conv, 1 x 1 x 128": partial(build_conv, size=1),
    "Conv, 7 x 7 depthwise": partial(build_conv, size=7, group=128),
    "ConvTranspose, 2 x 2 x 128": build_conv_transpose,
    "Seeded U-Net": build_unet,
    "Seeded ResNet": build_resnet,
    "Seeded transformer": build_transformer,
}


def compute_outputs(model: onnx.ModelProto, target: str, feeds: list[Feed]) -> list[np.ndarray]:
    """The first output for each feed."""
    with tempfile.TemporaryDirectory() as directory:
        onnx.save(model, path := Path(directory, "model.onnx"))
        session = open_session(path, TARGETS[target])
        try:
            return [np.array(session.run(feed)[model.graph.output[0].name], np.float64) for feed in feeds]
        finally:
            session.close()


def measure_errors(source: onnx.ModelProto, feeds: list[Feed]) -> Iterator[tuple[float, float]]:
    """The predicted and the real relative L2 error for each feed."""
    converted = burnish.apply(source, ["fp16"], target="webgpu", evaluate=False).model
    simulated = ir.to_proto(simulate_rounding(ir.from_proto(converted), TARGETS["webgpu"].capabilities))
    runs = ((source, "cpu"), (simulated, "cpu"), (converted, "webgpu"))
    for expected, predicted, real in zip(*(compute_outputs(*run, feeds) for run in runs), strict=True):
        norm = np.linalg.norm(expected)
        yield np.linalg.norm(predicted - expected) / norm, np.linalg.norm(real - expected) / norm


def print_errors(name: str, cases: Iterable[ModelWithFeeds]) -> None:
    predicted, real = np.array([errors for case in cases for errors in measure_errors(*case)]).T
    ratios = predicted / real
    print_row(name, f"{predicted.mean():.2g}", f"{real.mean():.2g}", f"{ratios.min():.2f} to {ratios.max():.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the seeded cases whose names contain this text")
    parser.add_argument("--model", nargs="+", action="append", default=[])
    arguments = parser.parse_args()
    print_header("Case", "Predicted", "WebGPU", "Ratio")
    for name, build in BUILDERS.items():
        if arguments.only in name and arguments.seeds:
            print_errors(name, (build(SeededGraphBuilder(seed)) for seed in range(arguments.seeds)))
    for name, model_path, *feed_paths in arguments.model:
        print_errors(name, [(onnx.load(model_path), [dict(np.load(path)) for path in feed_paths])])


if __name__ == "__main__":
    main()
