"""`Experts` as an `nn.Module`: its state, its device and its copies."""

import copy
import io
import pickle

import pytest
import torch

from mxfp4_moe_plugin import Activation, Experts
from mxfp4_moe_plugin.core.spec import Shape
from mxfp4_moe_plugin.dispatch import module, selection
from mxfp4_moe_plugin.dispatch.verify import VerificationError
from mxfp4_moe_plugin.layouts.hopper import HopperLayout
from mxfp4_moe_plugin.layouts.plain import PlainLayout
from mxfp4_moe_plugin.layouts.shuffled import ShuffledLayout
from tests.samples import TiledBackend, by_name, in_aiters_layout, random_batch, random_weights

SHAPE = Shape(3, 192, 64)  # which both GPU layouts pad
OLD, NEW = (by_name(random_weights(SHAPE, seed)) for seed in (0, 1))
OLD_MAP, NEW_MAP = [0, -1, 1, 2], [2, 1, 0, -1]
CALL = random_batch(5, 2, 4, SHAPE.hidden)[:3]
LAYOUTS = [PlainLayout(), HopperLayout("bf16"), HopperLayout("fp8"), ShuffledLayout()]


@pytest.fixture(autouse=True)
def _with_a_gpus_layout(monkeypatch):
    monkeypatch.setattr(selection, "BACKENDS", {"tiled": TiledBackend} | selection.BACKENDS)
    monkeypatch.setattr(TiledBackend, "layout", ShuffledLayout())
    monkeypatch.setenv("MXFP4_MOE_VERIFY", "off")


def addresses(layer):
    return [buffer.data_ptr() for buffer in layer.buffers()]


def computes_with(layer, state, **options):
    return torch.equal(layer(*CALL), Experts(**state, **options, backend="reference")(*CALL))


def holds(layer, state):
    own = layer.state_dict()
    return own.keys() == state.keys() and all(torch.equal(own[key], state[key]) for key in own)


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.name)
@pytest.mark.parametrize("assign", [False, True])
def test_the_state_is_plain_and_loads_in_place(monkeypatch, layout, assign):
    monkeypatch.setattr(TiledBackend, "layout", layout)
    monkeypatch.setattr(module, "_UNPACKED_AT_A_TIME", 1)
    layer = Experts(**OLD)
    before, saved = addresses(layer), layer.state_dict()
    assert holds(layer, OLD)
    assert layer.load_state_dict(NEW, assign=assign) == ([], [])
    assert addresses(layer) == before and holds(layer, NEW) and computes_with(layer, NEW)
    assert all(map(torch.equal, layer.buffers(), Experts(**NEW).buffers()))  # the padding too
    layer.load_state_dict(saved)
    assert computes_with(layer, OLD)


def test_the_state_of_shuffled_weights_is_plain_too():
    shuffled = in_aiters_layout(random_weights(SHAPE))
    assert holds(Experts(*shuffled.tensors(), layout="aiter"), OLD)


def test_a_parent_saves_and_loads_it_with_its_map():
    first, second = (
        torch.nn.ModuleDict({"moe": Experts(**state, expert_map=ids), "moe2": torch.nn.PReLU()})
        for state, ids in ((OLD, OLD_MAP), (NEW, NEW_MAP))
    )
    state, before = second.state_dict(), addresses(first)
    assert list(state) == [*(f"moe.{name}" for name in (*NEW, "expert_map")), "moe2.weight"]
    first.load_state_dict(state)
    assert addresses(first) == before and computes_with(first.moe, NEW, expert_map=NEW_MAP)
    assert computes_with(first.moe, second.moe.state_dict())


def test_a_state_may_come_in_shards_and_in_torchs_own_dtypes():
    layer = Experts(**OLD)
    for name, tensor in NEW.items():
        dtype = torch.float8_e8m0fnu if "scale" in name else torch.float4_e2m1fn_x2
        result = layer.load_state_dict({name: tensor.view(dtype), "other": tensor}, strict=False)
        assert result == ([key for key in NEW if key != name], ["other"])
    assert holds(layer, NEW)


