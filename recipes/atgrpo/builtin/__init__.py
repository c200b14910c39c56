"""AT-GRPO's `builtin:` sources, and its tiny models."""
