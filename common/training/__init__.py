"""The stages of a run, and the rollout → credit → loss loop."""
