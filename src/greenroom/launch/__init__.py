"""Ways to start a run's ranks. Each one ends in `trainer.train`, as torchrun does."""
