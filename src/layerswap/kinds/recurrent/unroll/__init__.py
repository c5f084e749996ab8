"""`ls.unroll`: a batched step, as its author wrote it, on the recurrence engine.

api ─► tracing ─► tape (its torch calls), reads (what they depend on), changes (what it must not do)
          └─► joint (autograd's backward) ─► lower ─► a `Step`, and `once`: the work on weights alone
"""
