"""A real Trainer run, followed on disk and on MinIO at once, through a kill of the daemon."""

import os
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from tests.jobs.test_webhooks import SIGNING, event, receiver
from tests.support.daemon import Daemon, wait_until
from tests.support.files import read_tree, upload, write_tree
from tests.support.services import free_port

STEPS = 6


@contextmanager
def training(folder):
    """Gives a function that lets the run take a step, and waits until that is saved."""
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, Path(__file__).with_name("trainer_run.py"), folder, str(STEPS)]

    def take(step):
        (folder / f"go-{step}").touch()
        wait_until(lambda: (folder / f"true-{step}.pt").exists() or process.poll(), seconds=300)
        assert not process.poll()

    with subprocess.Popen(command, env=os.environ | ranks | place) as process:
        try:
            yield take
        finally:
            process.kill()


def test_every_step_is_converted_once_and_the_last_three_remain(minio_url, tmp_path):
    places, checked = (str(tmp_path), minio_url), set()

    def save(step):
        take(step)
        upload(tmp_path / f"run/checkpoint-{step}", f"{minio_url}/run/checkpoint-{step}")

    def check(step):
        """Its notice has come, and transformers loads the weights that the run had."""
        for number, place in enumerate(places):
            out = f"{place}/eval/step-{step}"
            wait_until(lambda out=out: out in notified(), f"the notice of {out}")
            write_tree(copy := tmp_path / f"loaded-{number}-{step}", read_tree(out))
            loaded = AutoModelForCausalLM.from_pretrained(copy).state_dict()
            torch.testing.assert_close(
                loaded, torch.load(tmp_path / f"true-{step}.pt"), rtol=0, atol=0
            )
            checked.add(out)

    def notified():
        events = {post.headers["webhook-id"]: event(post) for post in list(posts)}.values()
        assert {each["type"] for each in events} <= {"job.succeeded"}
        return Counter(each["data"]["result"]["folder"] for each in events)

    def remaining(place):
        return {name.partition("/")[0] for name in read_tree(f"{place}/eval")}

    with training(tmp_path) as take, receiver() as (url, posts):
        flags = ["--root", tmp_path, "--root", minio_url, "--webhook", url]
        with Daemon(tmp_path, *flags, env=SIGNING) as daemon:
            client, fields = daemon.client, {"format": "hf", "keep": 3, "interval": 0.1}
            watches = [
                client.submit(
                    "watch", source=f"{at}/run", destination=at + "/eval/step-{step}", **fields
                )
                for at in places
            ]
            save(1)
            check(1)
            save(2)
            wait_until(lambda: len(client.list(kind="convert")) > 2, "a job of step 2")
            daemon.kill()
            save(3)
            save(4)
            daemon.start()
            for step in (2, 3, 4):
                check(step)
            for step in (5, 6):
                save(step)
                check(step)
            expected = ["removed"] * 3 + ["converted"] * 3
            for watch in watches:
                wait_until(lambda w=watch: [s.state for s in client.get(w).steps] == expected)
                jobs = client.list(parent=watch.id)
                assert [job.state for job in jobs] == ["succeeded"] * STEPS
                assert client.get(watch).warnings == []
        assert notified() == Counter(checked) and len(checked) == 2 * STEPS
    for place in places:
        assert remaining(place) == {"step-4", "step-5", "step-6"}
    assert len(list(tmp_path.glob("run/checkpoint-*/global_step*/*.pt"))) == 2 * STEPS
