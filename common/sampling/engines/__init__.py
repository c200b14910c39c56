"""vLLM as the sampler, and the choice between it and the local one."""
