# Kimi-K2.5 on two nodes of 8 H100s. It has not run on that machine.
# Each node also needs --nnodes, --node-rank and --master-addr, and the second --headless.
#
# GiB on each GPU of the fuller node, by the method of docs/deployment.md:
#   memory             79.0
#   - experts          31.5   30 layers of 384 experts, hidden 7168, intermediate 256
#   - other weights     3.2   counted in bf16
#   - working memory   10.0   an allowance, not measured
#   = KV cache         34.4   1,033,000 tokens of 35,712 bytes
model: amd/Kimi-K2.5-MXFP4
quantization: mxfp4_moe
tensor-parallel-size: 8
pipeline-parallel-size: 2
max-model-len: 262144
trust-remote-code: true # the tokenizer is code in the checkpoint
host: 127.0.0.1 # vLLM's default is every interface
