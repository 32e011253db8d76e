"""Keeps a training's possible secrets in `private/`, so that they never go into a checkpoint, model or report."""

import json
from collections.abc import Mapping
from pathlib import Path

from workflow_lib.core.files import atomic_write_text, make_private, private_umask


class PrivateFolder:
    """Stores uncommitted diffs and full download URLs in files that only their owner can read."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._urls_path = root / "urls.json"

    def save_diffs(self, diffs: Mapping[str, str]) -> None:
        """Saves each uncommitted diff under its SHA-256, which is all that provenance records of the diff's text."""
        for sha256, diff in diffs.items():
            self._write(self.root / f"{sha256}.diff", diff)

    def save_urls(self, urls: Mapping[str, str]) -> None:
        """Adds download URLs, keyed by the SHA-256 of the downloaded file, for `audit --config`."""
        if urls:
            self._write(self._urls_path, json.dumps(self.read_urls() | dict(urls), indent=1))

    def read_urls(self) -> dict[str, str]:
        """Returns the saved URLs by SHA-256. Anyone but the folder's owner gets none."""
        try:
            return dict(json.loads(self._urls_path.read_bytes()))
        except (FileNotFoundError, PermissionError):
            return {}

    def _write(self, path: Path, text: str) -> None:
        make_private(self.root)
        with private_umask():
            atomic_write_text(path, text)
