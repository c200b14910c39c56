"""TriMPI's built-in data: ClevrPolicy (`trees`, `scenes`), GTAPolicy (`gta`), the demo and the tiny model."""
