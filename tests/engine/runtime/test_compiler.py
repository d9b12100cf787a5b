from dataclasses import replace

import onnx

from burnish.engine.runtime.compiler import compile_model, find_compiler_errors, list_context_files, require_compiler
from burnish.engine.runtime.session_factory import open_session
from burnish.engine.support.errors import RecipeError, TargetError
from burnish.engine.targets.registry import CPU, PackageRequirement
from burnish.passes.capabilities import SessionSettings
from support.errors import raises_code
from support.models import compute_relative_l2_error, parse_model, run_on_cpu
from support.targets import (
    QNN,
    TENSORRT_RTX,
    create_image_feed,
    create_partitioned_network,
    create_small_network,
    needs_qnn,
    needs_tensorrt_rtx_compiler,
    save_with_external_data,
)

WITH_NONZERO = "g (float[2, 3] x) => (int64[2, ?] y) { [negate] a = Neg(x)  [find] y = NonZero(a) }"


def test_a_target_with_nothing_to_compile_is_a_recipe_error():
    with raises_code("compile_unsupported", RecipeError, match="tensorrt-rtx and qnn"):
        require_compiler(CPU)


def test_a_missing_compiler_gives_its_install_command():
    absent = PackageRequirement("absent", "absent_module")
    with raises_code("no_compiler", TargetError, match='pip install "absent"'):
        require_compiler(replace(TENSORRT_RTX, package=absent, compiler=absent))


def test_context_files_are_those_that_the_nodes_name(tmp_path):
    text = """g (float[1] x) => (float[1] y) {
        y = com.microsoft.EPContext <embed_mode = 0, ep_cache_context = "fused_0.engine"> (x)
    }"""
    onnx.save(parse_model(text, domains=["com.microsoft"]), path := tmp_path / "model_ctx.onnx")
    with raises_code("context_file_missing", TargetError, match="fused_0.engine"):
        list_context_files(path)
    (tmp_path / "fused_0.engine").write_bytes(b"engine")
    assert list_context_files(path) == (path, tmp_path / "fused_0.engine")


@needs_tensorrt_rtx_compiler
class TestNvidiaCompiler:
    def test_an_engine_is_built_for_a_range_of_shapes(self, tmp_path):
        shapes = {"x": ((1, 3, 8, 8), (2, 3, 8, 8), (8, 3, 8, 8))}
        path, settings = (
            save_with_external_data(create_small_network("batch"), tmp_path),
            SessionSettings({"nv_target_sm": "sm89"}),
        )
        compiled = compile_model(path, TENSORRT_RTX, settings, shapes, tmp_path / "out")
        assert compiled.files[0].read_bytes()[1:4] == b"trt"
        assert "x from 1x3x8x8 to 8x3x8x8" in compiled.summary

    def test_a_dynamic_input_with_no_range_asks_for_one(self, tmp_path):
        with raises_code("no_shape_range", RecipeError, match=r'target.shapes to {"batch"'):
            compile_model(
                save_with_external_data(create_small_network("batch"), tmp_path),
                TENSORRT_RTX,
                SessionSettings(),
                None,
                tmp_path / "out",
            )

    def test_rejection_names_the_node_and_writes_nothing(self, tmp_path):
        path = save_with_external_data(parse_model(WITH_NONZERO), tmp_path)
        with raises_code("compiler_rejected", TargetError, match="find: NonZero"):
            compile_model(path, TENSORRT_RTX, SessionSettings(), None, tmp_path / "out")
        assert not any((tmp_path / "out").iterdir())
        assert [name for name, _ in find_compiler_errors(path, TENSORRT_RTX)] == ["find"]

    def test_supported_model_has_no_parser_errors(self, tmp_path):
        assert find_compiler_errors(save_with_external_data(create_small_network(), tmp_path), TENSORRT_RTX) == []


@needs_qnn
class TestQnn:
    def test_placement_names_the_node_on_the_cpu(self, tmp_path):
        placement = open_session(save_with_external_data(create_partitioned_network(), tmp_path), QNN).placement
        assert (placement.cpu_nodes, placement.target_nodes, placement.partitions) == (("pick",), 3, 2)

    def test_the_context_model_stands_alone_and_gives_the_same_results(self, tmp_path):
        model = create_partitioned_network()
        path = save_with_external_data(model, tmp_path)
        compile_model(path, QNN, SessionSettings(), None, tmp_path / "out")
        compiled = compile_model(path, QNN, SessionSettings(), None, tmp_path / "out", [create_image_feed()])
        assert (compiled.cpu_nodes, compiled.counts["partitions"], compiled.failure) == (("pick",), 2, None)
        assert "reloaded, relative error 0 against" in compiled.summary
        assert set(compiled.files) == set((tmp_path / "out").iterdir())

        moved = (tmp_path / "out").rename(tmp_path / "moved") / compiled.files[0].name
        assert [node.op_type for node in onnx.load(moved).graph.node].count("EPContext") == 2
        assert (
            compute_relative_l2_error(
                open_session(moved, QNN).run(create_image_feed())["y"], run_on_cpu(model, create_image_feed())["y"]
            )
            < 0.01
        )
