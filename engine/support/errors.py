"""The errors that Burnish raises. Each carries the exit code that the command line gives for it."""

import os

from burnish.passes import base

BurnishError = base.BurnishError
PassError = base.PassError


class RecipeError(BurnishError):
    """The recipe, or an option that overrides it, is wrong."""


class ModelError(BurnishError):
    """The model cannot be found, read or run."""


class DataError(BurnishError):
    """The data cannot be read, does not fit the model, or cannot verify its accuracy."""


class OutputError(BurnishError):
    """The output cannot be written, or would overwrite a user's file."""


class TargetError(BurnishError):
    """The target is missing, crashed, rejected the model or supports none of its nodes."""

    exit_code = 3


class InternalError(BurnishError):
    """A bug in Burnish. The model, the data and the recipe are not at fault."""


def to_burnish_error(error: Exception, location: str = "") -> BurnishError:
    """Wrap an unexpected `error` with exit code 2. Python's exit code for a crash, 1, means a missed limit here."""
    if isinstance(error, BurnishError):
        return error
    if os.environ.get("BURNISH_TRACEBACK"):
        raise error
    cause = f"{type(error).__name__}: {error}"
    return InternalError(
        f"Burnish failed unexpectedly{location} ({cause}). This is a bug in Burnish, not in your model. "
        "Please report it, with the traceback that BURNISH_TRACEBACK=1 prints."
    )
