"""What `bench accuracy` reads for right and faulty experts: python docs/accuracy_limits.py MODEL

MODEL is a bf16 Granite MoE. It runs in transformers on the CPU, and its answers to the built-in
prompts go through the gate's own arithmetic. One pass stands for prefill and for decoding, since a
greedy continuation equals the baseline's for as long as it is compared.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mxfp4_moe_plugin import Experts, dequantize, quantize
from mxfp4_moe_plugin.tools.server_bench.answers import GENERATED_TOKENS, Answer, Baseline, Case
from mxfp4_moe_plugin.tools.server_bench.drift import compare
from mxfp4_moe_plugin.tools.server_bench.prompts import BUILT_IN, read_prompts

Layer = torch.nn.Module  # one layer's experts


def swap_two(layer: Layer) -> None:
    for weight in (layer.gate_up_proj, layer.down_proj):
        weight[[0, 1]] = weight[[1, 0]]


def shift_all(layer: Layer) -> None:
    for weight in (layer.gate_up_proj, layer.down_proj):
        weight.copy_(weight.roll(1, 0))


def scale_of_one(layer: Layer) -> None:
    codes, scales = quantize(layer.down_proj[0])
    layer.down_proj[0] = dequantize(codes, torch.full_like(scales, 127))


FAULTS: dict[str, Callable[[Layer], object]] = {
    "Two experts swapped": swap_two,
    "Each expert in its neighbour's place": shift_all,
    "One matrix's scales dropped (read as 1)": scale_of_one,
    "One matrix's scales never loaded (left at 0)": lambda layer: layer.down_proj[0].zero_(),
    "A routed scaling factor of 2.5 dropped": lambda layer: layer.down_proj.div_(2.5),
}


@contextmanager
def planted(fault: Callable[[Layer], object], layers: list[Layer]) -> Iterator[None]:
    saved = [(weight, weight.clone()) for layer in layers for weight in layer.parameters()]
    for layer in layers:
        fault(layer)
    yield
    for weight, right in saved:
        weight.copy_(right)


@contextmanager
def on_the_plugin(precision: str, layers: list[Layer]) -> Iterator[None]:
    for layer in layers:
        tensors = (*quantize(layer.gate_up_proj), *quantize(layer.down_proj))  # without loss
        ours = Experts(*tensors, precision=precision, backend="reference")
        layer.forward = lambda x, ids, weights, ours=ours: ours(x, weights, ids)
    yield
    for layer in layers:
        del layer.forward


def record(model: torch.nn.Module, tokenizer: AutoTokenizer) -> Baseline:
    batch = tokenizer(
        read_prompts(BUILT_IN), padding=True, padding_side="left", return_tensors="pt"
    )
    texts = model.generate(
        **batch, max_new_tokens=GENERATED_TOKENS, do_sample=False, eos_token_id=None
    )
    cases = [
        Case(ids[mask.bool()].tolist(), text[len(ids) :].tolist())
        for ids, mask, text in zip(batch.input_ids, batch.attention_mask, texts, strict=True)
    ]
    own = [
        Answer(case.continuation, answer.prefill[-GENERATED_TOKENS:], answer.prefill, answer.is_top)
        for case, answer in zip(cases, answers(model, cases), strict=True)
    ]
    return Baseline({"model": "", "engine": None}, cases, {"alone": own, "batched": own})


def answers(model: torch.nn.Module, cases: list[Case]) -> list[Answer]:
    texts = [torch.tensor(case.prompt + case.continuation) for case in cases]
    positions = torch.cat([torch.arange(len(text)) for text in texts])  # which keep texts apart
    logits = model(torch.cat(texts)[None], position_ids=positions[None], use_cache=False).logits[0]
    found = []
    for text, own in zip(texts, logits.split([len(text) for text in texts]), strict=True):
        logprobs = own[:-1].float().log_softmax(-1)
        read = logprobs.gather(1, text[1:, None]).flatten()
        best, ids = logprobs[-GENERATED_TOKENS:].max(-1)
        is_top = read[-GENERATED_TOKENS:] >= best
        ids = torch.where(is_top, text[-GENERATED_TOKENS:], ids)
        found.append(Answer(ids.tolist(), best.tolist(), read.tolist(), is_top.tolist()))
    return found


def show(name: str, model: torch.nn.Module, baselines: dict[str, Baseline]) -> None:
    for weights, baseline in baselines.items():
        found = answers(model, baseline.cases)
        drifts = compare(baseline, {"alone": found, "batched": found})
        rows = [each for each in drifts if (each.server, each.batch) == ("candidate", "alone")]
        figures = (f"{row.phase} {row.mean or 0:.3f}, {row.agreement:.1%}" for row in rows)
        print(name, f"against {weights} weights", *figures, sep=" | ", flush=True)


@torch.no_grad()
def main(name: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16, experts_implementation="eager", use_kernels=False
    )
    layers = [layer.block_sparse_moe.experts for layer in model.model.layers]
    baselines = {"the original": record(model, tokenizer)}
    for weight in (weight for layer in layers for weight in layer.parameters()):
        weight.copy_(dequantize(*quantize(weight)))
    baselines["the same"] = record(model, tokenizer)

    for precision in ("bf16", "fp8", "mxfp4"):
        with on_the_plugin(precision, layers):
            show(f"Right, in {precision}", model, baselines)
    with planted(swap_two, layers), on_the_plugin("mxfp4", layers):
        show("Two experts swapped, in every layer, in mxfp4", model, baselines)
    for fault_name, fault in FAULTS.items():
        for where, chosen in (("every", layers), ("the middle", [layers[len(layers) // 2]])):
            with planted(fault, chosen):
                show(f"{fault_name}, in {where} layer", model, baselines)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
