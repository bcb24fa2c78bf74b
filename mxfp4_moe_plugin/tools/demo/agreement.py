"""Compares an engine's log-probabilities with those that transformers gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from mxfp4_moe_plugin.tools.harness.tiny_model import VOCABULARY

# Of the median error: two to three times what the reference backend gives in a precision (0.006,
# 0.02 and 0.09), but below the 0.3 to 0.4 of wrong experts. The maximum says little:
# rounding sends the odd token to another expert.
TOLERANCES = {"bf16": 0.02, "fp8": 0.06, "mxfp4": 0.2}
GENERATED_TOKENS = 16
_PROMPT_LENGTHS = (48, 23, 9)  # three at once leave a padding row in a graph for four


def prompts() -> list[list[int]]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(VOCABULARY, (n,), generator=generator).tolist() for n in _PROMPT_LENGTHS]


@dataclass(frozen=True)
class Completion:
    """An engine's answer. Sample it: a random model's greedy output is one token, repeated."""

    prompt: list[int]
    generated: list[int]
    logprobs: list[float]  # of every token after the prompt's first


@dataclass(frozen=True)
class Agreement:
    """The median absolute error of the log-probabilities in each phase."""

    prefill: float
    decode: float
    precision: str = "bf16"  # of the experts' inputs

    @property
    def holds(self) -> bool:
        limit = TOLERANCES[self.precision]
        return self.prefill < limit and self.decode < limit

    def __str__(self) -> str:
        return (
            f"median log-probability error {self.prefill:.4f} in prefill and "
            f"{self.decode:.4f} in decode (limit {TOLERANCES[self.precision]} in {self.precision})"
        )


def compare(
    decoded_checkpoint: Path, completions: Sequence[Completion], precision: str = "bf16"
) -> Agreement:
    """Score the same tokens with transformers, in float32 on the CPU."""
    from transformers import AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    # By default transformers may swap layers for kernels from the hub, which are no reference.
    model = AutoModelForCausalLM.from_pretrained(
        decoded_checkpoint, dtype=torch.float32, experts_implementation="eager", use_kernels=False
    )
    prefill, decode = [], []
    for completion in completions:
        tokens = torch.tensor(completion.prompt + completion.generated)
        with torch.no_grad():
            logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1)
        expected = logprobs.gather(1, tokens[1:, None]).flatten()
        errors = (torch.tensor(completion.logprobs) - expected).abs()
        # Prefill also yields the first generated token.
        prefill.append(errors[: len(completion.prompt)])
        decode.append(errors[len(completion.prompt) :])
    return Agreement(
        float(torch.cat(prefill).median()), float(torch.cat(decode).median()), precision
    )
