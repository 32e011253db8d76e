"""As much of the Hugging Face hub as it takes to serve one dataset or model, on loopback."""

import hashlib
import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


def serve_dataset(name, rows):
    rows.to_parquet(parquet := io.BytesIO())
    return serve_repository("datasets", name, {"train.parquet": parquet.getvalue()})


@contextmanager
def serve_repository(kind, name, files):
    """`kind` is `datasets` or `models`, and `files` has each file's bytes by its name."""
    entries = [
        {"type": "file", "path": file, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for file, content in files.items()
    ]
    api, downloads = f"/api/{kind}/{name}", []
    info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
    answers = dict.fromkeys((api, f"{api}/revision/{COMMIT}", f"{api}/revision/main"), info)
    answers |= {f"{api}/{listing}/{COMMIT}": entries for listing in ("tree", "paths-info")}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path = unquote(urlsplit(self.path).path)
            file = path.removeprefix("/datasets").removeprefix(f"/{name}/resolve/{COMMIT}/")
            is_file = file in files
            downloads.extend([file] * (is_file and self.command == "GET"))
            body = files[file] if is_file else json.dumps(answers.get(path, {})).encode()
            self.send_response(200 if is_file or path in answers else 404)
            headers = {"Content-Length": len(body), "X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
            for key, value in (
                headers | ({} if is_file or path in answers else {"X-Error-Code": "EntryNotFound"})
            ).items():
                self.send_header(key, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", commit=COMMIT, downloads=downloads)
        finally:
            server.shutdown()
