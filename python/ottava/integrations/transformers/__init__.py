"""What ottava knows of transformers. Nothing here imports it."""
