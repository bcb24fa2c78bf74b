"""Models on the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import ModelInfo, constants, hf_hub_download, hf_hub_url, utils
from huggingface_hub import try_to_load_from_cache as look_in_cache
from huggingface_hub.errors import GatedRepoError, HFValidationError

from mxfp4_moe_plugin.checkpoint.reading.source import (
    CONFIG,
    INDEX,
    SINGLE_FILE,
    Advance,
    Folder,
    Source,
    read_range,
    stays_inside,
)
from mxfp4_moe_plugin.core.errors import UsageError

_TIMEOUT_S = 30


@dataclass(frozen=True)
class Repository:
    """A model, and how to reach it. None stands for the hub library's default."""

    name: str
    revision: str | None = None
    cache_dir: Path | None = None
    token: str | None = field(default=None, repr=False)

    def open(self) -> Source:
        """If the hub refuses or gives no answer, the cached copy, as engines do."""
        try:
            return Hub(self)
        except UsageError as error:
            is_gated = isinstance(error.__context__, GatedRepoError)
            why = f"since {error}" if is_gated else "as the hub gave no answer"
            files = (CONFIG, INDEX, SINGLE_FILE)
            found = [path for file in files for path in self.cached(file, self.revision)]
            if not any(path.name == CONFIG for path in found):
                raise
        copy = Folder(*dict.fromkeys(path.parent for path in found))
        copy.name = f"{self.name} (the cached copy, {why})"
        copy.identity = self.name
        return copy

    def cached(self, file: str, revision: str | None) -> Iterator[Path]:
        """Engines keep the weights in their download folder, and the config in the usual cache."""
        for cache in (self.cache_dir, None):
            with suppress(HFValidationError, OSError):
                if isinstance(path := look_in_cache(self.name, file, cache, revision), str):
                    yield Path(path)


class Hub(Source):
    """One commit, so that an upload during a long conversion cannot mix two.

    It makes its own requests, as `HfApi` would give up at the first 429 or 503.
    """

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self.name = self.identity = name = repository.name
        revision = repository.revision
        what = f"revision {revision} of it" if revision else "such model"
        with _asking(f"{name} is not a folder, and the Hugging Face hub gave no {what}"):
            utils.validate_repo_id(name)
            self._headers = utils.build_hf_headers(token=repository.token)
            route = f"{name}/revision/{quote(revision, safe='')}" if revision else name
            response = utils.http_backoff(
                "GET",
                f"{constants.ENDPOINT}/api/models/{route}",
                params={"blobs": True},
                headers=self._headers,
                timeout=_TIMEOUT_S,
                retry_on_exceptions=(),  # a machine without a network turns to its cache at once
            )
            utils.hf_raise_for_status(response)
            info = ModelInfo(**response.json())
        self._commit = str(info.sha)
        listed = [each for each in info.siblings or [] if stays_inside(each.rfilename)]
        self._files = {each.rfilename: each.size or 0 for each in listed}
        self._hashes = {
            each.rfilename: each.lfs.sha256 if each.lfs else each.blob_id for each in listed
        }

    @property
    def files(self) -> dict[str, int]:
        return self._files

    def version(self, file: str) -> str:
        return self._hashes[file] or self._commit

    def local_path(self, file: str) -> Path | None:
        return next(self._repository.cached(file, self._commit), None)

    def fetch(self, file: str, scratch: Path, advance: Advance = lambda fraction: None) -> Path:
        if cached := self.local_path(file):
            return cached
        token = self._repository.token
        with _asking(f"cannot download {self.place(file)}"):
            return Path(
                hf_hub_download(
                    self.name,
                    file,
                    revision=self._commit,
                    local_dir=scratch,
                    token=token,
                    tqdm_class=_bar_class(advance),
                )
            )

    def read(self, file: str, start: int, length: int) -> bytes:
        if cached := self.local_path(file):
            return read_range(cached, start, length)
        url, stop = hf_hub_url(self.name, file, revision=self._commit), start + length
        wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with (
            _asking(f"cannot read {self.place(file)}"),
            utils.http_stream_backoff(
                "GET", url, headers=self._headers | wanted, timeout=_TIMEOUT_S
            ) as response,
        ):
            utils.hf_raise_for_status(response)
            content, at = bytearray(), start if response.status_code == 206 else 0
            for chunk in response.iter_bytes():  # some mirrors ignore ranges
                content += chunk[max(start - at, 0) : stop - at]
                if (at := at + len(chunk)) > stop:
                    break
            return bytes(content)


def _bar_class(advance: Advance) -> type[utils.tqdm]:
    class Silent(utils.tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            advance(self.n / self.total if self.total else 0)

        def update_transfer(self, n: float) -> None:
            """With this method, the library makes one bar and not two."""

        def set_transfer_postfix_str(self, *args: Any, **kwargs: Any) -> None:
            pass

    return Silent


@contextmanager
def _asking(failure: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        raise UsageError(
            f"{failure}, which is gated ({error.server_message}). Ask for access on its page, "
            "and set HF_TOKEN to a token of that account"
        ) from None
    except Exception as error:  # its HTTP client's errors come through, and differ by release
        lines = [str(error).strip().partition("\n")[0], getattr(error, "server_message", None)]
        cause = " ".join(filter(None, lines)) or type(error).__name__
        raise UsageError(f"{failure} ({cause}); check the name, the network and HF_TOKEN") from None
