"""Checkpoints as other tools write them. Names and shapes are known before a tensor is read, and no code is run."""
