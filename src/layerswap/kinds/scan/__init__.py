"""State-space layers and delta rules: modules whose `forward` calls one of the published scan functions."""
