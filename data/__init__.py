"""Small sets of our own making. README.md lists them, and the public sets that the recipes read."""
