"""Add labels, parents, a watch's state, totals over attempts, search terms and notices."""

import sqlalchemy as sa
from alembic import op

from shardmill.jobs.damage import decode
from shardmill.jobs.finding import term_rows

revision = "2"
down_revision = "1"

_BATCH = 2000


def upgrade() -> None:
    _add_columns()
    op.create_index("jobs_by_parent", "jobs", ["parent", "seq"])
    op.execute(
        "UPDATE jobs SET seconds_running = finished_at - started_at WHERE finished_at > started_at"
    )
    terms = op.create_table(
        "job_terms",
        *(sa.Column(name, sa.BigInteger, primary_key=True) for name in ("seq", "term")),
        sqlite_with_rowid=False,
    )
    _index_sources(terms)
    op.create_index("job_terms_by_term", "job_terms", ["term", "seq"])
    op.create_table(
        "notices",
        sa.Column("id", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("webhook", "job_id")),
        sa.Column("tries", sa.Integer, nullable=False),
        *(sa.Column(name, sa.Double, nullable=False) for name in ("created_at", "due_at")),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_index("notices_by_due", "notices", ["webhook", "due_at"])


def _add_columns() -> None:
    connection = op.get_bind()
    listed = [
        sa.Column("parent", sa.Text),
        sa.Column("labels", sa.JSON, nullable=False, server_default="{}"),
        sa.Column("seconds_running", sa.Double, nullable=False, server_default="0"),
    ]
    others = [
        sa.Column("bytes_read", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("bytes_written", sa.BigInteger, nullable=False, server_default="0"),
        *(sa.Column(name, sa.JSON) for name in ("watch_state", "watch_steps")),
    ]
    if connection.dialect.name != "sqlite":
        for column in (*listed, *others):
            op.add_column("jobs", column)
        return
    # Copies the table, to put what lists show before the large columns.
    last_seq = connection.scalar(sa.text("SELECT seq FROM sqlite_sequence WHERE name = 'jobs'"))
    options = {"sqlite_autoincrement": True}
    with op.batch_alter_table("jobs", recreate="always", table_kwargs=options) as table:
        for column in listed:
            table.add_column(column, insert_before="phases")
        for column in others:
            table.add_column(column)
    keep_counting = sa.text("UPDATE sqlite_sequence SET seq = :last WHERE name = 'jobs'")
    connection.execute(keep_counting, {"last": last_seq or 0})


def _index_sources(terms: sa.Table) -> None:
    connection, last = op.get_bind(), -1
    query = sa.text(
        "SELECT seq, CAST(request AS TEXT) FROM jobs WHERE seq > :last ORDER BY seq LIMIT :most"
    )
    while batch := connection.execute(query, {"last": last, "most": _BATCH}).all():
        requests = ((seq, decode(text)) for seq, text in batch)
        sound = ((seq, request) for seq, request in requests if isinstance(request, dict))
        if rows := [row for seq, request in sound for row in term_rows(seq, request, {})]:
            connection.execute(sa.insert(terms), rows)
        last = batch[-1][0]
