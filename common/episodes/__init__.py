"""Episodes: multi-turn rollouts with tools, in an environment, or driven by the user's agent."""
