"""A state is JSON and boxes of named tensors. Here are its stores, and the rest of an output."""
