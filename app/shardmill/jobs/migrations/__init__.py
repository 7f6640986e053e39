"""Alembic migrations, which the daemon applies as it starts."""
