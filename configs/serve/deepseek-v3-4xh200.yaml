# DeepSeek-V3 and R1 on 4 H200s. It has not run on that machine.
#
# GiB on each GPU, by the method of docs/deployment.md:
#   memory            139.0
#   - experts          81.0   58 layers of 256 experts, hidden 7168, intermediate 512
#   - other weights     9.4   counted in bf16
#   - working memory   10.0   an allowance, not measured
#   = KV cache         38.6   590,000 tokens of 70,272 bytes
model: amd/DeepSeek-R1-0528-MXFP4
quantization: mxfp4_moe
tensor-parallel-size: 4
max-model-len: 163840
host: 127.0.0.1 # vLLM's default is every interface
