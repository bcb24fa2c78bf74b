"""Lets SGLang's CUDA wheel start without its compiled kernels. Python runs this at start-up."""

import sys
from importlib.machinery import ModuleSpec

# SGLang imports these if it finds them. They would be vLLM's versions, and take seconds.
sys.modules["vllm"] = sys.modules["flashinfer"] = sys.modules["cutlass"] = None


class MissingKernels:
    """Imports `sgl_kernel` as modules whose functions raise, so no result can come from one."""

    def find_spec(self, name, path, target=None):
        is_ours = name.partition(".")[0] == "sgl_kernel" and name != "sgl_kernel.scalar_type"
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def look_up(name):
            if name.startswith("__"):
                raise AttributeError(name)

            def missing(*args, **kwargs):
                raise NotImplementedError(f"the tests have no {module.__name__}.{name}")

            return missing

        module.__getattr__ = look_up


class AbsorbedAttention:
    """SGLang's PyTorch attention serves DeepSeek only in the absorbed form, and does not say so."""

    def find_spec(self, name, path, target=None):
        if name == "sglang.srt.layers.attention.torch_native_backend":
            from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

            absorbed = handlers.AttnForwardMethod.MLA
            handlers.AttentionBackendRegistry.register("torch_native", lambda *args: absorbed)


sys.meta_path = [AbsorbedAttention(), *sys.meta_path, MissingKernels()]
