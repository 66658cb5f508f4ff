"""The built-in extensions. They use of the trainer only what a user's extension can."""
