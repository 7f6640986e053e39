"""A real PostgreSQL server on loopback, and a real PgBouncer before it."""

import glob
import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

from tests.support.daemon import PATIENCE_SECONDS, wait_until
from tests.support.services import MissingServiceError, free_port, require_program

USER, PASSWORD = "shardmill", "not-a-real-password"


def _programs():
    """Debian keeps the server's programs off PATH."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default="")
    if not found:
        raise MissingServiceError("PostgreSQL's initdb is not on PATH")
    return Path(found).resolve().parent


class Postgres:
    def __init__(self, folder):
        self._programs = _programs()
        self._folder = Path(folder)
        self._data = self._folder / "data"
        # The server refuses to run as root.
        self._account = {"user": "nobody", "cwd": folder} if os.geteuid() == 0 else {}
        self._process = None
        self.port = None

    def create(self):
        (password := self._folder / "password").write_text(PASSWORD)
        if self._account:
            for path in (self._folder, password):
                shutil.chown(path, self._account["user"])
        flags = ["--no-sync", "--no-locale", "--encoding=UTF8", "--auth=scram-sha-256"]
        command = [self._programs / "initdb", *flags, "-U", USER, "--pwfile", password, self._data]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._account)

    def start(self):
        self.port = self.port or free_port()
        # Tests stop the server, never the machine, so the page cache is durable enough.
        flags = ["-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-c", "fsync=off"]
        with (self._folder / "log").open("a") as log:
            command = [self._programs / "postgres", "-D", self._data, *flags]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._account)
        wait_until(self._is_ready, "PostgreSQL to start")

    def _is_ready(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        return self._answers(self.url("postgres"))

    def _answers(self, url):
        probe = [self._programs / "pg_isready", "-q", "-d", url]
        return subprocess.run(probe, check=False).returncode == 0

    def stop(self):
        """At once, as in a crash: the next start recovers from the write-ahead log."""
        if self._process is not None and self._process.poll() is None:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait(PATIENCE_SECONDS)

    def url(self, database):
        return f"postgresql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def sql(self, url, text):
        """Run statements with psql, and return the lines of their rows."""
        command = [self._programs / "psql", "-qXAt", "-v", "ON_ERROR_STOP=1", url]
        done = subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True)
        return done.stdout.splitlines()

    def new_database(self):
        name = f"test_{uuid.uuid4().hex[:12]}"
        self.sql(self.url("postgres"), f"CREATE DATABASE {name}")
        return self.url(name)

    @contextmanager
    def pooled(self, url):
        """Gives the URL of the same database through PgBouncer, in transaction mode."""
        program, port = require_program("pgbouncer"), free_port()
        (users := self._folder / "users").write_text(f'"{USER}" "{PASSWORD}"\n')
        (config := self._folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {users}\npool_mode = transaction\n"
            # Few servers, taken in turn, so that a client seldom meets the same one twice.
            "default_pool_size = 3\nmin_pool_size = 3\nserver_round_robin = 1\n"
        )
        url = url.replace(f":{self.port}/", f":{port}/")
        with subprocess.Popen([program, "--quiet", config], **self._account) as process:
            try:
                wait_until(lambda: process.poll() is not None or self._answers(url), "PgBouncer")
                assert process.poll() is None
                yield url
            finally:
                process.kill()


@contextmanager
def postgres():
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(folder)
        try:
            server.create()
            server.start()
            yield server
        finally:
            server.stop()
