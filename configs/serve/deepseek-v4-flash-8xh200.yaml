# DeepSeek-V4-Flash on 8 H200s. It has not run on that machine.
#
# GiB on each GPU, by the method of docs/deployment.md:
#   memory            139.0
#   - experts          17.2   43 layers of 256 experts, hidden 4096, intermediate 256
#   - other weights     3.1   counted in bf16
#   - request states    3.7   for 256 requests
#   - working memory   10.0   an allowance, not measured
#   = KV cache        105.1   29,304,000 tokens of 3,850 bytes
model: deepseek-ai/DeepSeek-V4-Flash
quantization: mxfp4_moe
tensor-parallel-size: 8
max-model-len: 1048576
max-num-seqs: 256
kv-cache-dtype: fp8
host: 127.0.0.1 # vLLM's default is every interface
