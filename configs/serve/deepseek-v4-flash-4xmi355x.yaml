# DeepSeek-V4-Flash on 4 MI355Xs. It has not run on that machine.
# Set VLLM_ROCM_USE_AITER=1.
#
# GiB on each GPU, by the method of docs/deployment.md:
#   memory            287.0
#   - experts          34.3   43 layers of 256 experts, hidden 4096, intermediate 512
#   - other weights     4.6   counted in bf16
#   - request states    3.7   for 256 requests
#   - working memory   10.0   an allowance, not measured
#   = KV cache        234.5   65,393,000 tokens of 3,850 bytes
model: deepseek-ai/DeepSeek-V4-Flash
quantization: mxfp4_moe
tensor-parallel-size: 4
max-model-len: 1048576
max-num-seqs: 256
kv-cache-dtype: fp8
host: 127.0.0.1 # vLLM's default is every interface
