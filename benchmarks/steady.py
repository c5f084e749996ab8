"""Importing this restarts the script with glibc's allocator keeping what is freed.

Otherwise each large tensor is new memory, and page faults swing the times threefold, the stock layer's too.
"""

import os
import sys

THRESHOLDS = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**32 - 1))

if not THRESHOLDS.keys() <= os.environ.keys():
    os.execve(sys.executable, sys.orig_argv, THRESHOLDS | dict(os.environ))
