"""The contract between job files, the operator, the agent and the trainer. Standard library only."""
