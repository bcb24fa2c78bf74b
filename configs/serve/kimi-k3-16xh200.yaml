# Kimi-K3 on two nodes of 8 H200s. It has not run on that machine.
# Each node also needs --nnodes, --node-rank and --master-addr, and the second --headless.
#
# GiB on each GPU of the fuller node, by the method of docs/deployment.md:
#   memory            139.0
#   - experts          84.4   46 layers of 896 experts, hidden 3584, intermediate 384
#   - other weights    11.9   counted in bf16
#   - request states    6.4   for 256 requests
#   - working memory   10.0   an allowance, not measured
#   = KV cache         26.3   1,885,000 tokens of 14,976 bytes
model: moonshotai/Kimi-K3
quantization: mxfp4_moe
tensor-parallel-size: 8
pipeline-parallel-size: 2
max-model-len: 1048576
max-num-seqs: 256
trust-remote-code: true # the tokenizer is code in the checkpoint
host: 127.0.0.1 # vLLM's default is every interface
