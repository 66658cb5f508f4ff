# Two pods learn handwritten digits, on the CPU. It needs a ReadWriteMany claim named `runs`.
# With no cluster: kubetrain run manifests/examples/digits.yaml
apiVersion: kubetrain.dev/v1alpha1
kind: TrainingJob
metadata:
  name: digits
spec:
  task: kubetrain.examples.digits:Digits
  params:
    lr: 0.01
  strategy: ddp
  replicas: 2
  batchSize: 64
  epochs: 20
  output: pvc://runs/digits
  resources:
    requests: {cpu: 250m, memory: 512Mi}
