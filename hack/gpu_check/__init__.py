"""The parts of hack/gpu-check. Each is a function that yields rows, and runs in a process of its own."""
