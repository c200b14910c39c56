"""Faster or leaner kernels that give the same results as the stock layers."""
