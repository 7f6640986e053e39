"""Every kind of job on two worker nodes, from MinIO to MinIO, against the process pool."""

import asyncio
import json
import os
import random
import subprocess
import sys
import threading
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import get_args

import pytest

from shardmill_workers.analysis.request import AnalyzeRequest
from shardmill_workers.checkpoint.requests import (
    ConvertRequest,
    InspectRequest,
    VerifyRequest,
)
from shardmill_workers.corpus.request import MergeRequest, PreprocessRequest
from shardmill_workers.engines.process import ProcessEngine
from shardmill_workers.engines.ray_engine import RayEngine
from shardmill_workers.errors import ShardmillError
from shardmill_workers.kinds import AnyRequest
from shardmill_workers.pipeline.runner import JobControl, run_job
from tests.ray.cluster import ray_cluster
from tests.ray.isolation import REPOSITORY
from tests.support import services
from tests.support.daemon import Daemon, wait_until
from tests.support.datasets import random_sequences, write_dataset
from tests.support.files import read_tree, upload
from tests.support.proxy import proxy

CHECKPOINT = REPOSITORY / "tests/data/gpt2-z3-dp2/checkpoint"
SOURCE = "{inputs}/checkpoint"
CORPUS = {"source": "{inputs}/corpus.jsonl", "tokenizer": "{inputs}/tokenizer.json"}
REQUESTS = {
    **{
        form: ConvertRequest(source=SOURCE, destination="{out}/tag", format=form, dp=dp)
        for form, dp in (("universal", None), ("zero", 3), ("dcp", None), ("verl", 2))
    },
    "torch": ConvertRequest(source=SOURCE, destination="{out}/tag", format="torch"),
    "from dcp": ConvertRequest(
        source="{inputs}/titan", destination="{out}/tag", format="safetensors"
    ),
    **{
        f"megatron to {form}": ConvertRequest(
            source="{inputs}/megatron", destination="{out}/tag", format=form
        )
        for form in ("hf", "megatron")
    },
    "inspect": InspectRequest(source=SOURCE, tensors=True),
    "verify": VerifyRequest(source=SOURCE),
    "preprocess": PreprocessRequest(**CORPUS, destination="{out}/corpus"),
    "shuffle": PreprocessRequest(**CORPUS, destination="{out}/corpus", shuffle=True),
    "merge": MergeRequest(source="{inputs}/tokens", destination="{out}/merged"),
    "analyze": AnalyzeRequest(source="{inputs}/tokens/first", destination="{out}/analysis"),
}


@dataclass
class Node:
    """A worker node, which reaches the store through a proxy of its own."""

    process: object
    line: object


class Site:
    def __init__(self, stack, inputs):
        self._stack = stack
        self.s3 = stack.enter_context(services.s3())
        stack.enter_context(services.environment(self.s3.variables()))
        self.inputs = upload(inputs, self.s3.new_bucket())
        self.cluster = stack.enter_context(ray_cluster())
        self.nodes = [self.add_node(), self.add_node()]
        self.wait = stack.enter_context(asyncio.Runner()).run
        self.pool = self._start(ProcessEngine(2))
        self.ray = self._start(RayEngine(None, self.cluster.address))

    def _start(self, engine):
        self.wait(engine.__aenter__())
        self._stack.callback(lambda: self.wait(engine.__aexit__(None, None, None)))
        return engine

    def add_node(self):
        line = self._stack.enter_context(proxy(self.s3.port))
        return Node(self.cluster.add_node(**self.s3.variables(line.port)), line)

    def run(self, name, engine):
        """Return a job's result and files, less what depends on where and when it ran."""
        out, request = self.s3.new_bucket(), REQUESTS[name]
        fields = {
            field: value.format(inputs=self.inputs, out=out)
            for field, value in vars(request).items()
            if isinstance(value, str)
        }
        result = self.wait(run_job(replace(request, **fields), engine, JobControl()))
        files = read_tree(out)
        assert not self.s3.unfinished_uploads(out)
        return {key: result[key] for key in result.keys() - {"stats"}}, files, out


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers

    inputs = tmp_path_factory.mktemp("inputs")
    upload(CHECKPOINT, inputs / "checkpoint")
    upload(REPOSITORY / "tests/data/frameworks/titan-llama-dp2/checkpoint", inputs / "titan")
    upload(
        REPOSITORY / "tests/data/frameworks/megatron-0.13-llama-dp2-tp2/checkpoint",
        inputs / "megatron",
    )
    words, chance = [f"word{number}" for number in range(500)], random.Random(1)
    with open(inputs / "corpus.jsonl", "w") as corpus:
        for _ in range(2500):
            text = " ".join(chance.choices(words, k=chance.randint(1, 100)))
            print(json.dumps({"text": text}), file=corpus)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(inputs / "tokenizer.json"))
    for seed, name in enumerate(["first", "second"]):
        write_dataset(inputs / "tokens" / name, random_sequences(2000, seed=seed))
    with ExitStack() as stack:
        yield Site(stack, inputs)


