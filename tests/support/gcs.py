"""A mock of Google Cloud Storage's XML API, as far as shardmill uses it.

The emulators serve the JSON API. This follows Google's reference: generations and their
preconditions, uploads in parts of at least 5 MiB, pages, and decompressive transcoding.
"""

import gzip
import hashlib
import itertools
import threading
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import formatdate
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from tests.support.http_mock import Answer, ranged, serving

_PAGE = 25
_LEAST_PART_BYTES = 5 << 20
_generations = itertools.count(1_700_000_000_000_000)


def _xml(root, content, status=200, headers=None):
    return Answer(status, f"<{root}>{content}</{root}>".encode(), headers or {})


def _fields(**fields):
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())


def error(status, code):
    return _xml("Error", _fields(Code=code, Message="No."), status)


def _md5(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


@dataclass
class Stored:
    data: bytes
    encoding: str = "identity"
    metadata: dict = field(default_factory=dict)
    generation: int = field(default_factory=_generations.__next__)
    written: float = field(default_factory=time.time)

    def __post_init__(self):
        self.e_tag = _md5(self.data)

    def headers(self):
        return {
            "ETag": self.e_tag,
            "Last-Modified": formatdate(self.written, usegmt=True),
            "x-goog-generation": self.generation,
            "x-goog-stored-content-encoding": self.encoding,
            "x-goog-stored-content-length": len(self.data),
            **self.metadata,
        }


@dataclass
class _Upload:
    path: str
    metadata: dict
    parts: dict = field(default_factory=dict)


class Gcs:
    def __init__(self):
        self.port, self._lock = 0, threading.Lock()
        self.reset()

    def reset(self):
        self.buckets, self.uploads = {}, {}
        self.token = None
        """What every request must bear, if anything."""
        self.largest_copy = float("inf")

    def variables(self, port=None):
        return {"GOOGLE_BASE_URL": f"http://127.0.0.1:{port or self.port}"}

    def new_bucket(self):
        self.buckets[name := f"test-{uuid.uuid4().hex[:12]}"] = {}
        return f"gs://{name}"

    def respond(self, request):
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return error(401, "AuthenticationRequired")
        bucket, _, key = request.path[1:].partition("/")
        with self._lock:
            if (objects := self.buckets.get(bucket)) is None:
                return error(404, "NoSuchBucket")
            if not key and "uploads" in request.query:
                return self._list_uploads(bucket, request.query.get("prefix", ""))
            if not key:
                return _list(objects, request.query)
            if request.method in ("PUT", "POST") and "Content-Length" not in request.headers:
                return error(411, "MissingContentLength")
            if request.query.keys() & {"uploads", "uploadId"}:
                return self._upload(request, objects, key)
            if request.method == "PUT":
                return self._put(request, objects, key)
            if key not in objects:
                return error(404, "NoSuchKey")
            if request.method == "DELETE":
                del objects[key]
                return Answer(204)
            return _get(request, objects[key])

    def _put(self, request, objects, key):
        generation = objects[key].generation if key in objects else 0
        if int(request.headers.get("x-goog-if-generation-match", generation)) != generation:
            return error(412, "PreconditionFailed")
        data = request.body
        if source := request.headers["x-goog-copy-source"]:
            bucket, _, name = unquote(source).lstrip("/").partition("/")
            if name not in self.buckets[bucket]:
                return error(404, "NoSuchKey")
            if len(data := self.buckets[bucket][name].data) > self.largest_copy:
                return error(413, "EntityTooLarge")
        objects[key] = Stored(data)
        return Answer(200, b"", objects[key].headers())

    def _list_uploads(self, bucket, prefix):
        listed = (
            f"<Upload>{_fields(Key=upload.path[len(bucket) + 2 :], UploadId=name)}</Upload>"
            for name, upload in self.uploads.items()
            if upload.path.startswith(f"/{bucket}/{prefix}")
        )
        return _xml("ListMultipartUploadsResult", "".join(listed))

    def _upload(self, request, objects, key):
        if "uploads" in request.query:
            metadata = {n: v for n, v in request.headers.items() if n.startswith("x-goog-meta-")}
            self.uploads[upload := uuid.uuid4().hex] = _Upload(request.path, metadata)
            return _xml("InitiateMultipartUploadResult", _fields(Key=key, UploadId=upload))
        if (begun := self.uploads.get(upload := request.query["uploadId"])) is None:
            return error(404, "NoSuchUpload")
        parts = begun.parts
        if request.method == "PUT":
            parts[request.query["partNumber"]] = part = Stored(request.body)
            return Answer(200, b"", {"ETag": part.e_tag})
        if request.method == "DELETE":
            del self.uploads[upload]
            return Answer(204)
        named = ElementTree.fromstring(request.body)
        chosen = [parts[part.findtext("{*}PartNumber")] for part in named]
        if [part.e_tag for part in chosen] != [part.findtext("{*}ETag") for part in named]:
            return error(400, "InvalidPart")
        if any(len(part.data) < _LEAST_PART_BYTES for part in chosen[:-1]):
            return error(400, "EntityTooSmall")
        del self.uploads[upload]
        objects[key] = whole = Stored(
            b"".join(part.data for part in chosen), metadata=begun.metadata
        )
        content = _fields(Key=key, ETag=whole.e_tag)
        return _xml("CompleteMultipartUploadResult", content, headers=whole.headers())


def _get(request, stored):
    headers = stored.headers()
    if request.headers.get("If-Match", stored.e_tag) != stored.e_tag:
        return error(412, "PreconditionFailed")
    if stored.encoding == "gzip" and "gzip" not in request.headers.get("Accept-Encoding", ""):
        return Answer(200, gzip.decompress(stored.data), headers | {"Transfer-Encoding": "chunked"})
    return ranged(request, stored.data, headers)


def _list(objects, query):
    prefix, delimiter, entries = query.get("prefix", ""), query.get("delimiter"), {}
    for key in (key for key in objects if key.startswith(prefix)):
        if delimiter and (end := key.find(delimiter, len(prefix))) >= 0:
            folder = key[: end + 1]
            entries[folder] = f"<CommonPrefixes>{_fields(Prefix=folder)}</CommonPrefixes>"
            continue
        stored = objects[key]
        written = datetime.fromtimestamp(stored.written, UTC).isoformat(timespec="milliseconds")
        fields = _fields(Key=key, LastModified=written, ETag=stored.e_tag, Size=len(stored.data))
        entries[key] = f"<Contents>{fields}</Contents>"
    after = bytes.fromhex(query.get("continuation-token", "")).decode()
    names = sorted(name for name in entries if name > after)
    page = sorted(entries[name] for name in names[:_PAGE])
    if len(names) > _PAGE:
        page.append(_fields(NextContinuationToken=names[_PAGE - 1].encode().hex()))
    return _xml("ListBucketResult", "".join(page))


@contextmanager
def gcs():
    mock = Gcs()
    with serving(mock.respond) as mock.port:
        yield mock
