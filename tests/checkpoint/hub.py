"""Serves folders on loopback as the Hugging Face hub would, for its real client to read."""

import hashlib
import json
import re
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from huggingface_hub import constants, hf_hub_download

REVISION = "0123456789abcdef" * 2 + "01234567"
_ROUTE = re.compile(r"/(?:api/models/)?([^/]+/[^/?]+)(?:/revision/(\w+)|/resolve/(\w+)/(.+))?")
_GATED = [("X-Error-Code", "GatedRepo"), ("X-Error-Message", "Access is restricted.")]


@contextmanager
def serve_hub(models, cache, *, commit=REVISION, token=None, troubles=(), has_ranges=True):
    """Yields the list of the files downloaded whole.

    `models` maps each `name`, or `name@revision`, to a folder. With a `token` they are gated.
    Each URL fails with the statuses in `troubles` before it is served.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.models, server.downloads = models, []
        server.commit, server.token, server.has_ranges = commit, token, has_ranges
        server.troubles = defaultdict(lambda: list(troubles))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        try:
            with mock.patch.multiple(constants, **settings):
                yield server.downloads
        finally:
            server.shutdown()


def fill_cache(name, folder, **options):
    """Download the model that `folder` holds, as an engine would have."""
    for path in folder.iterdir():
        hf_hub_download(name, path.name, **options)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = _ROUTE.match(self.path)
        name, revision, file = route[1], route[2] or route[3], route[4]
        names = [name] if revision in (None, "main") else [f"{name}@{revision}"]
        if revision == self.server.commit:
            names = [each for each in self.server.models if each.partition("@")[0] == name]
        folder = next(filter(None, map(self.server.models.get, names)), None)
        if troubles := self.server.troubles[self.path]:
            return self._answer(troubles.pop(0), b"")
        if folder is None or (file and not (folder / file).is_file()):
            return self._answer(404, b"")
        token, given = self.server.token, self.headers["Authorization"]
        if token and given != f"Bearer {token}" and (file or given == "Bearer hf_lapsed"):
            return self._answer(401, b"", _GATED)
        if not file:
            siblings = [
                {
                    "rfilename": str(path.relative_to(folder)),
                    "size": path.stat().st_size,
                    "blobId": hashlib.sha1(path.read_bytes()).hexdigest(),
                }
                for path in folder.rglob("*")
                if path.is_file()
            ]
            listing = {"id": route[1], "sha": self.server.commit, "siblings": siblings}
            return self._answer(200, json.dumps(listing).encode())
        content = (folder / file).read_bytes()
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span and self.server.has_ranges:
            return self._answer(206, content[int(span[1]) : int(span[2]) + 1])
        if self.command == "GET":
            self.server.downloads.append(file)
        return self._answer(200, content)

    do_HEAD = do_GET

    def _answer(self, status, content, headers=()):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("X-Repo-Commit", self.server.commit)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *unused):
        pass
