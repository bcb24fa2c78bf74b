# Kimi-K3 on 8 MI355Xs. It has not run on that machine.
# Set VLLM_ROCM_USE_AITER=1.
#
# GiB on each GPU, by the method of docs/deployment.md:
#   memory            287.0
#   - experts         169.5   92 layers of 896 experts, hidden 3584, intermediate 384
#   - other weights    23.4   counted in bf16
#   - request states   13.4   for 256 requests
#   - working memory   10.0   an allowance, not measured
#   = KV cache         70.7   2,747,000 tokens of 27,648 bytes
model: moonshotai/Kimi-K3
quantization: mxfp4_moe
tensor-parallel-size: 8
max-model-len: 1048576
max-num-seqs: 256
trust-remote-code: true # the tokenizer is code in the checkpoint
host: 127.0.0.1 # vLLM's default is every interface
