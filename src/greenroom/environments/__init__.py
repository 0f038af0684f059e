"""Environments and tools: what answers the model between its turns. Importing this loads no torch."""
