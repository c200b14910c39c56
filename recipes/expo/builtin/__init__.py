"""ExPO's two toy tasks."""
