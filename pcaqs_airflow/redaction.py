"""Keep credentials out of anything that is logged or stored."""

from __future__ import annotations

import re

# Greedy up to the last "@", since people leave "@", "/" and "#" in passwords unescaped.
_PASSWORD_IN_URI = re.compile(r"(://[^\s:/?]*:)\S*@")
_SECRET_PARAMETER = re.compile(
    r"((?:^|[?&;\s])[\w.-]*(?:password|passwd|pwd|secret|token|credential|signature|sig|key-?id"
    r"|api_?key|access[_-]?key)(?:[_.-][\w.-]*)?=)('[^']*'|[^&;\s]*)",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    """Mask passwords and tokens in the URIs and connection strings that `text` holds."""
    return _PASSWORD_IN_URI.sub(r"\1***@", _SECRET_PARAMETER.sub(r"\1***", text))
