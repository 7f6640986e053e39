"""A small HTTP server on loopback, for the mocks of services."""

import http.client
import re
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


@dataclass
class Request:
    method: str
    target: str
    """The path and query, as they were sent."""
    headers: Message
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))


@dataclass
class Answer:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    """With a Transfer-Encoding, the body goes as one chunk and has no Content-Length."""


def ranged(request, data, headers):
    """Answer a GET or HEAD of `data`, with the part that it asks for."""
    if not (match := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
        return Answer(200, data, headers)
    start, last = int(match[1]), min(int(match[2] or len(data)), len(data) - 1)
    if start > last:
        return Answer(416)
    span = {"Content-Range": f"bytes {start}-{last}/{len(data)}"}
    return Answer(206, data[start : last + 1], headers | span)


def forward(request, port):
    """What the service on another loopback port answers. A signature stays valid."""
    target = urlsplit(request.target)._replace(scheme="", netloc="").geturl()
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(request.method, target, request.body or None, dict(request.headers))
        answer = connection.getresponse()
        headers = {name.title(): value for name, value in answer.getheaders()}
        for name in ("Connection", "Transfer-Encoding"):
            headers.pop(name, None)
        return Answer(answer.status, answer.read(), headers)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def _answer(self):
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            raise ConnectionError("the request broke off")
        answer = self.server.respond(Request(self.command, self.path, self.headers, body))
        body, headers = answer.body, answer.headers
        if "Transfer-Encoding" in headers:
            body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        else:
            headers = {"Content-Length": len(body)} | headers
        self.send_response_only(answer.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _answer


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def serving(respond, tls=None):
    """Yield the port of a server that answers each `Request` with `respond`'s `Answer`."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.respond = respond
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
            thread.join()
