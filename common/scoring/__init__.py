"""Log-probabilities and their gradients, computed once for each distinct token of a batch."""
