"""The dashboard: one page and its assets. All of its data comes from the public HTTP API."""

from shardmill.dashboard.routes import router

__all__ = ["router"]
