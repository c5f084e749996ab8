"""What each kernel computes in which sweep. One schedule serves both kernel back ends."""

from layerswap.schedule.sweeps import Pass, Schedule, Sweep, costly_repeats, instructions, plan_pass, schedule

__all__ = ["Pass", "Schedule", "Sweep", "costly_repeats", "instructions", "plan_pass", "schedule"]
