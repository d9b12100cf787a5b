"""A pass must hold on unseen data, and a small error must pass on few samples."""

import re
from dataclasses import replace

import numpy as np
import pytest

import burnish
from burnish.engine.data.dataset import DataBatch
from burnish.engine.metrics.scoring import score_batch
from support.accuracy import evaluate_arrays, evaluate_trial_arrays, score_arrays
from support.engine import save_arrays, save_model
from support.models import parse_model, random_normal

COUNTING_LIMITS = [{"top1_drop": 0.01}, {"top5_drop": 0.01}, {"top1_agreement": 0.99}, {"token_agreement": 0.99}]
ACTIVATIONS = {
    "logits": lambda logits: logits,
    "softmax": lambda logits: np.exp(logits) / np.exp(logits).sum(-1, keepdims=True),
}


def create_logits(sample_count, noise, seed=0):
    """The baseline's and a noisy candidate's logits for 20 classes. The label is always class 0."""
    random = np.random.default_rng(seed)
    reference = random.normal(0, 2, (sample_count, 20))
    reference[:, 0] += random.normal(6, 2, sample_count)
    return reference, reference + random.normal(0, noise, reference.shape)


def check_limit(reference, actual, limits):
    count = len(reference)
    (check,) = evaluate_arrays(reference, actual, limits, rows=count, labels=(0,) * count).checks
    return check


def is_confirmed(check):
    return check.passed and not check.undecided


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("limits", COUNTING_LIMITS)
@pytest.mark.parametrize("noise", [0, 1e-3])
def test_a_small_error_passes_on_few_samples(activation, limits, noise):
    assert is_confirmed(check_limit(*map(ACTIVATIONS[activation], create_logits(8, noise)), limits))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("limits", [{"top1_drop": 0.01}, {"top1_agreement": 0.85}])
def test_a_model_beyond_the_limit_rarely_passes_on_few_samples(activation, limits):
    reference, actual = create_logits(20_000, 0.9)
    before, after = reference.argmax(1), actual.argmax(1)
    assert (before == 0).mean() - (after == 0).mean() > 0.01 and (before == after).mean() < 0.85
    subsets = [(reference[start::1000], actual[start::1000]) for start in range(60)]
    checks = [check_limit(*map(ACTIVATIONS[activation], subset), limits) for subset in subsets]
    assert sum(check.passed for check in checks) >= 10  # These would pass by their counts.
    assert sum(map(is_confirmed, checks)) <= 3


def test_an_undecided_limit_names_a_sample_count_that_decides_it():
    reference, actual = create_logits(20_000, 0.12, seed=2)
    check = check_limit(reference[:12], actual[:12], {"top1_drop": 0.01})
    assert check.undecided and check.passed
    needed_count = int(re.search(r"About ([\d,]+) samples are needed", check.text)[1].replace(",", ""))
    assert is_confirmed(check_limit(reference[: 2 * needed_count], actual[: 2 * needed_count], {"top1_drop": 0.01}))


def create_near_ties(tie_count):
    reference, actual = create_logits(100, 1e-3)
    reference[:tie_count, :2], actual[:tie_count, :2] = (20, 19.9999), (19.9999, 20)
    return reference, actual


def test_one_near_tie_fails_neither_the_verdict_nor_a_search():
    limits = {"top1_drop": 0.005}
    check = check_limit(*create_near_ties(1), limits)
    assert is_confirmed(check) and check.value <= check.limit and "is 0.01 over all samples" in check.text
    assert evaluate_trial_arrays(*create_near_ties(1), limits, rows=100, labels=(0,) * 100)[0].limit_ratio < 0.2


@pytest.mark.parametrize(("tie_count", "limit"), [(5, 0.005), (1, 0)])
def test_losses_that_chance_cannot_explain_fail_however_small_the_error(tie_count, limit):
    assert not check_limit(*create_near_ties(tie_count), {"top1_drop": limit}).passed


