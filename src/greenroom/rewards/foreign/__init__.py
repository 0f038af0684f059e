"""Other people's code: finding it, and running it under a time limit. Nothing here knows what a reward is."""
