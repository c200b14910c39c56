"""Estimates of a run's memory on one device, computed without torch."""
