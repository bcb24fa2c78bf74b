# Kimi-K2.5 on 8 MI355Xs. It has not run on that machine.
# Set VLLM_ROCM_USE_AITER=1.
#
# GiB on each GPU, by the method of docs/deployment.md:
#   memory            287.0
#   - experts          62.8   60 layers of 384 experts, hidden 7168, intermediate 256
#   - other weights     5.4   counted in bf16
#   - working memory   10.0   an allowance, not measured
#   = KV cache        208.9   3,192,000 tokens of 70,272 bytes
model: amd/Kimi-K2.5-MXFP4
quantization: mxfp4_moe
tensor-parallel-size: 8
max-model-len: 262144
trust-remote-code: true # the tokenizer is code in the checkpoint
host: 127.0.0.1 # vLLM's default is every interface
