"""`bench accuracy` against stand-ins, whose drift is known."""

import errno
import json
import os
from pathlib import Path

import pytest

from mxfp4_moe_plugin.tools.server_bench.answers import GENERATED_TOKENS

pytestmark = pytest.mark.slow

# Users have files like these. Never edit them: every later release must still read them.
VERSION_1 = Path(__file__).with_name("baseline_version1.json")
VERSION_2 = Path(__file__).with_name("baseline_version2.json")
PROMPTS = ["abc", "hello", "x"]
PREFILL_TOKENS = sum(len(prompt) - 1 + GENERATED_TOKENS for prompt in PROMPTS)


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("\n".join(PROMPTS))
    return path


@pytest.fixture
def compare(bench, standin, prompts):
    def run(*options, baseline=(), **candidate):
        first, second = standin(**dict(baseline)), standin(**candidate)
        servers = ("--baseline-url", first.url, "--url", second.url)
        return bench("accuracy", *servers, "--prompts", prompts, "--json", *options)

    return run


def rows(outcome):
    return {
        f"{row['phase']} {row['server']} {row['batch']}": row for row in outcome.document["results"]
    }


def test_drift_is_the_difference_of_the_log_probabilities(compare):
    outcome = compare(shift=-0.04, decode_shift=-0.03)
    assert (outcome.status, outcome.document["passed"]) == (0, True)
    expected = {
        "prefill baseline batched": (PREFILL_TOKENS, 0),
        "prefill candidate alone": (PREFILL_TOKENS, 0.04),
        "prefill candidate batched": (PREFILL_TOKENS, 0.04),
        "decode baseline batched": (3 * GENERATED_TOKENS, 0),
        "decode candidate alone": (3 * GENERATED_TOKENS, 0.07),
        "decode candidate batched": (3 * GENERATED_TOKENS, 0.07),
    }
    assert list(rows(outcome)) == list(expected)
    for name, (tokens, drift) in expected.items():
        row = rows(outcome)[name]
        found = (row["tokens"], row["mean"], row["p99"], row["agreement"])
        assert found == pytest.approx((tokens, drift, drift, 1))
    assert "Passed" in outcome.err


def test_a_fault_in_decoding_alone_fails_the_gate(compare):
    outcome = compare(decode_shift=-0.2)
    assert (outcome.status, outcome.document["passed"]) == (1, False)
    beyond = [name for name, row in rows(outcome).items() if not row["within_limits"]]
    assert beyond == ["decode candidate alone", "decode candidate batched"]
    assert "FAILED" in outcome.err
    assert compare("--max-drift=0.25", decode_shift=-0.2).status == 0


def plugin(version="0.3.0", backend="hopper", precision="bf16"):
    labels = f'backend="{backend}",measured="true",precision="{precision}",version="{version}"'
    return {"metrics": f"# HELP mxfp4_moe_info What runs\nmxfp4_moe_info{{{labels}}} 1.0\n"}


@pytest.fixture
def stock(tmp_path):
    """The behaviour of a stock server of a model with this quantization_config."""

    def behaviour(quantization=None, metrics="vllm:num_requests_running 0\n"):
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": quantization}))
        return {"model": str(tmp_path), "metrics": metrics}

    return behaviour


@pytest.mark.parametrize(
    ("stored", "precision", "weights", "right", "faulty"),
    [  # prefill's drift on Granite, with right experts and with two swapped in each layer
        ({"quant_method": "mxfp4"}, "bf16", "same", 0.047, 0.435),
        ({"quant_method": "mxfp4"}, "fp8", "same", 0.075, 0.435),
        ({"quant_method": "mxfp4"}, "bf16 or mxfp4", "same", 0.340, 0.779),
        (None, "bf16", "quantised", 0.295, 0.592),
        ({"quant_method": "fp8"}, "fp8", "quantised", 0.303, 0.592),
        (None, "mxfp4", "quantised", 0.453, 0.927),
    ],
)
def test_the_limits_follow_what_is_rounded(
    compare, stock, stored, precision, weights, right, faulty
):
    sides = {"baseline": stock(stored), **plugin(precision=precision)}
    outcome = compare(shift=-right, **sides)
    assert (outcome.status, outcome.document["comparison"]["weights"]) == (0, weights)
    assert ("the cost of that" in " ".join(outcome.err.split())) == (weights == "quantised")
    assert compare(shift=-faulty, **sides).status == 1


def test_weights_that_cannot_be_seen_get_the_strict_limits_and_a_hint(compare, stock):
    for baseline in (stock(metrics=None), stock() | {"model": "/in/a/container"}):
        outcome = compare(baseline=baseline, shift=-0.3, **plugin())
        assert (outcome.status, outcome.document["comparison"]["weights"]) == (1, None)
        assert "pass --weights quantised" in " ".join(outcome.err.split())
    assert compare("--weights=Quantized", shift=-0.3).status == 0
    outcome = compare("--weights=same", baseline=stock(), shift=-0.3, **plugin())
    assert outcome.status == 1 and "The weights are taken to be the same" in outcome.err


def test_a_baseline_records_the_plugin_and_the_report_shows_what_changed(
    bench, standin, prompts, tmp_path
):
    saved, old = tmp_path / "baseline.json", standin(**plugin()).url
    assert bench("accuracy", "--url", old, "--prompts", prompts, "--save", saved).status == 0
    stored, fixture = (json.loads(path.read_text()) for path in (saved, VERSION_2))
    assert (stored["version"], stored["server"]) == (2, fixture["server"] | {"url": old})

    new = standin(**plugin("0.4.0", "triton")).url
    outcome = bench("accuracy", "--url", new, "--baseline-file", VERSION_2, "--json")
    assert outcome.status == 0
    changes = {"plugin_version": ["0.3.0", "0.4.0"], "backend": ["hopper", "triton"]}
    assert outcome.document["changes"] == changes
    assert "version from 0.3.0 to 0.4.0; backend from hopper to" in " ".join(outcome.err.split())


