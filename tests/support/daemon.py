"""Real `shardmill serve` processes on loopback, for tests and benchmarks."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from shardmill import Client

PATIENCE_SECONDS = 120


def wait_until(condition, what="the condition", seconds=PATIENCE_SECONDS):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


class Daemon:
    """`with Daemon(folder, *flags) as daemon:` serves `folder`, which is its working folder.

    The folder is also its one root, unless the flags name others. State and log are in
    `folder/.shardmill-state`. After `kill` or `stop`, `start` runs it again on the same port.
    `client` is the SDK, and `http` a plain httpx client; both send `token`.
    """

    def __init__(self, folder, *flags, token=None, env=None, module="shardmill", ca_file=None):
        self.folder = Path(folder)
        self.flags = [str(flag) for flag in flags]
        self.token = token
        self.state = self.folder / ".shardmill-state"
        self.port = 0
        self.url = self.client = self.http = self.process = None
        self._env = env or {}
        self._module = module
        self._ca_file = ca_file
        self._log_start = 0

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error):
        if self.process is not None and self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            try:
                self.stop()
            finally:
                self.kill()
        if self.client is not None:
            self.client.close()
            self.http.close()

    @property
    def log(self):
        return (self.state / "log").read_text()

    def launch(self):
        """Start the process, without waiting for it to listen."""
        self.state.mkdir(parents=True, exist_ok=True)
        settings = {"SHARDMILL_PORT": str(self.port), "SHARDMILL_WORKERS": "2"}
        settings |= {"SHARDMILL_TOKEN": self.token} if self.token else {}
        inherited = {k: v for k, v in os.environ.items() if k != "SHARDMILL_TOKEN"}
        path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        with (self.state / "log").open("a") as log:
            self._log_start = len(self.log)
            self.process = subprocess.Popen(
                [sys.executable, "-m", self._module, "serve", *self.flags],
                cwd=self.folder,
                env={**inherited, "PYTHONPATH": os.pathsep.join(path), **settings, **self._env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self

    def start(self):
        return self.launch().wait_until_listening()

    def wait_until_listening(self):
        def address():
            has_ended = self.process.poll() is not None
            found = re.search(r"listening on (https?://\S+:(\d+))", self.log[self._log_start :])
            assert found or not has_ended, f"the daemon did not start:\n{self.log}"
            return found

        found = wait_until(address, "the daemon to listen")
        if self.client is None:
            self.url, self.port = found[1], int(found[2])
            self.client = Client(self.url, self.token or "", ca_file=self._ca_file, timeout=60)
            headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
            self.http = httpx.Client(
                base_url=self.url, headers=headers, timeout=60, trust_env=False
            )
        return self

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        return self.process.wait(PATIENCE_SECONDS)

    def kill(self):
        """`kill -9` the daemon and its workers."""
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def workers(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def run(self, kind, **fields):
        """Submit a job, and return it once it has ended, in whichever state."""
        return self.client.wait(self.client.submit(kind, **fields), PATIENCE_SECONDS)


def metric(daemon, sample):
    """The value of a sample in /metrics, named with its labels; 0 if it is not there yet."""
    lines = (line.rpartition(" ") for line in daemon.http.get("/metrics").text.splitlines())
    return next((float(value) for name, _, value in lines if name == sample), 0)
