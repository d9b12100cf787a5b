"""Names for files that may be local or on the Hugging Face hub."""

from typing import NewType

HUB_PREFIX = "hf://"

Location = NewType("Location", str)
"""A recipe value that is an `hf://` name, or else a path. The recipe reader makes a path absolute."""

URL_UNSUPPORTED_MESSAGE = "a URL is not fetched. Download the file, or for Hugging Face write hf://org/repo/file"


def is_url(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))
