"""A run's state over time: where it goes on from, when it is whole, and who gets it. Nothing here knows a Trainer."""
