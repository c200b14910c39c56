"""Prompting, sampling from and scoring with a model."""
