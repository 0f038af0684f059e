"""Kernels in C for fp32 on the CPU, built at start-up. Greenroom works without them."""
