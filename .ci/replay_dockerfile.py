"""Replays the Dockerfile without a Docker engine, then converts a checkpoint in the result.

The image's folders are moved below a temporary one, and this machine's Python stands in for the
base image. Run as root, it starts the daemon under a user id that has no account.
"""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[1]
IMAGE_FOLDERS = re.compile(r"(?<![\w/.])/(?=(?:opt|src|data|var/lib)\b)")
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
ANY_USER = {"user": 54321, "group": 54321, "extra_groups": []} if os.geteuid() == 0 else {}


def instructions(dockerfile: str) -> Iterator[tuple[str, str]]:
    lines = (line for line in dockerfile.splitlines() if not line.lstrip().startswith("#"))
    for line in "\n".join(lines).replace("\\\n", " ").splitlines():
        if line.strip():
            name, arguments = line.split(maxsplit=1)
            yield name, arguments


class Image:
    def __init__(self, folder: Path) -> None:
        self.root = folder / "root"
        self.base = folder / "base"
        self.base.mkdir()
        # The system's interpreter, unlike one in a home folder, is open to every user.
        python = shutil.which("python3", path=SYSTEM_PATH) if ANY_USER else sys.executable
        (self.base / "python").symlink_to(os.path.realpath(python or sys.executable))
        self.stage = ""
        self.env: dict[str, str] = {}
        self.build_arguments: dict[str, str] = {}
        self.workdir = self.root
        self.settings: dict[str, str] = {}

    def apply(self, name: str, arguments: str) -> None:
        arguments = IMAGE_FOLDERS.sub(f"{self.root}/", arguments)
        if name == "FROM":
            self._begin_stage(arguments)
        elif name in ("ARG", "ENV"):
            for pair in shlex.split(arguments):
                key, value = pair.split("=", 1)
                value = re.sub(r"\$(\w+)", lambda match: self.env[match[1]], value)
                (self.env if name == "ENV" else self.build_arguments)[key] = value
        elif name == "WORKDIR":
            self.workdir /= arguments
            self.workdir.mkdir(parents=True, exist_ok=True)
        elif name == "COPY":
            self._copy(*shlex.split(arguments))
        elif name == "RUN":
            # This machine's own variables tell pip where its packages are.
            env = {**os.environ, **self.build_arguments, **self.env}
            subprocess.run(["sh", "-c", arguments], cwd=self.workdir, env=env, check=True)
        elif name in ("USER", "VOLUME", "EXPOSE", "HEALTHCHECK", "ENTRYPOINT", "CMD"):
            self.settings[name] = arguments
        else:
            sys.exit(f"cannot replay {name}")

    def _begin_stage(self, arguments: str) -> None:
        if self.stage:
            self.root.rename(self.root.with_name(self.stage))
        self.stage = arguments.split()[-1]
        self.root.mkdir()
        self.env, self.build_arguments = {"PATH": f"{self.base}:{SYSTEM_PATH}"}, {}
        self.workdir = self.root

    def _copy(self, *words: str) -> None:
        *sources, target = words
        if sources[0].startswith("--from="):
            stage = self.root.with_name(sources.pop(0).removeprefix("--from="))
            for source in sources:
                Path(target).parent.mkdir(parents=True, exist_ok=True)
                (stage / Path(source).relative_to(self.root)).rename(target)
            return
        allowed = (REPOSITORY / ".dockerignore").read_text().split()
        for source in sources:
            if f"!{source}" not in allowed:
                sys.exit(f".dockerignore keeps {source} out of the build")
            if (REPOSITORY / source).is_dir():
                ignore = shutil.ignore_patterns("__pycache__", "*.egg-info")
                shutil.copytree(REPOSITORY / source, self.workdir / target, ignore=ignore)
            else:
                shutil.copy(REPOSITORY / source, self.workdir / target)

    def start(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        return subprocess.Popen(command, cwd=self.workdir, env=self.env, **ANY_USER, **options)

    def is_healthy(self) -> bool:
        check = self.settings["HEALTHCHECK"].split(" CMD ", 1)[1]
        return self.start(["sh", "-c", check], stderr=subprocess.DEVNULL).wait() == 0


def require(condition: object, failure: str) -> None:
    if not condition:
        sys.exit(f"Dockerfile: {failure}")


def run_container(image: Image) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    image.env.update(SHARDMILL_HOST="127.0.0.1", SHARDMILL_PORT=str(port))
    image.env.update(SHARDMILL_TOKEN=os.urandom(16).hex())
    shutil.copytree(REPOSITORY / "tests/data/gpt2-z3-dp2/checkpoint", image.workdir / "in")
    entrypoint = json.loads(image.settings["ENTRYPOINT"])
    require(not image.is_healthy(), "the health check passes without a daemon")
    daemon = image.start(entrypoint + json.loads(image.settings["CMD"]))
    try:
        deadline = time.monotonic() + 120
        while not image.is_healthy():
            require(daemon.poll() is None and time.monotonic() < deadline, "never became healthy")
            time.sleep(0.5)
        convert = [*entrypoint, "convert", "in", "out", "--server", f"http://127.0.0.1:{port}"]
        require(image.start(convert).wait() == 0, "the conversion failed")
    finally:
        daemon.terminate()
        daemon.wait(30)
    require(any(image.workdir.glob("out/zero/*/fp32.pt")), "the conversion wrote nothing")
    require(any(Path(image.settings["VOLUME"]).iterdir()), "no state is on the volume")


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        os.umask(0o022)
        image = Image(Path(folder))
        for name, arguments in instructions((REPOSITORY / "Dockerfile").read_text()):
            image.apply(name, arguments)
        run_container(image)
    print("Dockerfile: installed, started, passed its health check and converted a checkpoint")


if __name__ == "__main__":
    main()
