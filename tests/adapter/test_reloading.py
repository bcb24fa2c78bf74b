import pytest
import torch
from torch.distributed import HashStore

from mxfp4_moe_plugin.adapter.reloading import ReloadRefusal, ServedCheckpoint, follow_the_first
from mxfp4_moe_plugin.tools.harness.tiny_model import TinyModel, save_checkpoint


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        (None, None, None),
        ("short", None, ReloadRefusal("short")),
        ("short", "shorter", ReloadRefusal("short")),
        (None, "short", ReloadRefusal("short", "other ranks have taken them")),
    ],
)
def test_ranks_never_serve_on_with_weights_of_two_checkpoints(first, second, verdict):
    store = HashStore()
    assert follow_the_first(first, store, 1) == (first and ReloadRefusal(first))
    assert follow_the_first(second, store, 1) == verdict
    assert follow_the_first(None, store, 2) is None


@pytest.mark.slow
def test_a_checkpoint_in_another_layout_is_refused_for_that_alone(tmp_path):
    TinyModel("aiter").write(tmp_path)
    fault = ServedCheckpoint(TinyModel("plain").config()).why_not_reload(str(tmp_path), "auto")
    assert fault.endswith("in the aiter layout, and this server takes MXFP4 in the plain layout")


DENSE = "model.layers.1.self_attn.o_proj.weight"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda old: {DENSE: old.float()}, None),
        (lambda old: {DENSE: old.to(torch.float8_e4m3fn)}, f"{DENSE} is F8_E4M3, not bfloat16"),
        (lambda old: {DENSE: old.short()}, f"{DENSE} is I16, not bfloat16"),
        (lambda old: {f"{DENSE}_g_idx": old.int()}, f"has {DENSE}_g_idx, which the served one"),
    ],
    ids=["wider", "fp8", "integers", "extra"],
)
def test_other_dtypes_and_extra_tensors_show_in_the_headers(tmp_path, change, fault):
    model = TinyModel("plain")
    served = ServedCheckpoint(model.config())
    tensors = dict(served.record(model.tensors().items()))
    save_checkpoint(tmp_path, model.config(), tensors | change(tensors[DENSE]))
    found = served.why_not_reload(str(tmp_path), "auto")
    assert fault in found if fault else found is None
