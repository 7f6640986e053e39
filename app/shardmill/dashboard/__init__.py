"""The dashboard: one page and its assets. All of its data comes from the public HTTP API."""

from shardmill.dashboard.routes import page_for_a_wrong_url, router

__all__ = ["page_for_a_wrong_url", "router"]
