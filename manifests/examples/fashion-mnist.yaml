# A small CNN on Fashion-MNIST, on two ranks. The images come from Debian's dataset-fashion-mnist if it is installed,
# and are downloaded otherwise; params.folder names a folder that holds them already.
apiVersion: kubetrain.dev/v1alpha1
kind: TrainingJob
metadata:
  name: fashion-mnist
spec:
  task: kubetrain.examples.fashion_mnist:FashionMNIST
  strategy: ddp
  replicas: 2
  batchSize: 128
  epochs: 4
  output: pvc://runs/fashion-mnist
  resources:
    requests: {cpu: 500m, memory: 1Gi}
