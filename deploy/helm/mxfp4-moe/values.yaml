# Required: an image built from deploy/Dockerfile, with its tag or digest.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The engine in that image: vllm or sglang.
engine: vllm

# Required: a hub name, or a folder under /models.
model: ""

# For vLLM, the name of a file of configs/serve, such as deepseek-v3-8xh100. Without one, the model
# is tensor-parallel within a node and pipeline-parallel across nodes.
serveConfig: ""

# More flags for the engine, one word to an item. They override the chart's and the file's.
args: []

# More variables, as NAME: value. They override the chart's.
env: {}

gpu:
  vendor: nvidia # or amd
  count: 8 # on each node

# The nodes that one server spans. More than one needs the LeaderWorkerSet controller.
nodes: 1
replicas: 1

# Secrets that you have made. The chart never sees their values.
secrets:
  hubToken: { name: "", key: token }
  apiKey: { name: "", key: key }

# Whether `mxfp4-moe doctor MODEL` must pass before the engine starts.
preflight: true

# How long the download, the load and compilation may take together.
startupSeconds: 5400

# The chart makes a claim for each volume, unless `source` gives any Kubernetes volume source,
# such as {persistentVolumeClaim: {claimName: weights}} or {hostPath: {path: /data/hub}}.
volumes:
  models: # at /models, which is HF_HOME. The claim outlives `helm uninstall`.
    size: 1000Gi
    storageClass: ""
    accessMode: ReadWriteOnce
    source: {}
  cache: # compiled kernels and graphs, at /cache
    size: 50Gi
    storageClass: ""
    accessMode: ReadWriteOnce
    source: {}

# /dev/shm. What is used of it counts as the pod's memory.
sharedMemory: 16Gi

# Beside the GPUs.
resources:
  requests:
    cpu: 16
    memory: 128Gi

# Any type but ClusterIP exposes the server outside the cluster.
service:
  type: ClusterIP
  port: 8000

nodeSelector: {}
affinity: {}
tolerations:
  - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
  - { key: amd.com/gpu, operator: Exists, effect: NoSchedule }
runtimeClassName: ""
podAnnotations: {}
securityContext: {}
