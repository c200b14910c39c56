"""Everything that two recipes share. Nothing here imports a recipe."""
