"""The base class of every error that Burnish raises."""

from typing import ClassVar


class BurnishError(Exception):
    """An error that the user can fix. Its message names the file, key or node, and the next step."""

    exit_code: ClassVar[int] = 2

    def __init__(self, message: str = "", code: str = "") -> None:
        super().__init__(message)
        self.code = code
        """A stable identifier of the cause, such as `unknown_input`, for callers that must not parse the message."""
