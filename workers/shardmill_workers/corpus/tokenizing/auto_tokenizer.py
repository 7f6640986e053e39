"""Asks transformers' `AutoTokenizer` what a folder's files come to, as one `tokenizer.json`.

That happens in a process of its own, without torch or a network: importing transformers takes
longer than tokenizing 50 MB, and a worker would hold its memory. The answer is cached.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import msgspec

from shardmill_workers import __version__
from shardmill_workers.errors import UnsupportedError

_SECONDS = 600
_PROBES = ("Grain, 42 STONES and  a wheel.\n", " na\xefve \u6771\u4eac\t\U0001f600", "")


class Definition(msgspec.Struct):
    tokenizer: msgspec.Raw
    splits_special_tokens: bool
    """The one setting that a `tokenizer.json` cannot hold."""
    eos_token: str | None


def define(name: str, hub_name: str | None, files: Mapping[str, bytes]) -> Definition:
    """`hub_name` counts, since transformers mends some models' configs by their names."""
    versions = __version__, version("transformers"), version("tokenizers")
    digests = sorted((file, hashlib.sha256(data).digest()) for file, data in files.items())
    key = hashlib.sha256(repr((versions, hub_name, digests)).encode()).hexdigest()
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cached = Path(caches, "shardmill", "tokenizers", f"{key}.json")
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(cached.read_bytes(), type=Definition)
    answer = _ask(name, hub_name or "tokenizer", files)
    with suppress(OSError):  # a home folder may be read-only
        cached.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=cached.parent, delete=False) as file:
            file.write(answer)
        os.replace(file.name, cached)
    return msgspec.json.decode(answer, type=Definition)


def _ask(name: str, folder: str, files: Mapping[str, bytes]) -> bytes:
    settings = {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}
    settings["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    with tempfile.TemporaryDirectory(prefix="shardmill-") as scratch:
        Path(scratch, folder).mkdir(parents=True)
        for file, data in files.items():
            Path(scratch, folder, file).write_bytes(data)
        answer = Path(scratch, ".answer")
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", __name__, folder, answer],
                cwd=scratch,
                env=os.environ | settings,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_SECONDS,
                check=False,
            )
            if done.returncode == 0:
                return answer.read_bytes()
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        except subprocess.TimeoutExpired:
            cause = f"no answer in {_SECONDS} s"
    raise UnsupportedError(
        f"AutoTokenizer gives no usable tokenizer for {name} ({cause:.300}); to take a "
        "tokenizer.json as it is, without tokenizer_config.json, name that file"
    )


def _load(folder: str) -> bytes:
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers does without
    import transformers
    from tokenizers import Tokenizer

    configs = [json.loads(path.read_bytes()) for path in Path(folder).glob("*config.json")]
    if any(config.get("tokenizer_class") or config.get("model_type") for config in configs):
        auto = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    else:  # it would refuse to choose a class
        auto = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    if not isinstance(backend := getattr(auto, "backend_tokenizer", None), Tokenizer):
        raise TypeError(f"{type(auto).__name__} does not run on the tokenizers library")
    probes = [*_PROBES, *(f"a{token} {token}b" for token in auto.all_special_tokens[:8])]
    with suppress(AttributeError):
        backend.model.dropout = None
    expected = [auto(text).input_ids for text in probes]
    definition = backend.to_str()
    again = Tokenizer.from_str(definition)
    again.encode_special_tokens = backend.encode_special_tokens
    if [again.encode(text).ids for text in probes] != expected:
        raise TypeError(f"{type(auto).__name__} changes texts or ids in Python")
    if len(backend.get_vocab(with_added_tokens=False).keys() - set(auto.all_special_tokens)) < 2:
        raise ValueError("its vocabulary is missing")  # transformers makes up an empty one
    raw = msgspec.Raw(definition.encode())
    return msgspec.json.encode(Definition(raw, backend.encode_special_tokens, auto.eos_token))


if __name__ == "__main__":
    try:
        Path(sys.argv[2]).write_bytes(_load(sys.argv[1]))
    except Exception as error:
        sys.exit(" ".join(str(error).split()) or type(error).__name__)
