"""Serves folders on loopback as the Hugging Face hub would, for its real client to read."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from huggingface_hub import constants, hf_hub_download

REVISION = "0123456789abcdef" * 2 + "01234567"


@contextmanager
def serve_hub(models, cache):
    """`models` maps names to folders. Yields the list of the files downloaded whole."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.models, server.downloads = models, []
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


def fill_cache(name, folder):
    """Download the model that `folder` holds, as an engine would have."""
    for path in folder.iterdir():
        hf_hub_download(name, path.name)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = re.match(r"/(?:api/models/)?([^/]+/[^/?]+)(?:/resolve/\w+/(.+))?", self.path)
        folder, file = self.server.models.get(route[1]), route[2]
        if folder is None or (file and not (folder / file).is_file()):
            return self._answer(404, b"")
        if not file:
            siblings = [
                {"rfilename": str(path.relative_to(folder)), "size": path.stat().st_size}
                for path in folder.rglob("*")
                if path.is_file()
            ]
            listing = {"id": route[1], "sha": REVISION, "siblings": siblings}
            return self._answer(200, json.dumps(listing).encode())
        content = (folder / file).read_bytes()
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._answer(206, content[int(span[1]) : int(span[2]) + 1])
        if self.command == "GET":
            self.server.downloads.append(file)
        return self._answer(200, content)

    do_HEAD = do_GET

    def _answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("X-Repo-Commit", REVISION)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *unused):
        pass
