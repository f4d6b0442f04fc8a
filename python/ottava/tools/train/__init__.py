"""What `ottava train` runs: a model, its data, the training loop and its checkpoints."""
