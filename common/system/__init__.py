"""Low-level utilities: errors, files, seeds, processes and progress."""
