"""Arithmetic written for speed or memory, which gives what the plain layers give."""
