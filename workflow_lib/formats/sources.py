"""Where a split's raw files come from: files, folders and downloads."""

from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, SerializationInfo, StringConstraints, field_serializer

from workflow_lib.core.settings import Settings

SPLIT_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_-]*"
"""No dot, so that `<dataset>.<split>` reads one way."""

SplitName = Annotated[str, StringConstraints(pattern=f"^{SPLIT_PATTERN}$")]


class Download(Settings):
    url: Annotated[str, StringConstraints(pattern=r"^https?://")]
    sha256: Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{64}$", to_lower=True)]

    @property
    def public_url(self) -> str:
        """Without the user, password and query, where tokens travel."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @field_serializer("url")
    def _hide_credentials(self, url: str, info: SerializationInfo) -> str:
        return self.public_url if info.context and info.context.get("public") else url


def _source(value: Any) -> Any:
    """Validated by its shape, so that a mistake gives one error and not one for each alternative."""
    if isinstance(value, dict):
        return Download.model_validate(value)
    if isinstance(value, Download):
        return value
    if not isinstance(value, str) or not value or "://" in value:
        raise ValueError("give a file, a folder, or {url: ..., sha256: ...}")
    return value


Source = Annotated[str | Download, BeforeValidator(_source)]
Sources = Annotated[
    list[Source],
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    Field(min_length=1),
]
