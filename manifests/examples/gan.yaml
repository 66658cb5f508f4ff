# A GAN on the digits: two objectives, on two worker processes in one pod.
apiVersion: kubetrain.dev/v1alpha1
kind: TrainingJob
metadata:
  name: gan
spec:
  task: kubetrain.examples.gan:GAN
  strategy: ddp
  devices: 2
  batchSize: 128
  epochs: 40
  output: pvc://runs/gan
  resources:
    requests: {cpu: 500m, memory: 1Gi}
