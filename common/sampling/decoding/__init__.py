"""The local sampler."""
