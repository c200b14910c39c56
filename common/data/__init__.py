"""Reading rows, images and the public schemas that several recipes accept."""
