"""Select and format the accuracy limits that tables and the verdict line show."""

from collections.abc import Iterable, Sequence

from ..results.measurements import LimitCheck
from .formatting import format_number

MAX_SHOWN_LIMITS = 3

_VALIDITY_METRICS = ("new_non_finite", "changed_shapes")


def rank_check(check: LimitCheck) -> tuple[bool, bool, float]:
    """Return a sort key: failed checks, then undecided ones, each by descending limit ratio."""
    return check.passed, not check.undecided, -check.strain


def select_limits(checks: Iterable[LimitCheck]) -> list[LimitCheck]:
    """Return the worst check of each stated or unmet limit, or of each default limit if there is none."""
    ranked = sorted(filter(_is_data_limit, checks), key=rank_check)
    relevant = [check for check in ranked if check.stated or check.undecided or not check.passed]
    limits: dict[tuple[str, float], LimitCheck] = {}
    for check in relevant or ranked:
        limits.setdefault((check.metric, check.limit), check)
    return list(limits.values())[:MAX_SHOWN_LIMITS]


def find_check(checks: Sequence[LimitCheck], limit: LimitCheck) -> LimitCheck | None:
    """Return the worst of `checks` that has the metric and the threshold of `limit`."""
    matches = (check for check in checks if (check.metric, check.limit) == (limit.metric, limit.limit))
    return min(filter(_is_data_limit, matches), key=rank_check, default=None)


def format_limit(check: LimitCheck, value: str = "") -> str:
    """Format as `top1_drop (limit 0.005)`, with `value` after the metric."""
    metric = f"{check.over} {check.metric}" if check.over in ("mean", "p99") else check.metric
    threshold = f"({'' if check.stated else 'default '}limit {check.limit:.10g})"
    return " ".join(filter(None, (metric, value, threshold)))


def format_check_value(check: LimitCheck) -> str:
    """Format `check.value` with enough digits to put it on the correct side of the limit."""
    if check.vacuous:
        return "not verified"
    texts = (format_number(check.value), *(f"{check.value:.{digits}g}" for digits in range(3, 18)))
    side = (check.value < check.limit, check.value > check.limit)
    return next(text for text in texts if (float(text) < check.limit, float(text) > check.limit) == side)


def _is_data_limit(check: LimitCheck) -> bool:
    return check.over != "coverage" and check.metric not in _VALIDITY_METRICS
