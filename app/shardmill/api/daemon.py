"""Starts a daemon's parts, serves until a signal comes, and stops them in order."""

import asyncio
import gc
import os
import resource
import signal
import socket
import ssl
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress

import uvicorn

from shardmill.api.app import create_app
from shardmill.api.guard import Policy, host_name, is_loopback
from shardmill.api.settings import Settings
from shardmill.api.tokens import Tokens
from shardmill.jobs.confinement import Confinement
from shardmill.jobs.database import Database
from shardmill.jobs.leases import Leases
from shardmill.jobs.logs import configure_logs, log
from shardmill.jobs.long_polls import LongPolls
from shardmill.jobs.metrics import Metrics
from shardmill.jobs.outbox import Outbox
from shardmill.jobs.postgres import postgres_database
from shardmill.jobs.scheduler import Scheduler
from shardmill.jobs.secrets import keep_secret
from shardmill.jobs.service import JobService
from shardmill.jobs.sqlite import sqlite_database
from shardmill.jobs.state_folder import hold_state_folder, state_files
from shardmill.jobs.store import JobStore
from shardmill.jobs.submission import KINDS
from shardmill.jobs.watches import Watches
from shardmill.jobs.webhooks import Webhook
from shardmill_workers import __version__
from shardmill_workers.concurrency import cancel_and_wait
from shardmill_workers.engines import create_engine
from shardmill_workers.errors import ShardmillError, UsageError
from shardmill_workers.sizes import parse_size
from shardmill_workers.watch.request import WatchRequest

_OPEN_FILES = 65_536
_WORKER_NICENESS = 10  # workers fill every core, and answers must not queue behind them


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn would wait for long polls, and then die of the signal before jobs are put back.
        yield


def serve(settings: Settings) -> None:
    _Daemon(settings).serve()


