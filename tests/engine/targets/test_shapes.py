import numpy as np
import pytest

from burnish.engine.support.errors import RecipeError
from burnish.engine.targets.registry import TARGETS
from burnish.engine.targets.session_config import create_session_config
from burnish.engine.targets.shape_profiles import apply_fixed_axes, compute_shape_ranges, describe_ranges
from burnish.engine.targets.snippets import generate_snippet
from burnish.engine.targets.spec import TargetSpec
from burnish.passes.capabilities import SessionSettings
from support.errors import raises_code
from support.models import parse_model, to_ir


def create_encoder(batch="batch"):
    inputs = f"float[{batch}, length] ids, float[{batch}, ?] mask, float[3] fixed"
    return to_ir(parse_model(f"g ({inputs}) => (float[?, ?] y) {{ y = Mul(ids, mask) }}"))


def create_feeds(*lengths):
    return [{"ids": np.ones((1, n)), "mask": np.ones((1, n)), "fixed": np.ones(3)} for n in lengths]


def compute_ranges(data, provider="tensorrt", **shapes):
    return compute_shape_ranges(create_encoder(), TargetSpec(provider=provider, shapes=shapes), data)


def test_ranges_come_from_the_recipe_and_else_from_the_data():
    ranges = compute_ranges(create_feeds(9, 5, 7, 7), batch=(1, 4, 16), **{"mask[1]": (1, 8, 64)})
    assert ranges == {"ids": ((1, 5), (4, 7), (16, 9)), "mask": ((1, 1), (4, 8), (16, 64))}
    assert describe_ranges(ranges).startswith("ids from 1x5 to 16x9 (optimal 4x7) and mask")


def test_with_no_data_only_inputs_that_the_recipe_covers_get_a_range():
    assert compute_ranges([], batch=2, length=(1, 2, 3)) == {"ids": ((2, 1), (2, 2), (2, 3))}


def test_the_data_is_not_read_for_a_target_that_needs_no_range():
    assert compute_ranges(map(pytest.fail, ["the data was read"]), "cuda") == {}


def test_an_unknown_axis_or_data_outside_the_range_is_an_error():
    with raises_code("unknown_axis", RecipeError, match=r"target.shapes.bacth.*Did you mean 'batch'"):
        compute_ranges([], bacth=1)
    with raises_code("axis_out_of_range", RecipeError, match="length.*1 to 8.*9"):
        compute_ranges(create_feeds(5, 9), length=(1, 4, 8))


def test_an_axis_that_a_pass_has_fixed_leaves_the_range():
    assert apply_fixed_axes(create_encoder(batch=2), compute_ranges(create_feeds(5, 9), batch=(1, 4, 16)))["ids"] == (
        (2, 5),
        (2, 5),
        (2, 9),
    )


@pytest.mark.parametrize(("name", "prefix"), [("tensorrt", "trt"), ("tensorrt-rtx", "nv")])
def test_ranges_become_the_providers_profile_options(name, prefix):
    ranges = compute_ranges(create_feeds(5, 9))
    assert (
        create_session_config(TARGETS[name], SessionSettings(), ranges).options[f"{prefix}_profile_max_shapes"]
        == "ids:1x9,mask:1x9"
    )
    assert "ids:1x5,mask:1x5" in generate_snippet(
        create_session_config(TARGETS[name], SessionSettings(), ranges), "model.onnx"
    )


def test_input_name_with_a_separator_gets_no_profile():
    options = create_session_config(TARGETS["tensorrt"], SessionSettings(), {"input:0": ((1,), (2,), (3,))}).options
    assert not any("profile" in key for key in options)


@pytest.mark.parametrize("name", TARGETS)
def test_every_targets_snippet_is_python(name):
    code = generate_snippet(
        create_session_config(TARGETS[name], SessionSettings(), compute_ranges(create_feeds(5))),
        "model.onnx",
        io_binding=True,
        engine_name="model.engine",
    )
    compile(code, "snippet", "exec")
    assert TARGETS[name].provider in code


def test_the_inputs_of_a_kv_cache_are_counted_in_the_description():
    ranges = {f"past.{index}": ((1, 0), (1, 4), (1, 8)) for index in range(60)} | {"ids": ((1, 1),) * 3}
    assert describe_ranges(ranges) == "past.0 and 59 more from 1x0 to 1x8 (optimal 1x4) and ids of 1x1 only"
