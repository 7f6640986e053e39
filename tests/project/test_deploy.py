"""The deployment files, as far as they can be tried without Docker or Kubernetes."""

import json
import os
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from tests.support import postgres, services
from tests.support.checkpoints import source
from tests.support.daemon import Daemon
from tests.support.files import read_tree, upload
from tests.support.jobs import shardmill

DEPLOY = Path(__file__).parents[2] / "deploy"
SECRETS = {
    "SHARDMILL_TOKEN": "a-token",
    "POSTGRES_PASSWORD": postgres.PASSWORD,
    "MINIO_PASSWORD": services.SECRET_KEY,
}


def resolve_compose_file(secrets):
    program = services.require_program("docker-compose")
    command = [program, "--file", DEPLOY / "compose/compose.yaml", "config", "--format", "json"]
    env = {"PATH": os.defpath, **secrets}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_compose_has_no_default_secret():
    for missing in SECRETS:
        done = resolve_compose_file({name: SECRETS[name] for name in SECRETS.keys() - {missing}})
        assert done.returncode
        assert missing in done.stderr


def test_daemons_with_the_compose_files_settings_share_a_queue(minio_url, s3_service, tmp_path):
    defined = json.loads(resolve_compose_file(SECRETS).stdout)["services"]
    assert Path(defined["daemon-1"]["build"]["context"], "Dockerfile").exists()
    s3_service.client().create_bucket(Bucket="shardmill")
    upload(source("z2-plain-dp3"), "s3://shardmill/run")
    with ExitStack() as stack:
        database = stack.enter_context(postgres.postgres())
        database.sql(database.url("postgres"), "CREATE DATABASE shardmill")
        ports = {"postgres:5432": database.port, "minio:9000": s3_service.port}

        def start(name):
            env = defined[name]["environment"] | {"AWS_ACCESS_KEY_ID": services.ACCESS_KEY}
            for address, port in ports.items():
                env = {key: text.replace(address, f"127.0.0.1:{port}") for key, text in env.items()}
            return stack.enter_context(Daemon(tmp_path / name, token="a-token", env=env))

        first, second = start("daemon-1"), start("daemon-2")
        request = {"source": "s3://shardmill/run", "destination": "s3://shardmill/out"}
        assert second.client.wait(first.client.submit("convert", **request)).state == "succeeded"
    assert any(name.endswith("/fp32.pt") for name in read_tree("s3://shardmill/out"))


def test_the_kuberay_job_is_a_valid_command():
    job = yaml.safe_load((DEPLOY / "kuberay/rayjob.yaml").read_text())["spec"]
    program, *arguments = shlex.split(job["entrypoint"])
    assert program == "shardmill"
    # Refused for its address, which is looked at once the flags and the request have passed.
    done = shardmill(*arguments, "--ray-address", "no-port")
    assert (done.returncode, "HOST:PORT" in done.stderr) == (2, True), done.stderr
