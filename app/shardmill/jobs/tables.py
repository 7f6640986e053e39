"""The job store's schema. Every change to it needs a migration in `migrations/versions`."""

import sqlalchemy as sa

metadata = sa.MetaData()

jobs = sa.Table(
    "jobs",
    metadata,
    # The order of submission, and the cursor of lists. Never reused.
    sa.Column("seq", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("priority", sa.Integer, nullable=False),
    sa.Column("idempotency_key", sa.Text),
    # Where the job writes, with links resolved, percent-encoded so that any file name fits.
    sa.Column("output", sa.Text),
    sa.Column("cancel_requested", sa.Boolean, nullable=False),
    # Rises with each claim, and fences the writes of earlier owners.
    sa.Column("attempts", sa.Integer, nullable=False),
    # Attempts that died since the job last got further than `furthest` (phases plus a fraction).
    sa.Column("crashes", sa.Integer, nullable=False, server_default="0"),
    sa.Column("furthest", sa.Double, nullable=False, server_default="0"),
    sa.Column("owner", sa.Text),
    # Times are seconds since 1970. Leases go by the database's clock alone.
    sa.Column("lease_expires_at", sa.Double),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("started_at", sa.Double),
    sa.Column("finished_at", sa.Double),
    # Rises with each change, so that long polls can watch a job cheaply.
    sa.Column("revision", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("request", sa.JSON, nullable=False),
    sa.Column("progress", sa.JSON, nullable=False),
    sa.Column("warnings", sa.JSON, nullable=False),
    sa.Column("error", sa.JSON(none_as_null=True)),
    # The id of the job that queued this one.
    sa.Column("parent", sa.Text),
    sa.Column("labels", sa.JSON, nullable=False, server_default="{}"),
    # This and the bytes are sums over all attempts.
    sa.Column("seconds_running", sa.Double, nullable=False, server_default="0"),
    # Last, because SQLite reads a row only as far as a list needs it.
    sa.Column("phases", sa.JSON, nullable=False),
    sa.Column("throughput", sa.JSON, nullable=False),
    # Set as soon as the output is committed, which is before the state says so.
    sa.Column("result", sa.JSON(none_as_null=True)),
    sa.Column("bytes_read", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("bytes_written", sa.BigInteger, nullable=False, server_default="0"),
    # What a watch must remember over a restart, and its report of the steps that it has met.
    sa.Column("watch_state", sa.JSON(none_as_null=True)),
    sa.Column("watch_steps", sa.JSON(none_as_null=True)),
    sa.Index("jobs_by_id", "id", unique=True),
    sa.Index("jobs_by_idempotency_key", "idempotency_key", unique=True),
    sa.Index("jobs_by_state", "state", "seq"),
    sa.Index("jobs_by_kind", "kind", "seq"),
    sa.Index("jobs_by_state_and_kind", "state", "kind", "seq"),
    sa.Index("jobs_by_finish", "finished_at"),
    sa.Index("jobs_by_parent", "parent", "seq"),
    sqlite_autoincrement=True,
)

# A row for each label of a job, and for each of its sources and the folders above them.
job_terms = sa.Table(
    "job_terms",
    metadata,
    sa.Column("seq", sa.BigInteger, primary_key=True),
    sa.Column("term", sa.BigInteger, primary_key=True),
    sa.Index("job_terms_by_term", "term", "seq"),
    sqlite_with_rowid=False,
)

# What webhooks have yet to be told. A notice outlasts the deletion or retry of its job.
notices = sa.Table(
    "notices",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("webhook", sa.Text, nullable=False),
    sa.Column("job_id", sa.Text, nullable=False),
    sa.Column("tries", sa.Integer, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("due_at", sa.Double, nullable=False),
    sa.Column("body", sa.Text, nullable=False),
    sa.Index("notices_by_due", "webhook", "due_at"),
)
