"""The recurrence engine. A `Step` comes from a formula or from `ls.unroll`, and runs on either back end.

step ─► products, saving ─► schedule ─► cpp, triton
"""
