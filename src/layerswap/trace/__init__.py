"""From a formula to the IR. The tracer is imported when first needed, since it loads much of torch."""
