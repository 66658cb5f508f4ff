"""Recovery for loops that are not ours: `Session`, and the Trainers of Transformers and Lightning."""
