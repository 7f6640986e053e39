"""Opens the job database in PostgreSQL, directly or through a pooler."""

import os
import re

from sqlalchemy.ext.asyncio import create_async_engine

from shardmill.jobs.database import EVERY_ENGINE, Database
from shardmill.jobs.secrets import keep_secret
from shardmill_workers.errors import UsageError

_CONNECT_SECONDS = "5"
_WRONG_URL = (
    "--database-url must look like postgresql://USER:PASSWORD@HOST:PORT/DATABASE?OPTION=VALUE, "
    "with libpq's options, and special characters percent-encoded; "
    "for SQLite, give --state-dir instead"
)


def postgres_database(url: str) -> Database:
    """libpq reads the URL, so all of its options and `PG*` variables work."""
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

    scheme, _, rest = url.partition("://")
    # Nothing is echoed: with a bare "@" or "/" in it, a part of the password passes for the host.
    authority, _, path = rest.partition("/")
    is_ambiguous = authority.count("@") > 1 or "@" in path.partition("?")[0]
    if scheme.split("+")[0] not in ("postgresql", "postgres") or is_ambiguous:
        raise UsageError(_WRONG_URL)
    try:
        options = {k: str(v) for k, v in conninfo_to_dict(f"postgresql://{rest}").items()}
    except (psycopg.Error, UnicodeError) as error:
        unknown = re.search(r'invalid URI query parameter: "([a-z_]+)"', str(error))
        raise UsageError(
            f"--database-url: libpq has no option {unknown[1]}" if unknown else _WRONG_URL
        ) from None
    if not re.fullmatch(r"[0-9,]*", options.get("port", "")):
        raise UsageError(_WRONG_URL)
    keep_secret(options.get(name, "") for name in ("password", "sslpassword"))
    options.setdefault("connect_timeout", os.environ.get("PGCONNECT_TIMEOUT", _CONNECT_SECONDS))
    options.setdefault("fallback_application_name", "shardmill")
    options.setdefault("client_encoding", "utf8")
    engine = create_async_engine(
        "postgresql+psycopg://",
        # Behind a pooler each transaction may meet another server, which lacks what was prepared.
        connect_args={**options, "prepare_threshold": None},
        use_native_hstore=False,
        pool_size=10,
        pool_timeout=10,
        pool_pre_ping=True,
        **EVERY_ENGINE,
    )
    place = f"{options.get('host', 'localhost')}:{options.get('port', 5432)}"
    return Database(engine, f"{place}/{options.get('dbname', '')}")
