"""Tests the `fetch` stage against a local HTTP server."""

import hashlib
import http.server
import json
import threading

import pytest

from tests.support.project import sample_text
from workflow_lib.core.errors import ShardlineError

CONTENT = sample_text("train", 30).encode()
SHA256 = hashlib.sha256(CONTENT).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        first = self.server.requests.count(self.path) == 1
        self.send_response(404 if self.path.startswith("/absent") else 429 if self.path == "/busy" and first else 200)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write(CONTENT[:100] if self.path == "/flaky" and first else CONTENT)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetch(project, server, path, sha256=SHA256, **top):
    source = {"url": f"http://127.0.0.1:{server.server_port}{path}", "sha256": sha256}
    project.configure({"datasets": {"news": {"splits": {"train": source}}}, **top}).execute("fetch", sha256=sha256)
    return project.layout.download_path(sha256).read_bytes()


@pytest.mark.parametrize("path", ["/train.tsv", "/flaky", "/busy"])
def test_a_url_is_downloaded_even_if_the_first_attempt_fails(project, server, path):
    assert fetch(project, server, path) == CONTENT
    manifest = project.convert().layout.manifest("news", "train").read_text()
    assert f"{server.server_port}/.../{SHA256[:12]}" in manifest
    assert path not in manifest


def test_the_mirror_is_searched_by_content_first(project, server):
    project.write("mirror/train.tsv", "a namesake\n")
    project.write("mirror/deep/renamed", CONTENT.decode())
    assert (fetch(project, server, "/train.tsv", mirror="mirror"), server.requests) == (CONTENT, [])


def test_other_bytes_than_pinned_are_refused_and_not_kept(project, server):
    with pytest.raises(ShardlineError, match=f"has the sha256 {SHA256}, but the config says 0000"):
        fetch(project, server, "/train.tsv", "0" * 64)
    assert not list(project.layout.download_path("x").parent.iterdir())


def test_a_failed_download_names_the_url_without_its_token(project, server):
    with pytest.raises(ShardlineError, match=r":\d+/\.\.\./\w{12} could not be downloaded \(HTTP 404"):
        fetch(project, server, "/absent?token=secret")


def test_the_workflow_fetches_a_url_once(project, server):
    source = {"url": f"http://127.0.0.1:{server.server_port}/train.tsv", "sha256": SHA256}
    project.write("only.yaml", json.dumps({"datasets": {"web": {"format": "conll", "splits": {"train": source}}}}))
    assert "The config has no runs" in project.snakemake("--configfile", "only.yaml")
    assert "Nothing to be done" in project.snakemake("--configfile", "only.yaml")
    assert server.requests == ["/train.tsv"]
    assert [path.name for path in (project.layout.root / "datasets").iterdir()] == ["web"], "it replaces the default"
