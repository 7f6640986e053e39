"""Without a token, a daemon serves its own account alone."""

import os
import socket
import subprocess

import pytest

from shardmill.api.accounts import account_of
from shardmill.api.guard import Policy
from shardmill.api.tokens import Tokens

NOBODY = 65534


@pytest.mark.parametrize(
    ("listening", "dialled"),
    [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")],
)
def test_a_caller_is_told_only_while_it_holds_its_socket(listening, dialled):
    family = socket.AF_INET6 if ":" in listening else socket.AF_INET
    with socket.create_server((listening, 0), family=family) as listener:
        server = listener.getsockname()[:2]
        caller = socket.create_connection((dialled, server[1]))
        accepted, client = listener.accept()
        with caller, accepted:
            assert account_of(client[:2], server) == os.geteuid()
            caller.shutdown(socket.SHUT_WR)
            assert account_of(client[:2], server) == os.geteuid()
            caller.close()
            assert account_of(client[:2], server) is None
        assert account_of(server, (listening, 1)) is None  # a listener is no caller


def test_another_account_and_an_unknown_caller_are_refused(monkeypatch):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as caller,
    ):
        scope = {"method": "GET", "path": "/v1/jobs", "headers": []}
        scope |= {"client": caller.getsockname(), "server": listener.getsockname()}
        policy = Policy(Tokens(), None)
        assert policy.refusal(scope) is None
        assert b"cannot tell" in policy.refusal({**scope, "client": None}).body
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert b"another's" in policy.refusal(scope).body


def test_curl_is_served_only_under_the_daemons_account(daemon, name):
    def curl(path, *flags, **account):
        command = ["curl", "-qs", "--noproxy", "*", "-o", os.devnull, "-w", "%{http_code}", *flags]
        url = f"localhost:{daemon.port}{path}"
        return int(subprocess.check_output([*command, url], cwd="/", **account))

    # No header stands in for the caller's address, for better or worse.
    assert curl("/v1/jobs", "-H", "X-Forwarded-For: 127.0.0.1:1") == 200
    if os.geteuid() == 0:  # only root can be a second account; the test above holds for the rest
        body = f'{{"kind": "scripted", "destination": "{name}"}}'
        posting = ["-H", "Content-Type: application/json", "-d", body]
        for call in (["/v1/jobs"], ["/metrics"], ["/v1/jobs", *posting]):
            assert curl(*call, user=NOBODY) == 403
        assert curl("/healthz", user=NOBODY) == 200
        assert daemon.client.list().jobs == []
