"""`ls.unroll`: a batched step, as its author wrote it, on the recurrence engine.

api ─► cache ─► capture: Dynamo reads the step, and gives a `Captured` graph and its guards
  │      └────► tracing ─► survey (batch axes, noise) ─► joint (autograd's backward) ─► lower ─► a `Step`
  └──► running: the kernel, or else the Python loop
"""
