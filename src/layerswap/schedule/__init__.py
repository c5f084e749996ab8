"""What each kernel computes in which sweep. One schedule serves both kernel back ends."""

from layerswap.schedule.sweeps import Pass, Schedule, Sweep, instructions, is_costly, plan_pass, schedule

__all__ = ["Pass", "Schedule", "Sweep", "instructions", "is_costly", "plan_pass", "schedule"]
