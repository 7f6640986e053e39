"""The `shardmill` command with one task for each tensor, in fixed batches or all at once.

python -m benchmarks.convert_support.in_batches batches|flowing convert SRC DST ...
"""

import sys
from dataclasses import replace

from shardmill.cli.main import main
from shardmill_workers.pipeline.phases import PhaseRunner
from shardmill_workers.transfer import outputs, phases

_run_phase = PhaseRunner.phase


def _one_task_a_file(files, _destination):
    lanes = (outputs.Lane(number, 0, file.size) for number, file in enumerate(files))
    return outputs.Schedule([outputs.Batch([lane], False) for lane in lanes], {})


async def _with_barriers(self, phase):
    """In the model's order, as many at a time as there are workers, as DeepSpeed once did."""
    results = []
    for first in range(0, len(phase.tasks), self.workers):
        tasks = phase.tasks[first : first + self.workers]
        results += await _run_phase(self, replace(phase, tasks=tasks))
    return results


if __name__ == "__main__":
    phases.schedule = _one_task_a_file  # forked workers inherit it
    if sys.argv.pop(1) == "batches":
        PhaseRunner.phase = _with_barriers
    main()
