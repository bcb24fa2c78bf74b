"""One rank of SGLang without its scheduler: the real arguments, loader and model."""

import io
import logging
import os
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from mxfp4_moe_plugin.backends.reference import ReferenceBackend

FUSE = "--enforce-shared-experts-fusion"  # on a GPU, SGLang fuses DeepSeek-V3's unasked


def rank():
    return int(os.environ["TEST_RANK"])


def own_folder(tmp_path):
    return tmp_path / f"rank{rank()}"


def parse(folder, *flags, device="cpu", quantization="mxfp4_moe"):
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    usual = [f"--model-path={folder}", f"--device={device}", "--attention-backend=torch_native"]
    usual += [f"--quantization={quantization}"] if quantization else []
    return prepare_server_args([*usual, *flags])


def start(folder, *flags, device="cpu", **options):
    """What the scheduler does before it loads a model. Returns the model's config."""
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.runtime_context import SpawnRanks, publish

    arguments = parse(folder, *flags, device=device, **options)
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank(), gpu_id=0))
    initialize_moe_config()
    meeting_place = f"file://{os.environ['TEST_MEETING_PLACE']}/store"
    init_distributed_environment(arguments.tp_size, rank(), meeting_place, 0, backend="gloo")
    initialize_model_parallel()
    return ModelConfig.from_server_args(arguments)


def load(folder, *flags, **options):
    return load_model(start(folder, *flags, **options))


def load_model(model_config):
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.model_loader import loader

    with building(model_config) as load_config:
        return loader.get_model_loader(load_config, model_config).load_model(
            model_config=model_config, device_config=DeviceConfig("cpu")
        )


@contextmanager
def building(model_config):
    """Lets SGLang decide whether to fuse the shared expert. Yields the load config."""
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.model_loader.loader import resolve_model_shared_experts
    from sglang.srt.runtime_context import get_model

    load_config = LoadConfig(load_format=get_model().load_format)
    shared_experts = resolve_model_shared_experts(model_config, load_config)
    with get_model().override(shared_experts=shared_experts):
        yield load_config


def keep_weights_in(layout):
    """Has the CPU's backend pack its weights as a GPU's does, for the rest of this process."""
    ReferenceBackend.layout = layout


def update(model, tensors):
    """What SGLang does between `begin_weight_update` and `end_weight_update`."""
    from sglang.srt.model_loader.loader import DefaultModelLoader

    device = next(model.parameters()).device
    DefaultModelLoader.restore_weights_before_loading(model, device)
    with torch.no_grad():
        DefaultModelLoader.load_weights_and_postprocess(model, tensors.items(), device)


@contextmanager
def logged():
    """Yields an object whose `text` is, in the end, all that was logged."""
    log, handler = SimpleNamespace(), logging.StreamHandler(io.StringIO())
    loggers = [logging.getLogger(name) for name in ("sglang", "mxfp4_moe_plugin")]
    for logger in loggers:  # SGLang replaces the root logger's handlers
        logger.addHandler(handler)
    yield log
    log.text = handler.stream.getvalue()