class _Daemon:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tokens = Tokens(settings.token, settings.read_token, settings.token_file)
        self._most_body_bytes = parse_size(settings.max_body_size, "--max-body-size")
        state = () if settings.database_url else state_files(settings.state_dir)
        secret_files = [*filter(None, (settings.token_file, settings.tls_key or settings.tls_cert))]
        own_files = filter(None, (*state, settings.tls_cert))
        self._confinement = Confinement(settings.root or [os.getcwd()], own_files, secret_files)
        self._webhooks = [Webhook(url, settings.webhook_secret) for url in set(settings.webhook)]
        self._on_signal: Callable[[], object] = lambda: None
        _check_tls(settings)
        for name in settings.allowed_host:
            if host_name(name) is None:
                raise UsageError(f"--allowed-host takes a name such as mill.example: {name!r}")

    def serve(self) -> None:
        settings = self._settings
        as_json = settings.log_format == "json"
        keep_secret(self._tokens.secrets)
        configure_logs(settings.log_level, as_json, settings.access_log)
        _allow_many_connections()
        with ExitStack() as held, suppress(asyncio.CancelledError):
            listener = held.enter_context(self._listen())
            if settings.database_url:
                database = postgres_database(settings.database_url)
            else:
                database = sqlite_database(
                    held.enter_context(hold_state_folder(settings.state_dir))
                )
            asyncio.run(self._run(listener, database))
        log.info("stopped")

    def _listen(self) -> socket.socket:
        host, port = self._settings.host.strip("[]"), self._settings.port
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, kind, protocol, _, address = min(found, key=lambda each: each[0])  # IPv4 first
            if not self._tokens and not is_loopback(str(address[0])):
                raise UsageError(
                    f"--host {host} would let other machines read and write with this daemon's "
                    "rights; set a token with SHARDMILL_TOKEN, --token or --token-file"
                )
            bound = socket.create_server(address[:2], family=family)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or str(error)
            raise ShardmillError(
                f"cannot listen on {host}:{port}: {cause.partition(' (')[0]}; "
                "choose another --host or --port"
            ) from None
        # asyncio turns Nagle's delay off only on sockets that name their protocol.
        return socket.socket(family, kind, protocol, bound.detach())

    async def _run(self, listener: socket.socket, database: Database) -> None:
        settings = self._settings
        if main := asyncio.current_task():
            self._on_signal = main.cancel
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, lambda: self._on_signal())
        host, port = listener.getsockname()[:2]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        async with AsyncExitStack() as parts:
            engine = create_engine(
                settings.engine, settings.workers, settings.ray_address, niceness=_WORKER_NICENESS
            )
            await parts.enter_async_context(engine)
            await parts.enter_async_context(database)
            # Holding this address proves that an earlier daemon of the same name is gone.
            owner = f"{socket.gethostname()}/{address}"
            outbox = Outbox(database, (webhook.name for webhook in self._webhooks))
            leases, watch_leases = (
                Leases(database, outbox, owner, settings.lease_seconds, kinds)
                for kinds in (list(KINDS.keys() - {WatchRequest.kind}), [WatchRequest.kind])
            )
            polls, metrics = LongPolls(settings.max_polls), Metrics()
            roots = self._confinement.scope
            scheduler = Scheduler(leases, engine, roots, settings.max_running, polls, metrics)
            store = JobStore(database, outbox, settings.max_queued)
            service = JobService(store, scheduler, self._confinement, polls, metrics)
            server = self._server(service, is_loopback(host))

            await outbox.hasten()
            await scheduler.start()
            stopping = asyncio.Event()
            self._on_signal = stopping.set
            chores = [asyncio.create_task(service.answer_polls_forever())]
            chores += [asyncio.create_task(each.deliver_forever(outbox)) for each in self._webhooks]
            if settings.keep_days:
                chores += [asyncio.create_task(service.expire_forever(settings.keep_days * 86_400))]
            parts.push_async_callback(cancel_and_wait, chores)
            watches = Watches(watch_leases, service, engine, roots)
            watching = [asyncio.create_task(watches.keep_forever())]
            serving = asyncio.create_task(server.serve([listener]))
            serving.add_done_callback(lambda _: stopping.set())
            # A full collection over all that was imported would stall requests for 100 ms.
            gc.freeze()
            # A request passes the interpreter's lock between threads several times.
            sys.setswitchinterval(0.001)
            log.info("jobs are kept in %s, and may use %s", database.name, ", ".join(roots))
            self._warn_of_exposure(is_loopback(host))
            url = f"{'https' if settings.tls_cert else 'http'}://{address}"
            log.info("shardmill %s, %d workers, listening on %s", __version__, engine.workers, url)

            await stopping.wait()
            log.info("stopping; running jobs will resume at the next start")
            service.stop_waiting()
            server.should_exit = True
            await asyncio.gather(cancel_and_wait(watching), scheduler.stop())
            await serving

    def _warn_of_exposure(self, on_loopback: bool) -> None:
        settings = self._settings
        if not on_loopback and not settings.tls_cert:
            log.warning("tokens cross the network in the clear; use --tls-cert or a TLS proxy")
        for secret in filter(None, (settings.token_file, settings.tls_key)):
            if os.stat(secret).st_mode & stat.S_IROTH:
                log.warning("every account may read %s; give it mode 600", secret)
            if self._confinement.holds(secret):
                log.warning("%s is under a root, where a job may come across it; move it", secret)

    def _server(self, service: JobService, on_loopback: bool) -> _Server:
        settings = self._settings
        # On a network the token keeps strangers out, whatever name they know the daemon by.
        checks_host = on_loopback or settings.allowed_host
        hosts = [*settings.allowed_host, settings.host] if checks_host else None
        config = uvicorn.Config(
            create_app(service, Policy(self._tokens, hosts), self._most_body_bytes),
            lifespan="off",
            http="h11",  # httptools would take headers of any size
            ws="none",
            # Without tokens the caller is told by its address, which no header may replace.
            proxy_headers=bool(self._tokens),
            log_config=None,
            server_header=False,
            timeout_keep_alive=75,  # longer than that of common proxies
            timeout_graceful_shutdown=2,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        config.load()
        return _Server(config)


def _check_tls(settings: Settings) -> None:
    if settings.tls_cert is None:
        if settings.tls_key is not None:
            raise UsageError("--tls-key goes with --tls-cert")
        return
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password=lambda: "")
    except OSError as error:
        raise UsageError(
            f"cannot load the certificate {settings.tls_cert} with the key "
            f"{settings.tls_key or 'in it'}: {error.strerror}; "
            "both must be PEM files, and the key must have no passphrase"
        ) from None


def _allow_many_connections() -> None:
    """The usual soft limit, 1,024 files, is too few for a full load of waiting polls."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
