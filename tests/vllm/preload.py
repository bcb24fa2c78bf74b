"""What the fork server does, once, for every process that runs vLLM on the CPU."""

import gc
import time
from importlib import import_module

_MODULES = (
    "vllm.v1.worker.cpu_worker",  # first: it adapts torch for the others
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.v1.executor.multiproc_executor",
    "vllm.entrypoints.llm",
    "vllm.entrypoints.cli.serve",
    "vllm.model_executor.models.deepseek_v2",
    "transformers.models.deepseek_v3.modeling_deepseek_v3",
    "mxfp4_moe_plugin.vllm.method",
    "pytest",
)
_freeze = gc.freeze


def freeze_survivors():
    """Between tests: what they imported would slow every later engine's collections."""
    gc.collect()
    _freeze()


def _import_all():
    for name in _MODULES:
        import_module(name)
    # These import much more on first use.
    import_module("vllm.model_executor.layers.quantization").get_quantization_config("quark")
    torch = import_module("torch")
    torch.compile(lambda x: x + 1, backend="eager", dynamic=True)(torch.ones(2))


gc.disable()
_import_all()
gc.enable()

# vLLM thaws and collects the heap many times for each engine. Keep the modules out of that.
gc.freeze()
gc.freeze = gc.unfreeze = lambda: None
# It would also import itself anew to inspect each kind of model, lest that start CUDA.
import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda call: call()
# A rank that waits for a message would spin, on a core that the others need.
_messages = import_module("vllm.distributed.device_communicators.shm_broadcast")
_messages.sched_yield = lambda: time.sleep(0.001)
