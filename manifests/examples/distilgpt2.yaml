# Fine-tunes distilgpt2 on the King James Bible, sharded over two pods. The pods download the model and the text.
# Afterwards, from_pretrained loads the folder `export` of the output.
apiVersion: kubetrain.dev/v1alpha1
kind: TrainingJob
metadata:
  name: distilgpt2
spec:
  task: kubetrain.examples.fine_tune:FineTune
  params:
    model: distilbert/distilgpt2
  pip: [transformers]
  strategy: ddp_fully_sharded
  replicas: 2
  batchSize: 8
  iterations: 100
  gradientClip: {algorithm: norm, value: 1.0}
  output: pvc://runs/distilgpt2
  resources:
    requests: {cpu: 500m, memory: 2Gi}
