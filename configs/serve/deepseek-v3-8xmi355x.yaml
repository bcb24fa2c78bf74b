# DeepSeek-V3 and R1 on 8 MI355Xs. It has not run on that machine.
# Set VLLM_ROCM_USE_AITER=1.
#
# GiB on each GPU, by the method of docs/deployment.md:
#   memory            287.0
#   - experts          40.4   58 layers of 256 experts, hidden 7168, intermediate 256
#   - other weights     5.7   counted in bf16
#   - working memory   10.0   an allowance, not measured
#   = KV cache        230.9   3,528,000 tokens of 70,272 bytes
model: amd/DeepSeek-R1-0528-MXFP4
quantization: mxfp4_moe
tensor-parallel-size: 8
max-model-len: 163840
host: 127.0.0.1 # vLLM's default is every interface
