"""Sampling on vLLM servers, over HTTP. The routes and fields are those of vLLM 0.35, which is never imported."""
