"""A regular package, or a top-level `benchmarks` that another distribution installs would hide it."""
