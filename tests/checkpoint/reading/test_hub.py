import time

import pytest
from huggingface_hub import constants, hf_hub_download

from mxfp4_moe_plugin.checkpoint.reading import open_source
from mxfp4_moe_plugin.checkpoint.reading.index import Index
from tests.checkpoint.hub import REVISION, fill_cache, serve_hub
from tests.checkpoint.reading import models


@pytest.fixture
def hub(tmp_path):
    return {"org/model": models.write(tmp_path / "model")}


def index_of(model, **options):
    return Index.read(open_source(str(model), **options))


def test_headers_come_without_the_weights(tmp_path):
    folder = models.write(tmp_path / "model", "fp8")
    with serve_hub({"org/model": folder}, tmp_path / "cache") as downloads:
        assert Index.read(open_source("org/model")) == Index.read(open_source(str(folder)))
    assert downloads == []


def test_a_cached_copy_stands_in_for_the_hub_and_says_so(tmp_path, hub):
    with serve_hub(hub, tmp_path / "cache"):
        expected = Index.read(open_source("org/model"))
        fill_cache("org/model", hub["org/model"])
        hub.clear()
        source = open_source("org/model")
    assert Index.read(source) == expected
    assert source.name == "org/model (the cached copy, as the hub gave no answer)"


@pytest.mark.parametrize("name", ["org/absent", "not a name", "a/b/c"])
def test_a_name_that_is_neither_a_folder_nor_on_the_hub(tmp_path, name):
    with serve_hub({}, tmp_path), pytest.raises(ValueError, match=r"is not a folder.*HF_TOKEN"):
        open_source(name)


def test_a_mirror_that_ignores_ranges(tmp_path, hub):
    with serve_hub(hub, tmp_path / "cache", has_ranges=False):
        assert index_of("org/model") == index_of(hub["org/model"])


def test_a_busy_hub_is_asked_again(tmp_path, hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    with serve_hub(hub, tmp_path / "cache", troubles=[429, 503]):
        assert open_source("org/model").config == models.ARCHITECTURE
        assert index_of("org/model") == index_of(hub["org/model"])
    with serve_hub(hub, tmp_path, troubles=[503] * 9), pytest.raises(ValueError, match="503"):
        open_source("org/model")


def test_a_gated_model_says_so_and_opens_with_its_token(tmp_path, hub):
    with serve_hub(hub, tmp_path / "cache", token="hf_right"):
        with pytest.raises(ValueError, match=r"gated \(Access is restricted.*HF_TOKEN") as raised:
            index_of("org/model", token="hf_wrong")
        assert "hf_wrong" not in str(raised.value)
        source = open_source("org/model", token="hf_right")
        assert Index.read(source) == index_of(hub["org/model"])
        assert source.fetch("tokenizer.json", tmp_path / "scratch").is_file()


def test_a_gated_model_says_so_when_only_its_config_is_cached(tmp_path, hub):
    with serve_hub(hub, tmp_path / "cache", token="hf_right"):
        hf_hub_download("org/model", "config.json", token="hf_right")
        with pytest.raises(
            ValueError, match=r"cached copy.*gated \(Access is restricted.*HF_TOKEN"
        ):
            index_of("org/model", token="hf_lapsed")


def test_a_revision(tmp_path, hub):
    with serve_hub({"org/model@v1": hub["org/model"]}, tmp_path / "cache"):
        assert index_of("org/model", revision="v1") == index_of(hub["org/model"])
        with pytest.raises(ValueError, match="gave no revision v2 of it"):
            open_source("org/model", revision="v2")


def test_offline_a_pinned_commit_is_found_where_engines_left_it(tmp_path, hub, monkeypatch):
    weights = tmp_path / "download-dir"
    with serve_hub(hub, tmp_path / "cache"):
        hf_hub_download("org/model", "config.json", revision=REVISION)
        for path in hub["org/model"].glob("model*"):
            hf_hub_download("org/model", path.name, revision=REVISION, cache_dir=weights)
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            source = open_source("org/model", revision=REVISION, cache_dir=weights)
            with pytest.raises(ValueError, match="offline mode is enabled"):
                open_source("org/model", cache_dir=weights)
    assert source.config == models.ARCHITECTURE
    assert Index.read(source) == index_of(hub["org/model"])
