# DeepSeek-V3 and R1 on 4 MI355Xs. It has not run on that machine.
# Set VLLM_ROCM_USE_AITER=1.
#
# GiB on each GPU, by the method of docs/deployment.md:
#   memory            287.0
#   - experts          80.9   58 layers of 256 experts, hidden 7168, intermediate 512
#   - other weights     9.4   counted in bf16
#   - working memory   10.0   an allowance, not measured
#   = KV cache        186.7   2,853,000 tokens of 70,272 bytes
model: amd/DeepSeek-R1-0528-MXFP4
quantization: mxfp4_moe
tensor-parallel-size: 4
max-model-len: 163840
host: 127.0.0.1 # vLLM's default is every interface
