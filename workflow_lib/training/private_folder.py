"""`private/` in a training's store: what may be a secret, and so never goes into a checkpoint, model or report."""

import json
from collections.abc import Mapping
from pathlib import Path

from workflow_lib.core.files import atomic_write_text, make_private, private_umask


class PrivateFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._urls_path = root / "urls.json"

    def save_diffs(self, diffs: Mapping[str, str]) -> None:
        """Keeps each uncommitted diff under the digest that provenance records of it."""
        for sha256, diff in diffs.items():
            self._write(self.root / f"{sha256}.diff", diff)

    def save_urls(self, urls: Mapping[str, str]) -> None:
        """Keeps the URL of each download by its sha256, for `audit --config`."""
        if urls:
            self._write(self._urls_path, json.dumps(self.read_urls() | dict(urls), indent=1))

    def read_urls(self) -> dict[str, str]:
        """Empty for anyone but the owner."""
        try:
            return dict(json.loads(self._urls_path.read_bytes()))
        except (FileNotFoundError, PermissionError):
            return {}

    def _write(self, path: Path, text: str) -> None:
        make_private(self.root)
        with private_umask():
            atomic_write_text(path, text)
