"""A mock of the Hugging Face hub, which answers as huggingface_hub expects the real one to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from unittest.mock import patch
from urllib.parse import quote, unquote, urlsplit

from huggingface_hub import close_session, constants

from tests.support import services
from tests.support.http_mock import Answer, ranged, serving

TOKEN = "hf_dummy"
LARGE_BYTES = 1000
"""A file of this size is kept in LFS, and served by another host."""
_PAGE = 3
_TREE = re.compile(r"/api/(?:models/)?(.+?)/(?:tree|revision)/([^/]+)/?(.*)")
_FILE = re.compile(r"/(api/resolve-cache/)?(.+?)/resolve/([^/]+)/(.+)")


def _error(status, code):
    return Answer(status, b'{"error": "no"}', {"X-Error-Code": code})


def _git_hash(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


def _entry(path, data):
    entry = {"type": "file", "path": path, "size": len(data), "oid": _git_hash(data)}
    if len(data) >= LARGE_BYTES:
        lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
        entry |= {"oid": _git_hash(repr(lfs).encode()), "lfs": lfs}
    return entry


class Hub:
    def __init__(self):
        self.requests, self.cdn_requests = [], []
        self.gated = set()
        self.signature = "first"
        """Changing it makes the addresses of large files expire."""
        self.intercept = lambda request: None
        """May answer in the hub's place, or `hang`."""
        self.endpoint = self.cdn = ""
        self.closing = threading.Event()
        self._revisions, self._commits, self._large = {}, {}, {}

    def push(self, repository, files, revision="main"):
        """`repository` is `owner/name` or `datasets/owner/name`. Returns the commit."""
        commit = _git_hash(b"%d" % len(self._commits))
        self._commits[commit] = files
        self._large |= {hashlib.sha256(data).hexdigest(): data for data in files.values()}
        self._revisions.setdefault(repository, {}).update({revision: commit, commit: commit})
        return commit

    def hang(self, _request):
        self.closing.wait()
        raise ConnectionError

    def respond(self, request):
        self.requests.append(request)
        if answer := self.intercept(request):
            return answer
        path = urlsplit(request.target).path
        tree, file = _TREE.fullmatch(path), _FILE.fullmatch(path)
        if not (match := tree or file):
            return Answer(404)
        repository, revision, name = map(unquote, match.groups()[-3:])
        is_known = request.headers.get("Authorization") == f"Bearer {TOKEN}"
        if repository not in self._revisions:
            return _error(404, "RepoNotFound") if is_known else Answer(401)
        if not (commit := self._revisions[repository].get(revision)):
            return _error(404, "RevisionNotFound")
        if tree and path.startswith("/revision/", tree.end(1)):
            siblings = [{"rfilename": name} for name in self._commits[commit]]
            about = {"id": repository, "sha": commit, "siblings": siblings}
            return Answer(200, json.dumps(about).encode())
        if tree:
            return self._tree(request, self._commits[commit], name)
        if repository in self.gated and not is_known:
            return _error(401, "GatedRepo")
        if (data := self._commits[commit].get(name)) is None:
            return _error(404, "EntryNotFound")
        entry, headers = _entry(name, data), {"X-Repo-Commit": commit}
        if file[1]:
            return ranged(request, data, headers | {"ETag": f'"{entry["oid"]}"'})
        oid = entry.get("lfs", entry)["oid"]
        headers["X-Linked-ETag"] = f'"{oid}"'
        if "lfs" in entry:
            signed = f"{self.cdn}/{oid}?signature={self.signature}"
            return Answer(302, b"Found", headers | {"Location": signed, "X-Linked-Size": len(data)})
        cached = f"/api/resolve-cache/{repository}/resolve/{commit}/{quote(name)}"
        return Answer(307, b"Redirecting", headers | {"Location": cached})

    def _tree(self, request, files, folder):
        prefix, entries = f"{folder}/".lstrip("/"), {}
        for path in (path for path in files if path.startswith(prefix)):
            entries[path] = _entry(path, files[path])
            while len(path := path.rpartition("/")[0]) > len(prefix):
                entries[path] = {"type": "directory", "path": path, "size": 0, "oid": "0" * 40}
        if not entries:
            return _error(404, "EntryNotFound")
        recursive = request.query.get("recursive", "false").lower()
        shown = [
            e for p, e in entries.items() if recursive == "true" or "/" not in p[len(prefix) :]
        ]
        start, headers = int(request.query.get("cursor", 0)), {}
        if start + _PAGE < len(shown):
            after = f"{urlsplit(request.target).path}?recursive={recursive}&cursor={start + _PAGE}"
            headers["Link"] = f'<{self.endpoint}{after}>; rel="next"'
        return Answer(200, json.dumps(shown[start : start + _PAGE]).encode(), headers)

    def respond_as_cdn(self, request):
        self.cdn_requests.append(request)
        if answer := self.intercept(request):
            return answer
        if request.query.get("signature") != self.signature:
            return Answer(403)
        return ranged(request, self._large[request.path[1:]], {"ETag": '"not the hash"'})


@contextmanager
def hub(home):
    """A `Hub` that this process and those that it now starts use, with their cache in `home`."""
    mock = Hub()
    with serving(mock.respond) as port, serving(mock.respond_as_cdn) as cdn_port:
        # huggingface_hub tells the hub from its other hosts by their names.
        mock.endpoint, mock.cdn = f"http://127.0.0.1:{port}", f"http://localhost:{cdn_port}"
        variables = {
            **services.LOOPBACK_ONLY,
            "HF_ENDPOINT": mock.endpoint,
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            **dict.fromkeys(["HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE"]),
        }
        settings = {  # the library reads the variables once, when it is imported
            "ENDPOINT": mock.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": mock.endpoint
            + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": f"{home}/hub",
            "HF_TOKEN_PATH": f"{home}/token",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DOWNLOAD_TIMEOUT": 10,
        }
        with services.environment(variables), patch.multiple(constants, **settings):
            close_session()  # it has read the proxy's variables
            try:
                yield mock
            finally:
                close_session()
                mock.closing.set()
