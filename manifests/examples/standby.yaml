# Two models take turns on one GPU, and the displaced one keeps its process.
# `make demo EXAMPLE=standby` shows it on a pretend GPU of 8Gi.
apiVersion: roundhouse.dev/v1alpha1
kind: AcceleratorPool
metadata:
  name: shared
spec:
  accelerator: {type: nvidia}
  namespaces: [default]
  capacity: 1
  minResidency: 0s  # so that a swap waits for nothing
  sharing:
    standbyMemory: 8Gi  # host memory on each node for models on standby
---
apiVersion: roundhouse.dev/v1alpha1
kind: InferenceEndpoint
metadata:
  name: writer
spec:
  engine: llamacpp
  model: pvc://models/smollm2-135m-instruct.gguf
  accelerator: {type: nvidia, memory: 5Gi}
  pool: {name: shared}
  options:
    maxModelLen: 512
---
apiVersion: roundhouse.dev/v1alpha1
kind: InferenceEndpoint
metadata:
  name: editor
spec:
  engine: llamacpp
  model: pvc://models/smollm2-135m-instruct.gguf
  accelerator: {type: nvidia, memory: 5Gi}
  pool: {name: shared}
  options:
    maxModelLen: 512
