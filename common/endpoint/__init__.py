"""OpenAI's APIs as a server speaks them, for agents in training and for `serve`."""
