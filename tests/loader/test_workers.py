"""Workers, and the processes and devices around a loader."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

from shardmill import ShardmillError
from shardmill.loader import TokenLoader
from tests.loader.support import LENGTH, first_numbers, is_running, numbers, workers_of
from tests.support.daemon import wait_until

SIZE = 3000


def take_until_it_raises(loader, message):
    drawn = []
    with pytest.raises(ShardmillError, match=message):
        for _ in range(1000):
            drawn += numbers(loader, 1)
    return drawn


def test_a_dead_worker_raises_and_the_loader_can_go_on(data):
    with TokenLoader(data, LENGTH, 2 * SIZE, micro_batch_size=SIZE, num_workers=2) as loader:
        drawn, workers = numbers(loader, 1), workers_of()
        workers[1].kill()
        drawn += take_until_it_raises(loader, rf"pid {workers[1].pid}\) was killed by signal 9")
        assert not any(map(is_running, workers))
        drawn += numbers(loader, 3)
    assert drawn == first_numbers(data, len(drawn))


@pytest.mark.parametrize("size", [64, 9000])
def test_prefetching_never_overwrites_what_the_trainer_holds(data, size):
    count = 60_000 // size
    with TokenLoader(data, LENGTH, size, num_workers=1) as loader:
        kept = []
        for _ in range(count):
            kept.append(next(loader)["input_ids"][:, 0].numpy())
            time.sleep(0.3 / count)  # a slow trainer lets the worker run as far ahead as it can
    assert (np.concatenate(kept) // LENGTH).tolist() == first_numbers(data, count * size)


def test_a_silent_worker_times_out(data):
    with iter(TokenLoader(data, LENGTH, SIZE, num_workers=1, timeout=0.2)) as loader:
        wait_until(workers_of)
        workers_of()[0].suspend()
        take_until_it_raises(loader, r"no batch in 0\.2 s")
    assert not workers_of()


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_file_that_is_cut_while_training_raises(data, num_workers):
    with TokenLoader(data, LENGTH, SIZE, num_workers=num_workers) as loader:
        next(loader)
        os.truncate(f"{data}.bin", 400)
        take_until_it_raises(loader, r"d\.bin changed while the loader was reading it")


def test_nothing_outlives_a_loader_that_is_closed_or_dropped(data, tmp_path):
    def held():
        threads = [t.name for t in threading.enumerate() if t.name.startswith("shardmill-")]
        return sorted(threads), len(workers_of())

    before, options = held(), {"num_workers": 2, "checkpoint_interval": 1}
    loaders = [TokenLoader(data, LENGTH, 2, checkpoint_dir=tmp_path / n, **options) for n in "ab"]
    assert numbers(loaders[0], 2) == numbers(loaders[1], 2)
    wait_until(lambda: held()[1] == before[1] + 4)
    loaders[0].close()
    del loaders[1]
    assert held() == before
    with pytest.raises(ValueError, match="closed"):
        next(loaders[0])
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(loaders[0])


# No `if __name__ == "__main__"`: the workers must not run it again.
TRAINER = """
import os, sys
from shardmill.loader import TokenLoader

_, data, folder = sys.argv
loader = TokenLoader(data, 4, 2, num_workers=2, checkpoint_dir=folder, checkpoint_interval=5)
next(loader)
if os.fork() == 0:
    try:
        next(loader)
    except ValueError as error:
        print(error, flush=True)
    sys.exit()
os.wait()
for _ in range(9):
    next(loader)
print("ready", flush=True)
if input() == "next":
    next(loader)  # its save is still under way as Python exits
else:
    sys.exit(143)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "saved", "status"), [("next", 10, 0), ("stop", 5, 143), ("kill", 5, -9)]
)
def test_workers_end_with_the_trainer(data, tmp_path, end, saved, status):
    folder = tmp_path / "states"
    command = [sys.executable, "-c", TRAINER, data, folder]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as trainer, ExitStack() as stack:
        stack.callback(trainer.kill)
        assert "would repeat its batches" in trainer.stdout.readline()
        assert trainer.stdout.readline() == "ready\n"
        workers = workers_of(trainer.pid)
        assert len(workers) == 2
        assert "libtorch" not in Path(f"/proc/{workers[0].pid}/maps").read_text()
        wait_until((folder / "step-000000005.json").exists)
        if end == "kill":
            trainer.send_signal(signal.SIGKILL)
        errors = trainer.communicate(end, timeout=60)[1]
    assert trainer.returncode == status, errors
    assert errors.startswith("Step 10 is not saved") if end == "stop" else errors == ""
    wait_until(lambda: not any(map(is_running, workers)))
    assert TokenLoader(data, LENGTH, 2, checkpoint_dir=folder, checkpoint_interval=5).step == saved


def test_a_process_group_gives_the_rank(data):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=3, world_size=4, store=FakeStore())
    try:
        with pytest.raises(ValueError, match="one of 4 processes"):
            TokenLoader(data, LENGTH, 8)
        ours, theirs = map(torch.distributed.new_group, ([1, 3], [0, 2]))
        assert first_numbers(data, 8, process_group=ours) == first_numbers(
            data, 8, rank=1, world_size=2
        )
        with pytest.raises(ValueError, match="not a member"):
            TokenLoader(data, LENGTH, 8, process_group=theirs)
    finally:
        torch.distributed.destroy_process_group()


def test_pinning_happens_off_the_training_thread_with_a_pretended_gpu(data, monkeypatch):
    devices, pinned = {}, {}

    def pin(tensor):
        copy = tensor.clone()
        pinned[copy] = devices.get(threading.current_thread())
        return copy

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(
        torch.cuda, "set_device", lambda n: devices.update({threading.current_thread(): n})
    )
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    with TokenLoader(data, LENGTH, SIZE, num_workers=1) as loader:
        assert [pinned[tensor] for tensor in next(loader).values()] == [3, 3, 3]
    assert threading.current_thread() not in devices
    assert next(TokenLoader(data, LENGTH, 2, pin_memory=False))["labels"] not in pinned
