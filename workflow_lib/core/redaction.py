"""Keeps URLs' paths and credentials out of the settings that are recorded or shared."""

import re
from typing import Any
from urllib.parse import urlsplit

REDACTED = "[hidden]"
"""The text that is shown in place of a secret."""
_SECRET_KEY = re.compile(
    r"(?:^|[_.-])(?:pass|passw(?:or)?d|secret|credentials?|(?:api|access|secret|private)[_-]?key|token)$", re.IGNORECASE
)
_TOKENIZER_KEY = re.compile(r"(?:bos|eos|pad|unk|sep|cls|mask|image)_token$")


def redact_download_url(url: str, sha256: str) -> str:
    """Returns a name for a download: the host, the start of the sha256 and the suffixes. The path may be a secret."""
    suffixes = re.search(r"(?:\.[A-Za-z][A-Za-z0-9]{0,6}){0,2}$", urlsplit(url).path)
    return f"{_url_origin(url)}/.../{sha256[:12]}{suffixes[0] if suffixes else ''}"


def strip_credentials(url: str) -> str:
    """Returns the URL without its user, password, query and fragment."""
    return _url_origin(url) + urlsplit(url).path


def redact_settings(value: Any, key: str = "") -> Any:
    """Returns a copy of nested settings that is safe to share.

    Each URL is cut down to its host. Text under a key that names a credential, as a plugin's may, becomes `REDACTED`.
    """
    if isinstance(value, dict):
        redacted = {name: redact_settings(inner, str(name)) for name, inner in value.items()}
        is_download = value.keys() == {"url", "sha256"} and all(isinstance(field, str) for field in value.values())
        if value.keys() == {"uri", "anonymous", "version"}:  # objects in cloud storage, whose names grant no access
            return value
        return redacted | {"url": redact_download_url(value["url"], value["sha256"])} if is_download else redacted
    if isinstance(value, list):
        return [redact_settings(inner, key) for inner in value]
    if not isinstance(value, str):
        return value
    if _SECRET_KEY.search(key) and not _TOKENIZER_KEY.search(key):
        return REDACTED
    return f"{_url_origin(value)}/..." if re.fullmatch(r"[\w+]+://[^\s{]+", value) else value


def _url_origin(url: str) -> str:
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{re.split('[/?#]', rest)[0].rpartition('@')[2]}"