def assert_same_as_on_the_pool(site, name):
    expected, expected_files, expected_out = site.run(name, site.pool)
    result, files, out = site.run(name, site.ray)
    assert files == expected_files
    assert bool(files) == (REQUESTS[name].output_location() is not None)
    assert json.loads(json.dumps(result).replace(out, expected_out)) == json.loads(
        json.dumps(expected)
    )


def test_every_kind_of_job_is_covered():
    assert {type(request) for request in REQUESTS.values()} == set(get_args(AnyRequest))


@pytest.mark.parametrize("name", REQUESTS)
def test_output_is_byte_identical(site, name):
    assert_same_as_on_the_pool(site, name)


def test_both_nodes_read_and_write_the_store_themselves(site):
    for node in site.nodes:
        node.line.requests.clear()
    site.run("preprocess", site.ray)
    for node in site.nodes:
        assert {"GET", "PUT"} <= {line.split()[0] for line in node.line.requests}


@pytest.mark.parametrize("name", ["universal", "preprocess", "analyze"])
def test_a_job_ends_right_when_a_node_is_killed_as_it_writes(site, name):
    killed, first = [], threading.Lock()

    def kill_at_first_write(node):
        def script(request_line):
            if request_line.startswith("PUT") and first.acquire(blocking=False):
                site.cluster.kill(node.process)
                killed.append(node)

        return script

    for node in site.nodes:
        node.line.behaviour.script = kill_at_first_write(node)
    assert_same_as_on_the_pool(site, name)
    (victim,) = killed
    site.nodes = [node for node in site.nodes if node is not victim] + [site.add_node()]


def test_the_daemon_runs_and_cancels_jobs_on_the_cluster(site, tmp_path):
    _, expected, _ = site.run("universal", site.pool)
    out, source = site.s3.new_bucket(), SOURCE.format(inputs=site.inputs)
    flags = ["--engine", "ray", "--ray-address", site.cluster.address]
    with Daemon(tmp_path, *flags, "--root", site.inputs, "--root", out) as daemon:
        for node in site.nodes:
            node.line.faults.clear()
            node.line.behaviour.script = lambda line: "stall" if line.startswith("PUT") else None
        job = daemon.client.submit("convert", source=source, destination=f"{out}/tag")
        wait_until(lambda: any(node.line.faults for node in site.nodes), "a node to write")
        daemon.client.cancel(job)
        assert daemon.client.wait(job).state == "cancelled"
        assert not read_tree(out)
        for node in site.nodes:
            node.line.behaviour.script = None
        assert daemon.client.wait(daemon.client.retry(job)).state == "succeeded"
        assert read_tree(out) == expected


def test_a_folder_that_the_nodes_do_not_share_is_refused(site, tmp_path):
    """The command alone sees a file system mounted there; the nodes see the folder beneath it."""
    script = f"""
        mount -t tmpfs none "$0"
        "$@" {CHECKPOINT} "$0/out"; echo "status $?"; ls -A "$0"
    """
    convert = [sys.executable, "-m", "shardmill", "convert", "--engine", "ray"]
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, tmp_path, *convert],
        env={**os.environ, "RAY_ADDRESS": site.cluster.address},
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout == "status 1\n", done.stderr
    assert f"cannot see {tmp_path}" in done.stderr
    assert "a file system that all nodes mount" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_store_that_the_nodes_do_not_share_is_refused(site):
    with services.s3() as other, services.environment(other.variables()):
        out = site.s3.new_bucket()
        other.client().create_bucket(Bucket=out.removeprefix("s3://"))
        request = ConvertRequest(source=str(CHECKPOINT), destination=f"{out}/tag")
        with pytest.raises(ShardmillError, match=f"cannot see {out}.*same endpoint"):
            site.wait(run_job(request, site.ray, JobControl()))
        assert not read_tree(out)
    assert not read_tree(out)
