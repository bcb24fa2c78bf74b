# DeepSeek-V3 and R1 on 8 H100s. It has not run on that machine.
#
# GiB on each GPU, by the method of docs/deployment.md:
#   memory             79.0
#   - experts          40.5   58 layers of 256 experts, hidden 7168, intermediate 256
#   - other weights     5.7   counted in bf16
#   - working memory   10.0   an allowance, not measured
#   = KV cache         22.8   348,000 tokens of 70,272 bytes
model: amd/DeepSeek-R1-0528-MXFP4
quantization: mxfp4_moe
tensor-parallel-size: 8
max-model-len: 163840
host: 127.0.0.1 # vLLM's default is every interface
