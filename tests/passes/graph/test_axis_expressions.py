import pytest

from burnish.passes import axis_expressions


@pytest.mark.parametrize(
    ("dim", "expected"),
    [
        ("4*h", 28),
        ("((h - 1)//2) + 1", 4),
        ("floor(h/2) + Max(1, w)", 6),
        ("CeilToInt(h/2)*w**2", 36),
        ("h", 7),
        (5, 5),
        *((dim, None) for dim in ("h + depth", "w - h", "h//(w - 3)", "(h/2)", "h**99", "open(h)", "h.real + 1", None)),
    ],
)
def test_size_follows_from_the_symbols(dim, expected):
    assert axis_expressions.get_axis_size(dim, {"h": 7, "w": 3}) == expected


@pytest.mark.parametrize("name", ["batch-size", "input/0", "batch size", "x.1 + y", "(", "2*3"])
def test_other_names_are_not_expressions(name):
    assert axis_expressions.bind_axis_size(name, 5, {}) == {name: 5}


@pytest.mark.parametrize(
    ("dim", "target_size", "expected"),
    [
        ("4*h", 224, {"h": 56, "4*h": 224}),
        ("32*h + 1", 224, {"h": 7, "32*h + 1": 225}),
        ("past + length", 8, {"past": 0, "past + length": 8}),
        ("9 - h", 20, {"9 - h": 20}),
    ],
)
def test_symbols_are_solved_for_the_nearest_size(dim, target_size, expected):
    assert axis_expressions.bind_axis_size(dim, target_size, {"length": 8}) == expected
