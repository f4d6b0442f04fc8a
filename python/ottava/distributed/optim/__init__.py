"""The optimizer across ranks: its norm, gradients in fp16, and states that fit any mesh."""
