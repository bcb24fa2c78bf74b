import pytest

from mxfp4_moe_plugin.checkpoint.reading import open_source
from mxfp4_moe_plugin.checkpoint.reading.index import INDEX, Index
from tests.checkpoint.hub import fill_cache, serve_hub
from tests.checkpoint.reading import models


def test_headers_come_without_the_weights(tmp_path):
    folder = models.write(tmp_path / "model", "fp8")
    with serve_hub({"org/model": folder}, tmp_path / "cache") as downloads:
        assert Index.read(open_source("org/model")) == Index.read(open_source(str(folder)))
    assert downloads == [INDEX]


def test_a_cached_copy_stands_in_for_the_hub_and_says_so(tmp_path):
    hub = {"org/model": models.write(tmp_path / "model")}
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