def test_the_search_limit_ratio_follows_the_error_and_agrees_with_the_verdict():
    limits, strains = {"top1_drop": 0.005}, []
    for noise in (0.001, 0.01, 0.1, 0.3):
        arrays = create_logits(32, noise)
        trial_result, _ = evaluate_trial_arrays(*arrays, limits, rows=32, labels=(0,) * 32)
        assert trial_result.passed == is_confirmed(check_limit(*arrays, limits))
        strains.append(trial_result.limit_ratio)
    assert strains == sorted(strains) and strains[1] == pytest.approx(10 * strains[0], rel=0.05)
    assert strains[1] < 1 < strains[-1]


@pytest.mark.parametrize("limits", [{"top1_drop": 0.01}, {"agreement": 0.99}, {}])
def test_a_class_index_needs_enough_samples_and_starts_no_search(limits):
    few, many = np.zeros(32, np.int64), np.zeros(300, np.int64)
    assert re.search(r"About 3\d\d samples", check_limit(few, few, limits).text)
    assert evaluate_trial_arrays(few, few, limits, rows=32, labels=(0,) * 32)[0].passed
    assert is_confirmed(check_limit(many, many, limits))


@pytest.mark.parametrize(("noise", "expected"), [(1e-3, True), (0.5, False)])
def test_a_class_index_uses_the_margins_of_its_scores(noise, expected):
    reference, actual = create_logits(16, noise)
    outputs = ({"index": reference.argmax(1), "scores": scores} for scores in (reference, actual))
    checks = evaluate_arrays(*outputs, {"agreement": 0.99}, rows=16).checks
    assert is_confirmed(checks[0]) == expected


@pytest.mark.parametrize("over", ["mean", "p99"])
def test_an_aggregate_just_beyond_its_limit_rarely_passes_on_few_samples(over):
    errors = np.random.default_rng(0).lognormal(-5, 0.4, (100, 16, 1))
    limits = {"relative_error": 0.98 * float(errors.mean() if over == "mean" else np.quantile(errors, 0.99))}
    checks = [evaluate_arrays(np.ones((16, 1)), 1 + row, limits | {"over": over}, rows=16).checks[0] for row in errors]
    assert sum(check.passed for check in checks) >= 30
    assert sum(map(is_confirmed, checks)) <= 8
    assert is_confirmed(
        evaluate_arrays(np.ones((4, 1)), 1 + errors[0, :4] / 5, limits | {"over": over}, rows=4).checks[0]
    )


@pytest.mark.parametrize(("over", "expected"), [("worst", True), ("mean", False)])
def test_only_a_limit_on_the_worst_sample_is_settled_by_a_few(over, expected):
    trial_result, settled = evaluate_trial_arrays(
        *create_logits(8, 0.1), {"relative_error": 1e-6, "over": over}, rows=8, fraction=0.2
    )
    assert not trial_result.passed and settled == expected


def test_an_unlabelled_batch_is_scored_without_the_classifier():
    reference, actual = create_logits(4, 0.1)
    plan, _, _ = score_arrays(reference, actual, {"top1_drop": 0.01}, rows=4, labels=(0,) * 4)
    batch = DataBatch({}, ("a",) * 4, 4)
    scores = score_batch(replace(plan, classifier=None, rules=()), batch, {"y": reference}, {"y": actual})
    assert all(score.predictions is None and score.outputs["y"].error > 0 for score in scores)


def test_compare_is_incomplete_for_an_output_that_is_always_empty():
    text = """g (float[1,8] x) => (float[1,8] y, float[count,4] boxes) {
        y = Relu(x)
        peaks = ReduceMax<axes=[1], keepdims=0>(x)
        is_object = Greater(peaks, threshold)
        selected = Compress<axis=0>(x, is_object)
        boxes = MatMul(selected, w)
    }"""
    baseline, candidate = (
        save_model(parse_model(text, threshold=np.float32(99), w=random_normal(seed, 8, 4)), f"model{seed}.onnx")
        for seed in (0, 1)
    )
    report = burnish.compare(baseline, candidate, data=str(save_arrays(x=random_normal(0, 6, 8))))
    assert report.verdict == "incomplete"
    assert [check.output for check in report.rows[-1].accuracy.checks if check.vacuous] == ["boxes"]
