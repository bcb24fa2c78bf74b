import pytest
import torch

from mxfp4_moe_plugin.checkpoint.inventory import Inventory
from mxfp4_moe_plugin.checkpoint.reading import open_source
from tests.checkpoint.reading import models
from tests.checkpoint.reading.models import EXPERT

SHARED = "model.layers.0.mlp.shared_experts.up_proj"


def inventory(folder, config, tensors):
    return Inventory.of(open_source(str(models.save(folder / "model", config, tensors))))


@pytest.mark.parametrize("name", models.FORMATS)
def test_a_sound_checkpoint_has_no_fault(tmp_path, name):
    found = inventory(tmp_path, *models.checkpoint(name))
    assert found.faults() == []
    assert [layer.is_served for layer in found.layers] == [True, True]


@pytest.mark.parametrize(
    ("name", "prefix", "fault"),
    [
        ("quark", f"{EXPERT}.weight_scale", f"the checkpoint lacks {EXPERT}.weight_scale"),
        ("fp8", f"{EXPERT}.weight_scale", f"the checkpoint lacks {EXPERT}.weight_scale_inv"),
        ("quark", f"{SHARED}.weight_scale", f"the checkpoint lacks {SHARED}.weight_scale"),
        ("bf16", EXPERT, "lacks the up projection of model.layers.1.mlp.experts.2"),
        ("bf16", "model.layers.1.mlp.experts", "mlp.gate.weight, but none of its experts"),
        ("bf16", "model.layers.1", "has 2 layers, but the checkpoint has no tensor of layer 1"),
        ("bf16", "model.layers", "no tensor is named like a routed expert"),
    ],
)
def test_absent_tensors(tmp_path, name, prefix, fault):
    config, tensors = models.checkpoint(name)
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
    (found,) = inventory(tmp_path, config, kept).faults()
    assert fault in found


@pytest.mark.parametrize(
    ("name", "tensor", "size", "dtype", "fault"),
    [
        ("quark", f"{EXPERT}.weight", (32, 64), torch.uint8, "but config.json implies [64, 64]"),
        ("quark", f"{EXPERT}.weight", (64, 128), torch.bfloat16, "declares it MXFP4"),
        ("quark", f"{EXPERT}.weight_scale", (256, 8), torch.uint8, "implies [64, 4]"),  # shuffled
        ("quark", f"{EXPERT}.weight_scale", (64, 4), torch.float32, "MXFP4 scales are U8 or"),
        ("quark", f"{SHARED}.weight_scale", (64, 8), torch.uint8, "implies [64, 4]"),
        ("fp8", f"{EXPERT}.weight_scale_inv", (64, 1), torch.float32, "implies [1, 1]"),
        ("bf16", f"{EXPERT}.weight", (64, 128), torch.float8_e4m3fn, "declares it unquantised"),
        ("bf16", f"{EXPERT}.bias", (64,), torch.bfloat16, "is an expert's bias"),
    ],
)
def test_wrong_tensors(tmp_path, name, tensor, size, dtype, fault):
    config, tensors = models.checkpoint(name)
    tensors[tensor] = torch.zeros(size, dtype=dtype)
    (found,) = inventory(tmp_path, config, tensors).faults()
    assert found.startswith(tensor) and fault in found


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"n_routed_experts": 3}, "config.json has 3 experts, but the checkpoint has"),
        ({"moe_intermediate_size": 48}, "128 and 48, must be multiples of 32"),
    ],
)
def test_a_config_that_does_not_go_with_the_tensors(tmp_path, change, fault):
    config, tensors = models.checkpoint("bf16")
    assert fault in inventory(tmp_path, config | change, tensors).faults()[0]


def test_a_config_that_excludes_all_experts(tmp_path):
    config, _ = models.checkpoint("quark")
    config["quantization_config"]["exclude"] = ["re:.*"]
    (found,) = inventory(tmp_path, config, models.weights()).faults()
    assert "excludes all routed experts" in found


def test_many_faults_are_counted(tmp_path):
    config, tensors = models.checkpoint("bf16")
    faults = inventory(tmp_path, config | {"hidden_size": 256}, tensors).faults()
    assert len(faults) == 6 and faults[-1] == "and 19 more"
