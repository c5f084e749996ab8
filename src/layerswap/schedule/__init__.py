"""What each kernel computes in which sweep. One schedule serves both kernel back ends."""

from layerswap.schedule.depthwise import DepthwiseSchedule, schedule_depthwise
from layerswap.schedule.sweeps import Pass, Schedule, Sweep, costly_repeats, schedule_lstm, schedule_norm

__all__ = [
    "DepthwiseSchedule",
    "Pass",
    "Schedule",
    "Sweep",
    "costly_repeats",
    "schedule_depthwise",
    "schedule_lstm",
    "schedule_norm",
]
