"""The run folder: its logs and checkpoints, and how a run stops, resumes and is shown."""
