"""Random models and uses of them, with the set `fast` against the stock model, in float64.

python -m benchmarks.fold_programs 2000            seeds 0 to 1999, of which every 20th is compiled too
python -m benchmarks.fold_programs 1 --first 17    prints that program, and its error in full
"""

import argparse
import sys
import traceback
import warnings
from collections import Counter

from tests.fold import programs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--length", type=int, default=16, help="the actions of each program")
    parser.add_argument("--compile-every", type=int, default=20)
    options, totals = parser.parse_args(), Counter(differ=0)
    warnings.simplefilter("ignore")
    for seed in range(options.first, options.first + options.count):
        compiles = seed % options.compile_every == 0
        if options.count == 1:
            print(programs.source(seed))
        try:
            totals.update(programs.run(seed, options.length, compiles), programs=1)
        except Exception as error:
            totals["differ"] += 1
            lines = traceback.format_exception(error, limit=None if options.count == 1 else 0)
            print("".join(lines), flush=True)
    print(", ".join(f"{name}: {count:,}" for name, count in totals.items()))
    return totals["differ"] > 0


if __name__ == "__main__":
    sys.exit(main())
