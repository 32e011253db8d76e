"""Where a split's raw files come from: files, folders and downloads."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StringConstraints

from workflow_lib.core.digests import digest_value
from workflow_lib.core.redaction import redact_download_url, strip_credentials
from workflow_lib.core.settings import Settings

SPLIT_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_-]*"
"""No dot, so that `<dataset>.<split>` reads one way."""

SplitName = Annotated[str, StringConstraints(pattern=f"^{SPLIT_PATTERN}$")]


class UrlSource(Settings):
    url: Annotated[str, StringConstraints(pattern=r"^https?://")]
    sha256: Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{64}$", to_lower=True)]

    @property
    def public_url(self) -> str:
        return redact_download_url(self.url, self.sha256)


class HubSplit(Settings):
    """A split of a Hugging Face dataset. The commit that the first fetch finds stays pinned."""

    hub: str
    split: str
    config: str | None = None
    revision: str | None = None

    @property
    def public_url(self) -> str:
        return "/".join(filter(None, ["hf://datasets", self.hub, self.config, self.split]))

    @property
    def sha256(self) -> str:
        """Of these settings, since the content is not known before it is fetched."""
        return digest_value(self.model_dump())


def _parse_source(value: Any) -> Any:
    """Validated by its shape, so that a mistake gives one error and not one for each alternative."""
    if isinstance(value, dict):
        return (HubSplit if "hub" in value else UrlSource).model_validate(value)
    if isinstance(value, UrlSource | HubSplit):
        return value
    if not isinstance(value, str) or not value or "://" in value:
        raise ValueError("give a file, a folder, or {url: ..., sha256: ...}, or {hub: ..., split: ...}")
    return value


Source = Annotated[str | UrlSource | HubSplit, BeforeValidator(_parse_source)]
Sources = Annotated[
    list[Source],
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    Field(min_length=1),
]


def get_download_urls(datasets: Mapping[str, Any]) -> dict[str, str]:
    """Returns the URL of each download by its sha256, without credentials, from a config's `datasets` as JSON."""
    sources = (source for dataset in datasets.values() for split in dataset["splits"].values() for source in split)
    return {s["sha256"]: strip_credentials(s["url"]) for s in sources if isinstance(s, dict) and "url" in s}
