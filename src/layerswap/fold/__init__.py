"""`fold: true` on the user's own model: a layer and the steps that follow it, as one kernel.

A fold is a run of calls with no other code between them, as the members of an `nn.Sequential` are, or these:

    out = self.bn2(out)
    out += identity
    return self.relu(out)

`rewriting.py` copies such a method so that it makes those calls through a `Folder` (`running.py`), and so
that all its other code finds the layer run and sees plain tensors. `hosts.py` chooses on each call between
the copy and the original. `planning.py` traces the same copy to learn which steps each layer will meet.
"""
