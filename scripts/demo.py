"""Starts the daemon, converts a real DeepSpeed checkpoint over HTTP, and stops the daemon."""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

REPOSITORY = Path(__file__).resolve().parents[1]
SOURCE = REPOSITORY / "tests/data/gpt2-z3-dp2/checkpoint"
START_SECONDS = 60
BAR_WIDTH = 24


@contextmanager
def daemon(output: Path) -> Iterator[httpx.Client]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with (
        tempfile.TemporaryDirectory() as state,
        tempfile.TemporaryFile("w+") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False) as http,
    ):
        flags = ["--port", str(port), "--state-dir", state, "--root", SOURCE, "--root", output]
        command = [sys.executable, "-m", "shardmill", "serve", "--workers", "2", *flags]
        process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            if not wait_until_ready(http, process):
                log.seek(0)
                sys.exit(f"The daemon did not start:\n{log.read()}")
            print(f"The daemon is listening on {http.base_url}")
            yield http
        finally:
            process.terminate()
            process.wait()


def wait_until_ready(http: httpx.Client, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if http.get("/healthz").is_success:
                return True
        time.sleep(0.1)
    return False


def progress_line(job: dict[str, Any]) -> str:
    progress = job["progress"]
    done, total = progress["done"], progress["total"]
    bar = "#" * (BAR_WIDTH * done // total if total else 0)
    return (
        f"  {job['state']:<9} {progress['phase']:<9} [{bar:<{BAR_WIDTH}}] "
        f"{done:,} of {total:,} {progress['unit']}"
    )


def run_job(http: httpx.Client, **request: str) -> dict[str, Any]:
    print(f"\nPOST /v1/jobs {json.dumps(request, indent=2)}")
    response, shown = http.post("/v1/jobs", json=request), None
    while response.is_success:
        job: dict[str, Any] = response.json()
        if (line := progress_line(job)) != shown:
            print(shown := line, flush=True)
        if job["state"] == "succeeded":
            return job
        if job["state"] not in ("queued", "running"):
            sys.exit(f"The job ended as {job['state']}: {job['error']}")
        time.sleep(0.02)
        response = http.get(f"/v1/jobs/{job['id']}")
    sys.exit(f"The daemon answered {response.status_code}: {response.text}")


def main() -> None:
    output = Path(sys.argv[1]).resolve() if sys.argv[1:] else REPOSITORY / "demo-output"
    destination = output / "global_step3_universal"
    shutil.rmtree(destination, ignore_errors=True)
    output.mkdir(parents=True, exist_ok=True)
    print("Converting a tiny GPT-2 that DeepSpeed saved with ZeRO stage 3 on 2 ranks.")
    with daemon(output) as http:
        run_job(
            http,
            kind="convert",
            source=str(SOURCE),
            destination=str(destination),
            format="universal",
        )
    parameters = sum(entry.is_dir() for entry in (destination / "zero").iterdir())
    print(
        f"\nThe daemon has stopped. The universal checkpoint, with {parameters} parameters, is in\n"
        f"  {destination}\n"
        'DeepSpeed resumes from it on any number of ranks, given "checkpoint": '
        '{"load_universal": true}.'
    )


if __name__ == "__main__":
    main()
