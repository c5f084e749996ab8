"""`fold: true` on the user's own model: a layer and the steps that follow it, as one kernel.

The user's `forward` stays the one that runs. Within it a folded layer computes nothing, and returns a
`Pending` tensor. The steps that the plan expects extend it, and the last of them runs the kernel. Anything
else that touches it gets the value that it stands for.
"""
