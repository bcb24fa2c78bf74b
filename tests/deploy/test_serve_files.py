"""The memory arithmetic in configs/serve and in the docs, worked out again."""

import pytest
import yaml

from tests.deploy.memory import GIB, RUNNING_REQUESTS, Machine, budget
from tests.deploy.models import MODELS
from tests.deploy.rendering import ROOT, SERVE_FILES

MACHINES = ["8xh100", "4xh200", "8xh200", "4xmi355x", "8xmi355x", "16xh100", "16xh200"]


def fits(model, machine):
    return budget(model, machine).tokens >= model.context


@pytest.mark.parametrize("name", SERVE_FILES)
def test_a_file_shows_the_arithmetic_of_its_own_settings(name):
    model_name, _, machine_name = name.rpartition("-")
    model, machine = MODELS[model_name], Machine.named(machine_name)
    text, found = SERVE_FILES[name].read_text(), budget(model, machine)
    assert found.comment() in text, f"expected:\n{found.comment()}"
    settings = yaml.safe_load(text)
    assert settings["tensor-parallel-size"] == machine.ranks
    assert settings.get("pipeline-parallel-size", 1) == machine.stages
    assert settings["max-model-len"] == model.context <= found.tokens
    assert settings.get("max-num-seqs") == (RUNNING_REQUESTS if found.states else None)
    assert settings.get("kv-cache-dtype") == ("fp8" if "v4" in model_name else None)


def test_there_is_a_file_wherever_a_model_fits_on_the_fewest_nodes():
    expected = {
        f"{name}-{machine.count}x{machine.gpu}"
        for name, model in MODELS.items()
        for machine in map(Machine.named, MACHINES)
        if fits(model, machine)
        if machine.stages == 1 or not fits(model, Machine(machine.ranks, machine.gpu))
    }
    assert set(SERVE_FILES) == expected


def test_the_table_in_the_docs():
    def cell(name, machine_name):
        model, machine = MODELS[name], Machine.named(machine_name)
        found = budget(model, machine)
        weights = f"{(found.experts + found.other_weights) / GIB:.0f} GiB"
        if not fits(model, machine):
            return f"**No** ({weights})"
        has_file = f"{name}-{machine_name}" in SERVE_FILES
        return f"{weights}, {found.tokens / 1e6:.2f}M" if has_file else "One node does"

    rows = [["Machine", *(f"`{name}`" for name in MODELS)], ["---"] * (1 + len(MODELS))]
    rows += [[f"`{machine}`", *(cell(name, machine) for name in MODELS)] for machine in MACHINES]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    assert table in (ROOT / "docs/deployment.md").read_text(), f"expected:\n{table}"


# What transformers counts when it builds each language model from its published config.json.
@pytest.mark.parametrize(
    ("name", "total", "beside_experts"),
    [
        ("deepseek-v3", 671_026_404_352, 17_117_633_536),
        ("deepseek-v4-flash", 284_332_230_231, 7_306_839_639),
        ("kimi-k2.5", 1_026_408_209_408, 11_722_185_728),
    ],
)
def test_the_sizes_add_up_to_the_models_parameters(name, total, beside_experts):
    model = MODELS[name]
    part, shape = sum(model.layers, model.embedding + model.embedding), model.experts
    experts = part.expert_layers * shape.experts * 3 * shape.hidden * shape.intermediate
    assert experts == total - beside_experts
    assert part.split + part.whole == pytest.approx(beside_experts, rel=1e-4)  # less the norms
