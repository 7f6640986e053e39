"""A conversion that is resumed skips tasks only if they still stand for the same bytes."""

import asyncio

import pytest

from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.engines.inline import InlineEngine
from shardmill_workers.pipeline.runner import JobControl
from shardmill_workers.transfer import outputs, phases, scheduling
from tests.support.checkpoints import assert_same_bits, read_universal
from tests.support.jobs import in_loop, start, stop, until
from tests.support.synthetic import random_state, write_zero

FINISHED = 3


@pytest.mark.parametrize("is_reordered", [False, True])
@in_loop
async def test_tasks_of_equal_sizes_are_not_taken_for_each_other(
    tmp_path, monkeypatch, is_reordered
):
    state = random_state({f"p{number}": (500,) for number in range(4)})
    tag = write_zero(tmp_path / "tag", state, [["p0", "p1", "p2", "p3"]], 2)
    request = ConvertRequest(source=str(tag), destination=str(tmp_path / "out"))
    run_lanes, begun = phases.run_lanes, []

    def by_size(sign):
        def schedule(files, _source, _destination):
            numbers = sorted(range(len(files)), key=lambda n: (files[n].size, sign * n))
            lanes = (outputs.Lane(number, 0, files[number].size) for number in numbers)
            return scheduling.Schedule([outputs.LaneGroup([lane]) for lane in lanes], {})

        return schedule

    async def only_a_few(*arguments):
        begun.append(None)
        if len(begun) == FINISHED + 1:
            await asyncio.Event().wait()
        return await run_lanes(*arguments)

    monkeypatch.setattr(phases, "run_lanes", only_a_few)
    monkeypatch.setattr(phases, "schedule", by_size(1))
    job = start(request, InlineEngine(1), control := JobControl())
    await until(lambda: len(begun) > FINISHED, job)
    await stop(job, control)

    monkeypatch.setattr(phases, "schedule", by_size(-1 if is_reordered else 1))
    result = await start(request, InlineEngine(1))
    assert result["stats"]["skipped_tasks"] == (0 if is_reordered else FINISHED)
    assert_same_bits(read_universal(tmp_path / "out"), state)
