# A small GPT on the King James Bible, sharded over two pods. The text comes from Debian's bible-kjv if it is
# installed, and is downloaded otherwise. Where pods cannot download, mount a text file and name it in params.text:
#   bible -l9999 gen1:1-rev22:21 > kjv.txt
apiVersion: kubetrain.dev/v1alpha1
kind: TrainingJob
metadata:
  name: gpt
spec:
  task: kubetrain.examples.gpt:GPT
  params:
    layers: 4
    width: 128
  strategy: ddp_fully_sharded
  replicas: 2
  batchSize: 32
  iterations: 1000
  gradientClip: {algorithm: norm, value: 1.0}
  validation: {trigger: 250 iterations, batchSize: 128}
  checkpoint: {trigger: 1 minute, keep: 2}
  output: pvc://runs/gpt
  resources:
    requests: {cpu: 250m, memory: 1Gi}
