"""What a conversion does to its source, its destination and the disk."""

import errno
import fcntl
import json
import os
import shutil
from unittest import mock

import pytest

from mxfp4_moe_plugin.checkpoint.reading.source import INDEX
from tests.checkpoint.hub import fill_cache, serve_hub
from tests.checkpoint.reading import models
from tests.checkpoint.reading.models import contents, shard_name
from tests.tools.convert.helpers import convert, on_message

SHARDS = [shard_name(index) for index in range(3)]


def free_space(size):
    usage = shutil.disk_usage("/")._replace(free=size)
    return mock.patch.object(shutil, "disk_usage", return_value=usage)


@pytest.mark.parametrize("where", ["source", "source/inner", "link", "blobs"])
def test_the_source_is_never_written_to(tmp_path, source, where):
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "blobs").mkdir()
    (source / SHARDS[0]).rename(tmp_path / "blobs" / SHARDS[0])
    (source / SHARDS[0]).symlink_to(tmp_path / "blobs" / SHARDS[0])
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="which convert never does"):
        convert(source, tmp_path / where, overwrite=True)
    assert contents(tmp_path) == before


def test_overwriting_links_to_the_sources_files_leaves_those_alone(source, dest):
    dest.mkdir()
    (dest / SHARDS[0]).symlink_to(source / SHARDS[0])
    (dest / SHARDS[1]).hardlink_to(source / SHARDS[1])
    before = contents(source)
    convert(source, dest, overwrite=True)
    assert contents(source) == before


def test_an_index_that_leaves_its_folder_writes_nothing(tmp_path, source, dest):
    shutil.copy(source / SHARDS[0], tmp_path)
    index = source / INDEX
    index.write_text(index.read_text().replace(SHARDS[0], f"../{SHARDS[0]}"))
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="outside the model's folder"):
        convert(source, dest)
    assert contents(tmp_path) == before and not dest.exists()


def test_a_model_is_replaced_only_when_asked_and_once_the_new_one_is_whole(tmp_path, source, dest):
    models.write(dest, "quark", shards=1)
    mine = dict.fromkeys(["notes.txt", "optimizer.pt", "train_config.json", "tokenizer.py"], b"")
    for name in mine:
        (dest / name).touch()
    old = contents(dest)
    with pytest.raises(ValueError, match=r"is not empty.*--overwrite"):
        convert(source, dest)
    assert contents(dest) == old

    late = []
    convert(source, dest, on_message("[3/3]", lambda: late.append(contents(dest))), overwrite=True)
    assert old.items() <= late[0].items()
    convert(source, tmp_path / "fresh")
    assert contents(dest) == contents(tmp_path / "fresh") | mine


def test_a_link_to_a_link_in_the_destination_is_not_replaced(tmp_path, source, dest):
    dest.mkdir()
    (tmp_path / "store").mkdir()
    (source / SHARDS[0]).rename(tmp_path / "store" / SHARDS[0])
    (dest / SHARDS[0]).symlink_to(f"../store/{SHARDS[0]}")
    (source / SHARDS[0]).symlink_to(f"../dest/{SHARDS[0]}")
    before = contents(source)
    with pytest.raises(ValueError, match="which convert never does"):
        convert(source, dest, overwrite=True)
    assert contents(source) == before


def test_an_index_in_the_destination_cannot_have_the_source_deleted(dest):
    source = models.write(dest / "source")
    (dest / INDEX).write_text(json.dumps({"weight_map": {"x": f"source/{SHARDS[0]}"}}))
    with pytest.raises(ValueError, match="which convert never does"):
        convert(source, dest, overwrite=True)


def test_the_old_models_shards_go_whatever_their_names(tmp_path, dest):
    source = models.write(tmp_path / "source", shards=1)
    models.write(dest, "quark")
    for shard in SHARDS:
        (dest / shard).rename(dest / shard.replace("model-", "weights-"))
    (dest / INDEX).write_text((dest / INDEX).read_text().replace("model-", "weights-"))
    convert(source, dest, overwrite=True)
    assert contents(dest).keys() == contents(source).keys()


@pytest.mark.parametrize(
    "file", ["weights-1.safetensors", "consolidated.00.pth", "weights-1.bin", "model.pt", "m.gguf"]
)
def test_other_weights_in_the_destination_are_neither_left_nor_lost(source, dest, file):
    models.write(dest, "quark", shards=1)
    (dest / "model.safetensors").rename(dest / file)
    before = contents(dest)
    with pytest.raises(ValueError, match=f"other files of weights.*: {file}. Move or delete"):
        convert(source, dest, overwrite=True)
    assert contents(dest) == before


def test_a_file_is_no_destination(source, dest):
    dest.write_text("mine")
    with pytest.raises(ValueError, match="is a file"):
        convert(source, dest, overwrite=True)
    assert dest.read_text() == "mine"


def test_two_conversions_cannot_share_a_folder(source, dest):
    def convert_again():
        with pytest.raises(ValueError, match="another conversion is writing"):
            convert(source, dest, overwrite=True)

    second = mock.Mock(side_effect=convert_again)
    convert(source, dest, on_message("[1/3]", second))
    assert second.called and (dest / "config.json").exists()


def test_a_file_system_without_locks(source, dest, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks")))
    convert(source, dest)
    assert contents(dest).keys() == contents(source).keys()


def test_disk_space_is_checked_first(tmp_path, source, dest):
    convert(source, tmp_path / "fresh")
    size = sum(map(len, contents(tmp_path / "fresh").values()))
    with free_space(size - 1), pytest.raises(ValueError, match=r"needs .* kB in .*dest, which has"):
        convert(source, dest)
    assert not dest.exists()
    with free_space(size * 5 // 4):
        convert(source, dest)


def test_a_disk_that_fills_up_loses_no_finished_shard(source, dest, monkeypatch):
    full = mock.Mock(side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    fill = on_message("[1/3]", lambda: monkeypatch.setattr(os, "fsync", full))
    with pytest.raises(ValueError, match=r"No space left on device.*the same command resumes"):
        convert(source, dest, fill)
    monkeypatch.undo()
    said = []
    convert(source, dest, said.append)
    assert said[0].endswith("resuming after 1 of 3 shards")


def test_a_hub_models_shards_are_downloaded_one_at_a_time(tmp_path, source, dest):
    (source / "pytorch_model.bin").write_text("never fetched")
    convert(source, tmp_path / "fresh")
    held = []

    def count_downloads(_):
        held.append(len(list(dest.glob(".*/downloads/*.safetensors"))))

    with serve_hub({"org/model": source}, tmp_path / "cache") as downloads:
        convert("org/model", dest, count_downloads)
    assert contents(dest) == contents(tmp_path / "fresh")
    assert sorted(downloads) == sorted([*SHARDS, "tokenizer.json"])
    assert max(held) == 1 and not list(tmp_path.glob("cache/**/*.safetensors"))


def test_shards_in_the_hubs_cache_are_used_and_left_there(tmp_path, source, dest):
    with serve_hub({"org/model": source}, tmp_path / "cache") as downloads:
        fill_cache("org/model", source)
        downloads.clear()
        cached = contents(tmp_path / "cache")
        convert("org/model", dest)
    assert downloads == [] and contents(tmp_path / "cache") == cached
    assert not any(path.is_symlink() for path in dest.iterdir())
