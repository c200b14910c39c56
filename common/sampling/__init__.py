"""Drawing samples from the policies: the local decoders, vLLM, and the memory that they need."""
