"""What happens in a pod before its agent starts: the runtime, the source and `pip` arrive, and the image is checked."""
