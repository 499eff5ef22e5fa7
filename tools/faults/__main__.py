"""Put nsbox under load and faults, and check what is left: python tools/faults [PART...]

load       mixed runs, while the caller, the supervisor, the launcher and init are killed
hardships  the same runs with a full disk, a read-only state folder and too few descriptors
steps      each call of the set-up fails in turn
soak       one program mixes threads, forks and asyncio, with cancellations and interrupts

It needs root or delegated cgroups. The exit status is 1 if it found a problem.
"""

import argparse
import json
import os
import signal
import sys
from functools import partial

sys.path[0] = os.path.dirname(os.path.abspath(sys.path[0]))

from faults import arena, parts  # noqa: E402


def positive(text):
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def show(name, report):
    print(f"{name}: {len(report['problems'])} problems")
    for title, figure in report["figures"].items():
        if isinstance(figure, dict):
            figure = ", ".join(f"{count} {what}" for what, count in sorted(figure.items()))
        print(f"  {title}: {figure}")
    for problem in report["problems"][:30]:
        print(f"  PROBLEM {problem!a}")
    sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(
        "tools/faults", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="all of them by default")
    parser.add_argument("--runs", type=positive, default=10_000, help="under load (10000)")
    parser.add_argument("--hard-runs", type=positive, default=400, help="in each hardship (400)")
    parser.add_argument("--operations", type=positive, default=20_000, help="in the soak (20000)")
    parser.add_argument("--at-once", type=positive, default=50, help="runs at a time (50)")
    parser.add_argument("--kill-every", type=positive, default=15, help="runs (15)")
    parser.add_argument("--seed", type=int, default=1, help="of the runs and the faults (1)")
    parser.add_argument("--json", action="store_true", help="print one object for each part")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.PARTS.keys():
        parser.error(f"there is no part {min(unknown)!a}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the arena is removed
    failed = False
    for name in options.parts or parts.PARTS:
        try:
            report = arena.run(partial(parts.PARTS[name], options))
        except arena.ArenaError as error:
            parser.exit(2, f"tools/faults: {error}\n")
        failed |= bool(report["problems"])
        print(json.dumps({"part": name, **report})) if options.json else show(name, report)
    return int(failed)


sys.exit(main())
