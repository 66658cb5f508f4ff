# The digits on one GPU in each of two pods.
apiVersion: kubetrain.dev/v1alpha1
kind: TrainingJob
metadata:
  name: digits-gpu
spec:
  task: kubetrain.examples.digits:Digits
  strategy: ddp
  replicas: 2
  accelerator: gpu
  devices: 1
  batchSize: 64
  epochs: 20
  output: pvc://runs/digits-gpu
  resources:
    requests: {cpu: "1", memory: 4Gi}
