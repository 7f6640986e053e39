"""The CPU time of a daemon that holds idle watches, beside that of one that holds none.

python -m benchmarks.watch
"""

import os
import shutil
import sys
import time
from pathlib import Path

import psutil

from benchmarks.harness import markdown_table, scratch_folder
from tests.support.daemon import Daemon, wait_until

WATCHES = 100
CHECKPOINTS = 5
SECONDS = 60
CHECKPOINT = Path(__file__).parents[1] / "tests/data/trainer-z2/checkpoint-3"


def idle_percent(daemon: Daemon) -> float:
    """Of one core, with the workers."""
    processes = [psutil.Process(daemon.process.pid), *daemon.workers()]

    def used() -> float:
        return float(sum(sum(process.cpu_times()[:2]) for process in processes))

    before, start = used(), time.monotonic()
    time.sleep(SECONDS)
    return 100 * (used() - before) / (time.monotonic() - start)


def main() -> None:
    with scratch_folder() as folder, Daemon(folder) as daemon:
        without = idle_percent(daemon)
        first = shutil.copytree(CHECKPOINT, folder / "first")
        for number in range(WATCHES):
            run = folder / f"runs/{number}"
            (run / "logs").mkdir(parents=True)
            for step in range(1, CHECKPOINTS + 1):
                shutil.copytree(first, run / f"checkpoint-{step}", copy_function=os.link)
        for number in range(WATCHES):
            places = {"source": f"runs/{number}", "destination": f"eval/{number}/{{step}}"}
            daemon.client.submit("watch", **places, format="hf", keep=3)

        def have_caught_up() -> bool:
            time.sleep(1)
            watches = daemon.client.list(kind="watch", state="running", limit=WATCHES)
            return [watch.progress.done for watch in watches] == [CHECKPOINTS] * WATCHES

        wait_until(have_caught_up, "every checkpoint to be converted", 900)
        time.sleep(10)  # spare workers end
        watching = idle_percent(daemon)
        if len(daemon.client.list(kind="watch", state="running", limit=WATCHES)) < WATCHES:
            sys.exit("a watch has ended")
    rows = [[0, f"{without:.1f}"], [WATCHES, f"{watching:.1f}"]]
    print(markdown_table(["Idle watches", "% of a core"], rows))
    print(
        f"\nEach run has {CHECKPOINTS} Trainer checkpoints on a local disk, and the default "
        "interval."
    )


if __name__ == "__main__":
    main()