def test_load_hooks_run():
    def rename(layer, state, *others):
        state["w13"] = state.pop("gate_up")

    layer = Experts(**OLD)
    layer.register_load_state_dict_pre_hook(rename)
    layer.load_state_dict({"gate_up" if key == "w13" else key: NEW[key] for key in NEW})
    assert holds(layer, NEW)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w2_scale": None}, 'Missing key.*"w2_scale"'),
        ({"expert_map": None}, 'Missing key.*"expert_map"'),
        ({"w2_bias": NEW["w2"]}, 'Unexpected key.*"w2_bias"'),
        ({"w2": NEW["w2"][:1]}, r"w2 must have the shape \[3, 192, 32\]"),
        ({"w2": NEW["w2"].bfloat16()}, "w2 must be a tensor of torch.uint8"),
        ({"w2": NEW["w2"].numpy()}, "w2 must be a tensor"),
        ({"w2": NEW["w2"].to("meta")}, "w2 is a meta tensor"),
        ({"w2_scale": NEW["w2_scale"] | 255}, "w2_scale .*NaN"),
        ({"expert_map": torch.tensor([0, 1, 2, 3])}, r"expert_map\[3\] is 3"),
        ({"expert_map": torch.tensor([0, 1, 2])}, "expert_map must have 4 entries"),
        ({"expert_map": torch.tensor(NEW_MAP, device="meta")}, "expert_map is a meta tensor"),
    ],
)
@pytest.mark.parametrize("assign", [False, True])
def test_a_refused_load_changes_nothing(changes, message, assign):
    layer = Experts(**OLD, expert_map=OLD_MAP)
    state = NEW | {"expert_map": torch.tensor(NEW_MAP)} | changes
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({k: v for k, v in state.items() if v is not None}, assign=assign)
    assert computes_with(layer, OLD, expert_map=OLD_MAP)


@pytest.mark.parametrize(
    "cast",
    [
        lambda model: model.half(),
        lambda model: model.to("cpu", torch.bfloat16),
        lambda model: model.type(torch.float16),
        lambda model: model.type(torch.uint8),
        lambda model: model.type(torch.int32),
    ],
)
def test_a_cast_leaves_the_codes_and_the_map_alone(cast):
    layer = Experts(**OLD, expert_map=OLD_MAP)
    before = addresses(layer)
    cast(torch.nn.Sequential(layer))
    assert addresses(layer) == before and computes_with(layer, OLD, expert_map=OLD_MAP)


def test_its_memory_can_be_shared():
    assert all(buffer.is_shared() for buffer in Experts(**OLD).share_memory().buffers())


@pytest.mark.parametrize("assign", [False, True])
def test_to_the_meta_device_and_back(assign):
    layer = Experts(**OLD, expert_map=OLD_MAP).to("meta")
    assert all(tensor.is_meta for tensor in (*layer.buffers(), *layer.state_dict().values()))
    x, ids = torch.ones(5, 192, device="meta"), torch.ones(5, 2, device="meta", dtype=torch.int32)
    assert layer(x, ids.float(), ids).is_meta
    with pytest.raises(ValueError, match="move it to meta"):
        layer(torch.ones(5, 192), torch.ones(5, 2), torch.ones(5, 2, dtype=torch.int32))
    state = NEW | {"expert_map": torch.tensor(NEW_MAP)}
    with pytest.raises(RuntimeError, match="on the meta device; call to_empty"):
        layer.load_state_dict(NEW if assign else state, strict=False, assign=assign)
    with pytest.raises(NotImplementedError, match="meta tensor"):
        layer.to("cpu")
    (layer if assign else layer.to_empty(device="cpu")).load_state_dict(state, assign=assign)
    assert layer.plan(1, 1).backend == "tiled" and computes_with(layer, state)


def test_kernels_are_checked_on_a_new_device_and_a_failure_changes_nothing(monkeypatch):
    layer = Experts(**OLD).to("meta")
    monkeypatch.delenv("MXFP4_MOE_VERIFY")
    monkeypatch.setattr(TiledBackend, "run", lambda self, plan, packed, batch, out: out.zero_())
    with pytest.raises(VerificationError):
        layer.to_empty(device="cpu")
    assert all(buffer.is_meta for buffer in layer.buffers())


def saved_and_loaded(layer, **options):
    torch.save(layer, file := io.BytesIO(), **options)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda layer: pickle.loads(pickle.dumps(layer))]
)
def test_a_copy_has_its_options_and_weights_of_its_own(duplicate):
    options = {"precision": "fp8", "activation": Activation(limit=0.5), "expert_map": OLD_MAP}
    layer = Experts(**OLD, **options).eval()
    first, again = duplicate(torch.nn.Sequential(layer, layer))
    assert first is again and not first.training and computes_with(first, OLD, **options)
    first.load_state_dict(NEW | {"expert_map": torch.tensor(NEW_MAP)})
    assert computes_with(layer, OLD, **options)


def test_a_pickle_opens_on_another_backend(monkeypatch):
    saved = pickle.dumps(Experts(**OLD))
    monkeypatch.setenv("MXFP4_MOE_BACKEND", "reference")
    layer = pickle.loads(saved)
    assert repr(layer) == f"Experts({SHAPE}, precision bf16, backend reference)"
    assert computes_with(layer, OLD)


def test_a_pickle_whose_tensors_are_filled_later_is_refused():
    with pytest.raises(ValueError, match="legacy format"):
        saved_and_loaded(Experts(**OLD), _use_new_zipfile_serialization=False)


def test_weights_that_no_call_would_read_cannot_be_set():
    layer = Experts(**OLD)
    with pytest.raises(ValueError, match=r"w13 is held packed.*use load_state_dict"):
        torch.func.functional_call(layer, NEW, CALL)
    assert computes_with(layer, OLD)
