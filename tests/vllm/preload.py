"""What the fork server imports, once, for every process that runs vLLM on the CPU."""

import gc
import importlib

_MODULES = (
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.v1.executor.multiproc_executor",
    "vllm.entrypoints.llm",
    "vllm.entrypoints.cli.serve",
    "vllm.model_executor.layers.quantization.quark.quark",
    "vllm.model_executor.models.deepseek_v2",
    "vllm.models.deepseek_v4.quant_config",
    "torch._dynamo.backends.debugging",
    "transformers.models.deepseek_v3.modeling_deepseek_v3",
    "pytest",
)

gc.disable()
for name in _MODULES:
    importlib.import_module(name)
gc.enable()

# vLLM thaws and collects the heap many times for each engine. Keep the modules out of that.
gc.freeze()
gc.freeze = gc.unfreeze = lambda: None
# It would also import itself anew to inspect each kind of model, lest that start CUDA.
importlib.import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda f: f()
