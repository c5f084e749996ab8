"""Jobs whose results are saved as they come, so that a later run does only what is left."""

import json
from time import monotonic

from layerswap.backends.cache import write

HANG = 400  # seconds after which a job has failed


class Ledger:
    """`about` describes the machine and the code. Results from another are not mixed in."""

    def __init__(self, workers, output, about, seconds, resume=None):
        self.workers, self.output, self.about, self.end = workers, output, about, monotonic() + seconds
        self.done, self.failed, self.left = {}, {}, {}  # each by stage, then by job
        self.idle_stages = []  # those that had to time something, and did not
        if resume or output.exists():
            earlier = json.loads((resume or output).read_bytes())
            if earlier["about"] != about:
                differ = ", ".join(key for key in about if earlier["about"].get(key) != about[key])
                raise SystemExit(
                    f"{resume or output} was measured with another {differ}; give --output a new name"
                )
            self.done = earlier["done"]
        self.save()

    def save(self):
        results = {"about": self.about, "done": self.done, "failed": self.failed, "left": self.left}
        write(self.output, json.dumps(results, indent=1).encode())

    def pending(self, stage, names):
        return [name for name in names if name not in self.done.get(stage, ())]

    def run(self, stage, jobs, count, share=1.0, keep=True):
        """The names of the `jobs` that succeed within `share` of the time that is left."""
        names, succeeded = self.pending(stage, jobs), []
        seconds = share * (self.end - monotonic())
        outcomes = self.workers.run(
            [jobs[name] for name in names], count=count, seconds=seconds, timeout=HANG
        )
        for at, status, value in outcomes if names else ():
            if status == "done":
                succeeded.append(names[at])
                self.left.get(stage, {}).pop(names[at], None)
            if status != "skipped":
                print(f"{stage}: {names[at]}: {status}", flush=True)
            if keep or status != "done":
                table = {"done": self.done, "failed": self.failed, "skipped": self.left}[status]
                table.setdefault(stage, {})[names[at]] = value
                self.save()
        return succeeded

    def compile_and_time(self, stage, compilers, timers, count, share):
        """Many processes compile at once, and then one alone times what they have finished.

        A run on a fresh machine has an empty cache, so compiling never counts as done.
        """
        names = self.pending(stage, timers)
        if not names or monotonic() >= self.end:
            self.left |= {stage: dict.fromkeys(names, "out of time")} if names else {}
            return
        ready = self.run(f"compiling for {stage}", {n: compilers[n] for n in names}, count, share, False)
        if not self.run(stage, {name: timers[name] for name in names if name in ready}, 1):
            self.idle_stages.append(stage)

    def problems(self):
        """What makes this run a failure. Work that is left for the next run does not."""
        lines = [
            f"{stage}: {name} failed: {why}"
            for stage, jobs in self.failed.items()
            for name, why in jobs.items()
        ]
        lines += [f"{stage}: nothing was timed" for stage in self.idle_stages]
        return lines or ([] if self.done else ["nothing was checked or timed"])
