"""The exception with which an analysis, a pattern or a rewrite declines."""

from string.templatelib import Template

import onnx_ir as ir


class MatchFailure(Exception):
    """A required property does not hold, or cannot be proved. `str(failure)` is the reason.

    Most failures are discarded, so the reason may be a template string, which is formatted only when it is read.
    """

    def __str__(self) -> str:
        (reason,) = self.args
        if not isinstance(reason, Template):
            return str(reason)
        return "".join(part if isinstance(part, str) else _format_item(part.value) for part in reason)


def _format_item(item: object) -> str:
    match item:
        case ir.Value():
            return f"value {item.name!r}"
        case ir.Node():
            return f"node {item.name!r} ({item.op_type})"
        case tuple() if item and all(isinstance(element, str) for element in item):
            return " or ".join(item)
    return "an omitted input" if item is None else str(item)
