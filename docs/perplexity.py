"""What MXFP4 costs a trained model: python docs/perplexity.py ORIGINAL CONVERTED

Prints the perplexity on perplexity.txt of ORIGINAL in transformers, and of a vLLM server for
ORIGINAL quantised at load and for CONVERTED in each precision. Each server also answers a question.
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mxfp4_moe_plugin.tools.demo.target import CPU_TRIAL
from mxfp4_moe_plugin.tools.harness.launch import ONE_HOST, launch

TEXT = Path(__file__).with_suffix(".txt")
QUESTION = "What is the capital of Australia? Answer in one sentence."
FLAGS = (
    *CPU_TRIAL.flags,
    "--quantization=mxfp4_moe",
    "--max-model-len=2048",
    "--max-num-seqs=1",
    f"--kv-cache-memory-bytes={2**28}",
)
START_TIMEOUT_S = 1800


def original_logprobs(model: str, tokens: list[int]) -> torch.Tensor:
    network = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.bfloat16, experts_implementation="eager", use_kernels=False
    )
    ids = torch.tensor(tokens)
    with torch.no_grad():
        logprobs = network(ids[None]).logits[0, :-1].float().log_softmax(-1)
    return logprobs.gather(1, ids[1:, None]).flatten()


def ask_server(model: str, precision: str, tokens: list[int]) -> tuple[torch.Tensor, str]:
    """The log-probability of each token after the first, and the answer to the question."""
    environment = {**ONE_HOST, **CPU_TRIAL.environment, "MXFP4_MOE_PRECISION": precision}
    scoring = {"prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
    chat = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 16, "temperature": 0}
    with (
        tempfile.TemporaryDirectory() as folder,
        launch("vllm", model, FLAGS, environment, Path(folder, "log")) as started,
    ):
        server = started.wait_until_ready(START_TIMEOUT_S)
        if f"precision {precision}," not in server.plans():
            raise server.error(f"the server does not run in {precision}")
        scores = server.request("/v1/completions", scoring)["choices"][0]["prompt_logprobs"]
        answer = server.request("/v1/chat/completions", chat)["choices"][0]["message"]["content"]
    scored = zip(tokens[1:], scores[1:], strict=True)
    return torch.tensor([score[str(token)]["logprob"] for token, score in scored]), answer


def main(original: str, converted: str) -> None:
    tokens = AutoTokenizer.from_pretrained(original).encode(TEXT.read_text())
    baseline = original_logprobs(original, tokens)
    print(f"original: perplexity {(-baseline.mean()).exp():.2f} over {len(baseline)} tokens")

    runs = [("quantised at load", original, "bf16")]
    runs += [("converted", converted, precision) for precision in ("bf16", "fp8", "mxfp4")]
    for name, model, precision in runs:
        logprobs, answer = ask_server(model, precision, tokens)
        losses = baseline - logprobs
        ratio = losses.mean().exp()
        standard_error = ratio * losses.std() / len(losses) ** 0.5
        print(
            f"{name}, {precision}: perplexity {(-logprobs.mean()).exp():.2f} "
            f"({ratio - 1:+.1%} ± {standard_error:.1%}); {answer!r}",
            flush=True,
        )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
