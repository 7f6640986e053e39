"""Create the table of jobs."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "jobs",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("id", "kind", "state")),
        sa.Column("priority", sa.Integer, nullable=False),
        *(sa.Column(name, sa.Text) for name in ("idempotency_key", "output")),
        sa.Column("cancel_requested", sa.Boolean, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("crashes", sa.Integer, nullable=False, server_default="0"),
        sa.Column("furthest", sa.Double, nullable=False, server_default="0"),
        sa.Column("owner", sa.Text),
        sa.Column("lease_expires_at", sa.Double),
        sa.Column("created_at", sa.Double, nullable=False),
        *(sa.Column(name, sa.Double) for name in ("started_at", "finished_at")),
        sa.Column("revision", sa.BigInteger, nullable=False, server_default="0"),
        *(sa.Column(name, sa.JSON, nullable=False) for name in ("request", "progress", "warnings")),
        sa.Column("error", sa.JSON),
        *(sa.Column(name, sa.JSON, nullable=False) for name in ("phases", "throughput")),
        sa.Column("result", sa.JSON),
        sqlite_autoincrement=True,
    )
    op.create_index("jobs_by_id", "jobs", ["id"], unique=True)
    op.create_index("jobs_by_idempotency_key", "jobs", ["idempotency_key"], unique=True)
    op.create_index("jobs_by_state", "jobs", ["state", "seq"])
    op.create_index("jobs_by_kind", "jobs", ["kind", "seq"])
    op.create_index("jobs_by_state_and_kind", "jobs", ["state", "kind", "seq"])
    op.create_index("jobs_by_finish", "jobs", ["finished_at"])
