"""The operators in plain PyTorch, with the same signatures. They define the right result."""
