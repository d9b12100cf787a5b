"""The pattern matcher: captures, backtracking and failure reasons."""

import numpy as np
import pytest

from burnish.passes.graph.failure import MatchFailure
from burnish.passes.graph.patterns import AnyOf, Input, Op, Product, Scalar, match_pattern
from burnish.passes.graph.propagation import infer_graph
from burnish.passes.graph.rewriter import Rewriter
from support.models import parse_model, to_ir

X, OFFSET = Input(), Scalar()
CONSTANTS = {"two": np.float32(2), "half": np.float32(0.5), "rank3": np.ones((1, 1, 1), np.float32)}


def match_last_node(pattern, body):
    text = f"g (float[N,4] a, float[N,4] b, float[N,4] c) => (float[N,4] y) {{ {body} }}"
    model = to_ir(parse_model(text, domains=["com.microsoft"], **CONSTANTS))
    rewriter = Rewriter(model)
    infer_graph(rewriter.analysis, model.graph)
    return match_pattern(pattern, rewriter, model.graph[-1])


@pytest.mark.parametrize("operands", ["r, two", "two, r"])
def test_captures_are_typed_and_commutative_inputs_match_in_either_order(operands):
    relu = Op("Relu", X)
    match = match_last_node(Op("Add", relu, OFFSET), f"[first] r = Relu(a) y = Add({operands})")
    assert (match[X].name, match[relu].name, match[OFFSET]) == ("a", "first", 2.0)


def test_a_later_constraint_backtracks_into_an_earlier_commutative_node():
    other = Input()
    match = match_last_node(Op("Sub", Op("Add", X, other), X), "s = Add(a, b) y = Sub(s, b)")
    assert (match[X].name, match[other].name) == ("b", "a")


@pytest.mark.parametrize(("body", "has_cast"), [("h = Cast <to = 1> (a) y = Exp(h)", True), ("y = Exp(a)", False)])
def test_an_optional_node_is_bound_only_if_present(body, has_cast):
    cast = Op("Cast", X)
    match = match_last_node(Op("Exp", AnyOf(cast, X)), body)
    assert (cast in match, match[X].name) == (has_cast, "a")


def test_alternatives_distinguish_domains():
    standard, contrib = Op("Gelu", X), Op("Gelu", X, domain="com.microsoft")
    match = match_last_node(AnyOf(standard, contrib), "y = com.microsoft.Gelu(a)")
    assert (standard in match, contrib in match) == (False, True)


@pytest.mark.parametrize("seed", range(20))
def test_a_product_matches_in_any_order_and_association(seed):
    random = np.random.default_rng(seed)
    terms, lines = ["a", "a", "e", "half"], ["e = Exp(b)"]
    while len(terms) > 1:
        left, right = (terms.pop(random.integers(len(terms))) for _ in range(2))
        terms.append(f"v{len(lines)}" if terms else "y")
        lines.append(f"{terms[-1]} = " + (f"Div({left}, two)" if right == "half" else f"Mul({left}, {right})"))
    exponent = Input()
    match = match_last_node(Product(X, X, Op("Exp", exponent), scale=0.5), " ".join(lines))
    assert (match[X].name, match[exponent].name) == ("a", "b")


@pytest.mark.parametrize(
    ("pattern", "body", "reason"),
    [
        (Op("Add", Op("Relu", X), Scalar(3)), "r = Relu(a) y = Add(two, r)", "value 'two' is 2.0, expected 3.0"),
        (Op("Sub", Op(("Exp", "Log"), X)), "y = Sub(a, b)", "value 'a' is not the output of Exp or Log"),
        (Op("Sub", X, X), "[s] y = Sub(a, b)", "node 's' (Sub) consumes value 'b', expected value 'a'"),
        (Op("Sub", Op("Relu", X)), "[r] h = Relu(a) y = Sub(h, h)", "node 'r' (Relu) has another consumer"),
        (Op("Sub", X, OFFSET), "y = Sub(a, rank3)", "value 'rank3' is not a scalar constant"),
        (Op("Clip", X, OFFSET), "[c] y = Clip(a)", "node 'c' (Clip) omits a required input"),
        (Product(X, scale=3), "[m] y = Mul(a, two)", "node 'm' (Mul) is not a product of 1 factor(s) with scale 3"),
    ],
)
def test_the_deepest_failure_is_the_reason(pattern, body, reason):
    with pytest.raises(MatchFailure) as failure:
        match_last_node(pattern, body)
    assert str(failure.value).startswith(reason)
