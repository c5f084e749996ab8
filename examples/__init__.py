"""A regular package, or a top-level `examples` that another distribution installs would hide it."""
