"""ConvRec-R1's `builtin:` sources: the toy tasks, the demo's films, and the paper's Reddit-v2."""
