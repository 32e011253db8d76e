"""As much of the Hugging Face hub as it takes to serve one dataset, on loopback."""

import hashlib
import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


@contextmanager
def serve_dataset(name, rows):
    rows.to_parquet(parquet := io.BytesIO())
    content, file = parquet.getvalue(), "train.parquet"
    entry = {"type": "file", "path": file, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path, api = unquote(urlsplit(self.path).path), f"/api/datasets/{name}"
            answers = {
                api: {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file}]},
                f"{api}/tree/{COMMIT}": [entry],
                f"{api}/paths-info/{COMMIT}": [entry],
            }
            answers[f"{api}/revision/{COMMIT}"] = answers[api]
            is_file = path == f"/datasets/{name}/resolve/{COMMIT}/{file}"
            body = content if is_file else json.dumps(answers.get(path, {})).encode()
            self.send_response(200 if is_file or path in answers else 404)
            headers = {"Content-Length": len(body), "X-Repo-Commit": COMMIT, "ETag": entry["oid"]}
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
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", commit=COMMIT)
        finally:
            server.shutdown()
