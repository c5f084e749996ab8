"""The kinds of layer. Each family has a package here, which holds all that is particular to it."""
