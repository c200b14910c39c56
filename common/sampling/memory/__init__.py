"""What a run needs of a device, worked out without torch."""