def test_decoding_counts_up_to_the_first_token_that_differs(compare):
    outcome = compare(slip=3, slip_in_batches=True)
    assert outcome.status == 1
    alone, batched = (rows(outcome)[f"decode candidate {kind}"] for kind in ("alone", "batched"))
    assert (alone["agreement"], batched["agreement"], batched["tokens"]) == (1, 3 / 4, 9)
    assert compare("--min-agreement=0.75", slip=3).status == 0


def test_no_common_token_fails_under_any_limits(compare):
    outcome = compare("--min-agreement=0", "--max-drift=100", slip=0)
    assert outcome.status == 1 and rows(outcome)["decode candidate alone"]["mean"] is None


def test_prefill_counts_the_baselines_tokens_that_are_not_the_likeliest(compare):
    outcome = compare(baseline={"slip": 5})
    assert rows(outcome)["prefill candidate alone"]["agreement"] == 1 - 1 / GENERATED_TOKENS


def test_the_baselines_noise_is_shown_but_not_held_against_the_candidate(compare):
    outcome = compare(baseline={"slip": 1, "slip_in_batches": True})
    assert outcome.status == 0
    assert rows(outcome)["decode baseline batched"]["agreement"] == 1 / 2
    assert "own noise is beyond the limits" in " ".join(outcome.err.split())


@pytest.mark.parametrize(
    ("behaviour", "message"),
    [
        ({"shift": None}, "candidate, prompt 1: it gave a log-probability that is NaN"),
        ({"decode_shift": float("nan")}, "it gave a log-probability that is NaN"),
        ({"shift": 10**400, "decode_shift": 0}, "NaN, infinite or missing"),
        ({"omits": "token_ids"}, "lacks token ids or log-probabilities"),
        ({"longest_answer": 5}, "it made 5 of 32 tokens"),
        ({"fails_every": 3}, 'answered 500: {"error": "out of memory"}'),
    ],
)
def test_a_bad_answer_is_an_error_and_not_a_figure(compare, behaviour, message):
    outcome = compare(**behaviour)
    assert (outcome.status, outcome.out) == (1, "")
    assert message in outcome.err


def test_a_saved_baseline_stands_for_its_server(bench, standin, tmp_path):
    saved = tmp_path / "baseline.json"
    outcome = bench("accuracy", "--url", standin().url, "--save", saved, "--json")
    assert (outcome.status, outcome.document["passed"]) == (0, None)
    assert outcome.document["prompts"] == 32  # the built-in ones
    content = saved.read_bytes()
    for shift, status in ((0, 0), (-0.5, 1)):
        url = standin(shift=shift).url
        assert bench("accuracy", "--url", url, "--baseline-file", saved).status == status
    assert "exists; choose another name" in bench("accuracy", "--url", url, "--save", saved).err
    assert saved.read_bytes() == content


def test_the_baseline_is_saved_even_if_the_candidate_fails(compare, tmp_path):
    assert compare("--save", tmp_path / "baseline.json", fails_every=1).status == 1
    assert len(json.loads((tmp_path / "baseline.json").read_text())["cases"]) == 3


def test_a_save_that_fails_leaves_no_file_to_block_the_next(compare, tmp_path, monkeypatch):
    def disk_is_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (folder := tmp_path / "saved").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", disk_is_full)
        assert "(No space left on device); nothing" in compare("--save", folder / "b.json").err
    assert list(folder.iterdir()) == []
    assert compare("--save", folder / "b.json").status == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_baseline_of_version_1_is_still_read(bench, standin, tmp_path, encoding):
    saved = tmp_path / "baseline.json"
    saved.write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    outcome = bench("accuracy", "--url", standin().url, "--baseline-file", saved, "--json")
    means = {name: row["mean"] for name, row in rows(outcome).items()}
    assert means["prefill baseline batched"] == pytest.approx(0.25 / 7)
    assert means["decode candidate alone"] == pytest.approx(0.5 / 4)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "upgrade mxfp4-moe-plugin"),
        ("accuracy baseline", "plans", "is not a saved baseline"),
        ("]}", "]", "is not valid JSON"),
        ('"batched"', '"other"', "is damaged: Object missing required field `batched`"),
        (
            "[-1.5, -1.0]",
            "[-1.5]",
            "lengths do not fit the prompt and the continuation - at `$.cases[0]`",
        ),
        ("-1.5", "NaN", "at `$.cases[0].alone.decode[0]`; save the baseline again"),
    ],
)
def test_a_damaged_baseline_is_refused(bench, standin, tmp_path, old, new, message):
    saved = tmp_path / "baseline.json"
    saved.write_text(VERSION_1.read_text().replace(old, new))
    outcome = bench("accuracy", "--url", standin().url, "--baseline-file", saved)
    assert outcome.status == 1 and message in outcome.err


def test_the_key_is_sent_and_never_shown_or_stored(compare, monkeypatch, tmp_path):
    saved = tmp_path / "baseline.json"
    monkeypatch.setenv("OPENAI_API_KEY", "SECRET\r\n")
    accepted = compare("--save", saved, baseline={"key": "SECRET"}, key="SECRET")
    refused = compare(key="another")
    monkeypatch.setenv("OPENAI_API_KEY", "SECRET\nSECRET")
    malformed = compare()
    assert (accepted.status, refused.status, malformed.status) == (0, 1, 1)
    assert "answered 401" in refused.err and "key in OPENAI_API_KEY" in refused.err
    assert "SECRET" not in f"{accepted}{refused}{malformed}{saved.read_text()}"
