"""Benchmarks and the generator of the results page. They run from a checkout and are not installed."""
