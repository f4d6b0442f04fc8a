"""The FP8 layer, its autograd glue, and delayed scaling."""
