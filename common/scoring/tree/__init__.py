"""The token tree, and the layers that look back along it."""
