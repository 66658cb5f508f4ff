"""PyTorch training on Kubernetes."""
