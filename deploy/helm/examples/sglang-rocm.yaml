# DeepSeek-R1 with SGLang on 4 MI355Xs, from a checkpoint on the node's disk.
image: mxfp4-moe-sglang-rocm:local
engine: sglang
model: /models/DeepSeek-R1-0528-MXFP4
gpu: { vendor: amd, count: 4 }

securityContext:
  capabilities: { add: [SYS_PTRACE] }
  seccompProfile: { type: Unconfined }

secrets:
  apiKey: { name: api }

volumes:
  models:
    source:
      hostPath: { path: /data/models, type: Directory }
