# DeepSeek-R1 with vLLM on one node of 8 H100s.
image: mxfp4-moe-vllm-cuda:local
model: amd/DeepSeek-R1-0528-MXFP4
serveConfig: deepseek-v3-8xh100
args: [--reasoning-parser, deepseek_r1]

secrets:
  hubToken: { name: hub }
  apiKey: { name: api }
