"""Finding a final answer in text and deciding whether it is right."""
