"""How time and memory grow with weights, nodes and samples. Needs no network, and for weights 25 GB of free disk.

python benchmarks/scale.py
python benchmarks/scale.py --only passes [--passes fuse opset] [--nodes 1000]
"""

import argparse
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from processes import BURNISH, ProcessCommand, ProcessCost, print_header, print_row, run_once

# NumPy and ONNX are imported only in a helper process: a child's peak memory starts at that of its parent.


def write_model(path: Path, layers: int, width: int, chain: bool) -> None:
    """Residual layers of six nodes, one of them redundant, in one deep chain or in parallel chains of ten."""
    import numpy as np
    import onnx
    from onnx import helper

    generator, nodes, weights, chain_outputs, last = np.random.default_rng(0), [], [], [], "x"
    with path.with_suffix(".data").open("wb") as file:
        for n in range(layers):
            for name, shape in ((f"w{n}", (width, width)), (f"b{n}", (width,))):
                tensor = onnx.TensorProto(name=name, dims=shape, data_type=onnx.TensorProto.FLOAT, data_location=1)
                for key, value in (("location", Path(file.name).name), ("offset", file.tell())):
                    tensor.external_data.add(key=key, value=str(value))
                (generator.standard_normal(shape, np.float32) / np.float32(width**0.5 * layers**0.5)).tofile(file)
                weights.append(tensor)
            for op_type, inputs, output in (
                ("MatMul", [last, f"w{n}"], "m"),
                ("Add", [f"m{n}", f"b{n}"], "a"),
                ("Identity", [f"a{n}"], "i"),
                ("Sigmoid", [f"i{n}"], "s"),
                ("Mul", [f"i{n}", f"s{n}"], "g"),
                ("Add", [last, f"g{n}"], "r"),
            ):
                nodes.append(helper.make_node(op_type, inputs, [f"{output}{n}"]))
            last = f"r{n}"
            if n == layers - 1 or (not chain and n % 10 == 9):
                chain_outputs.append(last)
                last = "x"
    nodes.append(helper.make_node("Sum", chain_outputs, ["y"]))
    graph_io = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width])] for name in "xy"]
    graph = helper.make_graph(nodes, "layers", *graph_io, weights)
    path.write_bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()
    )


def write_samples(path: Path, count: int, width: int) -> None:
    import numpy as np

    np.save(path, np.random.default_rng(1).standard_normal((count, width), np.float32))


def run_in_subprocess(function, *arguments) -> None:
    with ProcessPoolExecutor(1) as helper:
        helper.submit(function, *arguments).result()


def measure_cost(directory: Path, *flags: str, **keys: object) -> ProcessCost:
    (directory / "recipe.yaml").write_text(json.dumps({"model": "model.onnx", "passes": ["cleanup", "fp16"], **keys}))
    return run_once(
        ProcessCommand([*BURNISH, "run", "recipe.yaml", "--no-cache", *flags], [directory / "out"]), directory
    )


def benchmark_weights(directory: Path) -> None:
    run_in_subprocess(write_model, directory / "model.onnx", 19, 8192, True)
    size = f"{(directory / 'model.data').stat().st_size / 1e9:.1f} GB"
    print_row(f"{size} of weights, `--no-eval`", measure_cost(directory, "--no-eval"), "")
    data = {"samples": 4, "generate": {"x": {"range": [-2, 2]}}}
    print_row(f"{size} of weights, evaluated on 4 samples", measure_cost(directory, data=data), "")


def benchmark_int4(directory: Path) -> None:
    run_in_subprocess(write_model, directory / "model.onnx", 304, 2048, True)
    run_in_subprocess(write_samples, directory / "x.npy", 128, 2048)
    size = f"{(directory / 'model.data').stat().st_size / 1e9:.1f} GB"
    keys = {"data": {"path": "x.npy", "batch_size": 16}, "accuracy": {"relative_error": 0.2}, "latency": {"seconds": 0}}
    print_row(
        f"{size} of weights, calibrated `int4` in their place", measure_cost(directory, passes=["int4"], **keys), ""
    )


def benchmark_nodes(directory: Path) -> None:
    for shape, chain in (("side by side", False), ("one chain", True)):
        costs = []
        for layers in (1_000, 10_000):
            run_in_subprocess(write_model, directory / "model.onnx", layers, 8, chain)
            costs.append(measure_cost(directory, "--no-eval"))
        print_row(f"6,000 nodes, {shape}, `--no-eval`", costs[0], "")
        print_row(
            f"60,000 nodes, {shape}, `--no-eval`", costs[1], f"{costs[1].seconds / costs[0].seconds:.1f} times the time"
        )


def benchmark_samples(directory: Path) -> None:
    run_in_subprocess(write_model, directory / "model.onnx", 2, 2048, True)
    costs = []
    for count in (2_000, 20_000, 200_000):
        run_in_subprocess(write_samples, directory / "x.npy", count, 2048)
        costs.append(measure_cost(directory, data={"path": "x.npy", "batch_size": 50}))
        growth = f"{costs[-1].megabytes / costs[-2].megabytes:.2f} times the memory" if len(costs) > 1 else ""
        print_row(f"{count:,} samples", costs[-1], growth)


def print_pass_growth(directory: Path, names: list[str] | None, node_count: int) -> None:
    """Time each pass on `node_count` nodes and on ten times as many, without the start-up that would hide growth."""
    from scale_graphs import PASS_CASES, measure_pass_seconds

    for label, case in PASS_CASES.items():
        if names and label.split(",")[0] not in names:
            continue
        count = node_count // 4 if case.is_evaluated else node_count
        count -= count % case.block.node_count
        measure_pass_seconds(label, case.block.node_count, True, directory)  # Imports and schema caches.
        for layout, is_chain in (("one chain", True), ("side by side, an output each", False)):
            before, large, after = (
                measure_pass_seconds(label, n, is_chain, directory) for n in (count, 10 * count, count)
            )
            growth = f"{2 * large / (before + after):.1f} times the time"
            print_row(f"{label}: {10 * count:,} nodes, {layout}", f"{large:.2f} s of CPU", growth)


def main() -> None:
    def benchmark_passes(directory: Path) -> None:
        run_in_subprocess(print_pass_growth, directory, options.passes, options.nodes)

    jobs = {
        job.__name__.removeprefix("benchmark_"): job
        for job in (benchmark_weights, benchmark_int4, benchmark_nodes, benchmark_samples, benchmark_passes)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=jobs, nargs="+", default=list(jobs))
    parser.add_argument("--passes", nargs="+", help="the passes of the `passes` job; by default all")
    parser.add_argument("--nodes", type=int, default=1000, help="the smaller node count of the `passes` job")
    options = parser.parse_args()
    print_header("`cleanup` and `fp16`, unless a pass is named", "Cost", "Growth")
    for name in options.only:
        with tempfile.TemporaryDirectory() as directory:
            jobs[name](Path(directory))


if __name__ == "__main__":
    main()
