"""Which sessions a job opens."""

import numpy as np
import pytest

import burnish
from burnish.engine.evaluation import spec_factory
from burnish.engine.evaluation.session_pool import SessionPool
from support.engine import FAST_LATENCY_SECTION, save_model
from support.models import parse_model, random_normal

RMS_NORM = "s = Mul(x, x) m = ReduceMean<axes=[1]>(s) r = Sqrt(m) y = Div(x, r)"
MEAN_SUBTRACTION = "m = ReduceMean<axes=[1]>(x) y = Sub(x, m)"
FEEDS = [{"x": random_normal(seed, 1, 8)} for seed in range(4)]


@pytest.fixture
def backends(monkeypatch):
    """The backend of each session that was opened."""
    opened, create_session = [], SessionPool.create_session

    def record_session(pool, spec, *arguments):
        opened.append(spec.backend)
        return create_session(pool, spec, *arguments)

    monkeypatch.setattr(SessionPool, "create_session", record_session)
    return opened


def compare_with_fp16(body, **overrides):
    signature = "g ({0}[1,8] x) => ({0}[1,8] y) {{ {1} }}"
    paths = [save_model(parse_model(signature.format(dtype, body)), f"{dtype}.onnx") for dtype in ("float", "float16")]
    report = burnish.compare(*paths, feeds=FEEDS, overrides={"latency": FAST_LATENCY_SECTION, **overrides})
    return report.rows[-1].accuracy.relative_error.worst


@pytest.mark.parametrize(("body", "reference_count"), [(RMS_NORM, 0), (MEAN_SUBTRACTION, 1)])
def test_only_a_possible_layer_normalization_needs_a_reference_session(backends, body, reference_count):
    compare_with_fp16(body)
    assert backends.count("reference") == reference_count


def test_an_unoptimized_simulation_measures_the_same_error(backends, monkeypatch):
    expected = compare_with_fp16(RMS_NORM)
    assert "unoptimized" not in backends
    monkeypatch.setattr(spec_factory, "_MIN_UNOPTIMIZED_NODES", 0)
    np.testing.assert_allclose(compare_with_fp16(RMS_NORM), expected, rtol=0.05)
    assert expected > 0 and backends.count("unoptimized") == 1


def test_the_users_session_options_apply_to_a_large_simulation(backends, monkeypatch):
    monkeypatch.setattr(spec_factory, "_MIN_UNOPTIMIZED_NODES", 0)
    compare_with_fp16(RMS_NORM, target={"provider": "cpu", "session": {"graph_optimization_level": "basic"}})
    assert "unoptimized" not in backends
