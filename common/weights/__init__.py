"""Finding, loading, checking and quantising models."""
