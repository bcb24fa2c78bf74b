"""The files besides the weights: which go along, how open they are, and the model card."""

import stat

import pytest
from huggingface_hub import ModelCard, snapshot_download

from tests.checkpoint.hub import fill_cache, serve_hub
from tests.checkpoint.reading.models import contents, shard_name
from tests.tools.convert.helpers import convert


def left_out(source, dest):
    said = []
    convert(source, dest, said.append)
    lines = (line.removeprefix("Leaving out: ") for line in said if line.startswith("Leaving"))
    return {name for line in lines for name in line.split(", ")}


def put(folder, files):
    for file in files:
        (folder / file).parent.mkdir(exist_ok=True, parents=True)
        (folder / file).write_text(file)


def test_what_a_model_needs_is_copied_and_all_else_is_named(source, dest):
    kept = [
        *("LICENSE", "modeling.py", "figures/a b.png", "draft/model.safetensors"),
        *("draft/config.json", "helpers/__init__.py", "helpers/media.py", "codec_config.json"),
        *("tiktoken.model", "merges.txt", "chat_template.jinja", "preprocessor_config.json"),
    ]
    dropped = [
        *("pytorch_model.bin", "consolidated.safetensors", "original/tokenizer.model"),
        *(".env", "token.json", "id_rsa", "notes.txt", "runs/events.log"),
        *("checkpoint-500/model.safetensors", "checkpoint-500/config.json"),
        *("docker-config.json", "private/config.json", "optimizer/state.safetensors"),
        *("secrets.py", "scripts/media.py", "venv/bin/activate_this.py"),
        *("wandb/run/files/config.json", "venv/lib/python3.11/site-packages/six.py"),
    ]
    model = contents(source).keys()
    put(source, [*kept, *dropped, ".git/config.json"])
    (source / "preprocessor_config.json").write_text('{"auto_map": {"Auto": "modeling.Model"}}')
    (source / "modeling.py").write_text(
        "from .helpers.media import load; load('codec_config.json')"
    )
    before = contents(source)
    assert left_out(source, dest) == {*dropped, ".git"}
    after = contents(dest)
    assert after.keys() == {*kept, *model}
    assert all(after[file] == before[file] for file in [*kept, "tokenizer.json"])
    assert contents(source) == before


def test_links_are_followed_only_to_the_models_own_files(tmp_path, source, dest):
    put(tmp_path, ["private/key", "private/config.json", "source/.env", "source/LICENSE"])
    (source / "draft").mkdir()
    links = {
        "vocab.txt": "../private/key",
        "draft/config.json": "../../private/config.json",
        "NOTICE": ".env",
        "merges.txt": "vocab.txt",
        "figures": "../private",
        "added_tokens.json": "absent",
        "tokenizer.model": "tokenizer.model",
        "LICENSE.txt": "LICENSE",
    }
    for link, target in links.items():
        (source / link).symlink_to(target)
    foreign = "a link to a file that is not the model's"
    assert left_out(source, dest) == {
        *(f"{link} ({foreign})" for link in list(links)[:4]),
        *("figures (a linked folder)", "added_tokens.json (a dangling link)", ".env"),
        "tokenizer.model (a dangling link)",
    }
    assert contents(dest).keys() & links.keys() == {"LICENSE.txt"}


def test_a_snapshot_in_the_hubs_cache_and_a_folder_of_links_convert_whole(tmp_path, source):
    with serve_hub({"org/model": source}, tmp_path / "cache"):
        fill_cache("org/model", source)
        snapshot = snapshot_download("org/model", local_files_only=True)
    (tmp_path / "links").mkdir()
    for path in source.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    for number, folder in enumerate((source, snapshot, tmp_path / "links")):
        assert left_out(folder, tmp_path / str(number)) == set()
        assert contents(tmp_path / str(number)) == contents(tmp_path / "0")


def test_no_mode_is_widened(source, dest):
    put(source, ["LICENSE", "draft/config.json", "draft/model.safetensors"])
    modes = {"config.json": 0o600, "tokenizer.json": 0o400, shard_name(1): 0o640, "LICENSE": 0o644}
    for file, mode in (modes | {"draft": 0o700}).items():
        (source / file).chmod(mode)
    convert(source, dest)
    expected = modes | {"draft": 0o700, "draft/config.json": 0o600}
    assert {file: stat.S_IMODE((dest / file).stat().st_mode) for file in expected} == expected


def test_a_private_folder_gives_private_files(source, dest):
    source.chmod(0o700)
    convert(source, dest)
    assert {stat.S_IMODE(file.stat().st_mode) for file in dest.iterdir()} == {0o600}


def test_an_overwritten_model_leaves_no_card_of_ours_and_no_tokenizer(tmp_path, source, dest):
    put(source, ["README.md", "vocab.json", "merges.txt"])
    convert(source, dest)
    for file in ("README.md", "vocab.json", "merges.txt"):
        (source / file).unlink()
    convert(source, dest, overwrite=True)
    assert contents(dest).keys() == contents(source).keys()


def test_a_model_card_in_lower_case_gets_the_notice(source, dest):
    (source / "readme.md").write_text("# Model\n")
    convert(source, dest)
    assert "not the original weights" in (dest / "readme.md").read_text()


@pytest.mark.parametrize(
    ("front", "body"),
    [
        ("---\nlicense: mit\n---\n", "# Model\n\n---\nText"),
        ("\ufeff---\r\nlicense: mit\r\n---\r\n", "# Modèle\r\n"),
        ("", "# Model\n---\nlicense: none\n---\n"),
    ],
)
def test_the_model_card_says_at_its_top_what_changed(tmp_path, source, front, body):
    (source / "README.md").write_bytes((front + body).encode())
    convert(source, tmp_path / "plain")
    convert(tmp_path / "plain", tmp_path / "aiter", layout="aiter")
    convert(tmp_path / "aiter", tmp_path / "back")
    plain, aiter, back = (
        (tmp_path / name / "README.md").read_bytes().decode() for name in ("plain", "aiter", "back")
    )
    assert plain.startswith(f"{front}<!--") and plain.endswith(f"\n\n{body}") and back == plain
    assert "experts of 2 of 2 layers to MXFP4" in plain and "shuffled" not in plain
    assert "2 of 2 layers" in aiter and "are shuffled" in aiter and str(tmp_path) not in aiter
    assert ModelCard(aiter.lstrip("\ufeff")).data.license == ("mit" if front else None)
