"""Keep credentials out of anything that is logged or stored."""

from __future__ import annotations

import re

# Greedy up to the last "@", since people leave "@", "/" and "#" in passwords unescaped.
_PASSWORD_IN_URI = re.compile(r"(://[^\s:/?]*:)\S*@")
_SECRET_NAME = (
    r"[\w.-]*(?:password|passwd|pwd|secret|token|credentials?|signature|sig|key-?id|authorization"
    r"|(?:api|access|account|private|[_.-])key|connection[_-]?string|header(?=\.))(?:[_.-][\w.-]*)?"
)
_SECRET_PARAMETER = re.compile(
    rf"((?:^|[?&;\s]){_SECRET_NAME}=)('[^']*'|(?:Bearer |Basic )?[^&;\s]*)", re.IGNORECASE
)


def is_secret(name: str) -> bool:
    """Whether a parameter of this name holds a credential."""
    return bool(re.fullmatch(_SECRET_NAME, name, re.IGNORECASE))


def redact(text: str) -> str:
    """Mask passwords and tokens in the URIs and connection strings that `text` holds."""
    return _PASSWORD_IN_URI.sub(r"\1***@", _SECRET_PARAMETER.sub(r"\1***", text))
