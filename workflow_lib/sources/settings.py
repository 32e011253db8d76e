"""The config's types for where a split's raw files come from: local paths, URLs, cloud storage and the hub."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from workflow_lib.core.digests import digest_value
from workflow_lib.core.redaction import redact_download_url, strip_credentials
from workflow_lib.core.settings import Settings

SPLIT_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_-]*"
"""The regex for a split's name. It allows no dot, so that `<dataset>.<split>` is unambiguous."""

SplitName = Annotated[str, StringConstraints(pattern=f"^{SPLIT_PATTERN}$")]


OBJECT_SCHEMES = ("s3://", "gs://", "hf://")


def _check_uri(uri: str) -> str:
    if not uri.startswith(OBJECT_SCHEMES):
        raise ValueError("must start with s3://, gs:// or hf://")
    if re.search(r"://[^/]*[:@]|\?[\w-]+=", uri):
        raise ValueError("must hold no credentials and no options. Set those in the environment")
    return uri


class UrlSource(Settings):
    """A file to download, with the SHA-256 digest that its content must have."""

    url: Annotated[str, StringConstraints(pattern=r"^https?://")]
    """The HTTP or HTTPS address of the file."""
    sha256: Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{64}$", to_lower=True)]
    """The SHA-256 of the file's content, in hex. The download is checked against it, and stored under it."""

    @property
    def public_url(self) -> str:
        """The URL without secrets, for messages and manifests."""
        return redact_download_url(self.url, self.sha256)


class HubSplit(Settings):
    """A split of a Hugging Face dataset. The commit that the first fetch finds stays pinned."""

    hub: str
    """The id of the dataset's repository on the hub, such as `lab/reviews`. It is not the address of a hub."""
    split: str
    """The split's name in that repository, which may differ from its name in the config."""
    config: str | None = None
    """The name of the dataset's configuration (its subset), if it has several."""
    revision: str | None = None
    """The branch, tag or commit to fetch. By default, the main branch."""

    @property
    def public_url(self) -> str:
        """The split's name in messages and manifests, such as `hf://datasets/lab/reviews/train`."""
        return "/".join(filter(None, ["hf://datasets", self.hub, self.config, self.split]))

    @property
    def sha256(self) -> str:
        """A hash of the four settings above, not of any content, which serves as the download's file name.

        It has the name of `UrlSource.sha256` so that both kinds of download are stored alike.
        """
        return digest_value(self.model_dump())


class ObjectSource(Settings):
    """Objects in S3, Google Cloud Storage or the hub. A string such as `s3://bucket/web/*.jsonl` is short for it."""

    uri: Annotated[str, AfterValidator(_check_uri)]
    """An object, a folder or a pattern, after `s3://`, `gs://` or `hf://`."""
    anonymous: bool = False
    """Reads public data without credentials."""
    version: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    """The ETag, generation or blob id that the object must have. By default, any."""

    @property
    def scheme(self) -> str:
        """`s3`, `gs` or `hf`."""
        return self.uri.partition("://")[0]

    @property
    def public_url(self) -> str:
        """The source's name in messages."""
        return self.uri


def digest_object_name(uri: str, version: str) -> str:
    """Returns the name under which one version of an object is downloaded."""
    return digest_value([uri, version])


def _parse_source(value: Any) -> Any:
    """Picks a source's type from its keys, so that a mistake gives one error and not one for each type."""
    if isinstance(value, str) and value.startswith(OBJECT_SCHEMES):
        value = {"uri": value}
    if isinstance(value, dict):
        return (HubSplit if "hub" in value else ObjectSource if "uri" in value else UrlSource).model_validate(value)
    if isinstance(value, UrlSource | HubSplit | ObjectSource):
        return value
    if not isinstance(value, str) or not value or "://" in value:
        raise ValueError("give a file, a folder, s3://..., or {url: ..., sha256: ...}, or {hub: ..., split: ...}")
    return value


Source = Annotated[str | UrlSource | HubSplit | ObjectSource, BeforeValidator(_parse_source)]
"""A pydantic field type for one source. A string is a local file, folder or pattern."""
Sources = Annotated[list[Source], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Field(min_length=1)]
"""A pydantic field type for a split's sources. A single source need not be in a list."""


def get_download_urls(datasets: Mapping[str, Any]) -> dict[str, str]:
    """Returns the URL of each download by its sha256, without credentials, from a config's `datasets` as JSON."""
    sources = (source for dataset in datasets.values() for split in dataset["splits"].values() for source in split)
    return {s["sha256"]: strip_credentials(s["url"]) for s in sources if isinstance(s, dict) and "url" in s}
