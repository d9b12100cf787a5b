"""The feeds that `fuse` is verified on, through whole runs."""

import numpy as np
import pytest

import burnish
from burnish.passes.fusion import Fuse, driver
from support.engine import create_recipe, save_arrays, save_model
from support.spelled_attention import SpelledAttention

CHOICES = {"axes": "named", "source": "self", "padding": "additive", "causal": "none", "opset": 17, "branch": False}
CHOICES |= {"position_bias": False, "fill": -1e9, "softmax": "plain", "scale": "Mul", "guard": False}


def run_on_unpadded_data(*passes):
    block = SpelledAttention(0, **CHOICES)
    feed = next(block.iter_feeds())
    data = save_arrays(**feed | {"attention_mask": np.ones_like(feed["attention_mask"])})
    recipe = create_recipe(model=save_model(block.build_model()), data=data, target="cuda", passes=list(passes))
    return burnish.run(recipe, simulate=True, cache=False)


def list_subjects(report):
    records = (record for record in report.rows[1].coverage if record.kind == "attention")
    return [record.text.partition(" (")[0] for record in records if record.status == "exercised"]


@pytest.mark.parametrize("later_passes", [(), ("fp16",)])
def test_fuse_is_verified_on_feeds_that_the_data_lacks(later_passes):
    report = run_on_unpadded_data("fuse", *later_passes)
    assert report.verdict == "passed"
    expected = ["right padding", "left padding", "a wholly masked row", "one token", "a long sequence"]
    assert list_subjects(report) == expected


def test_undeclared_assumption_of_right_padding_fails(monkeypatch):
    monkeypatch.setattr(Fuse, "run", lambda _, model, context: driver.fuse_model(model, Fuse(padding="right"), context))
    assert run_on_unpadded_data("fuse").verdict == "failed"


def test_declared_right_padding_is_not_verified_on_other_masks():
    report = run_on_unpadded_data({"fuse": {"padding": "right"}})
    assert report.verdict == "passed"
    assert list_subjects(report) == ["right padding", "one token", "a long sequence"]
