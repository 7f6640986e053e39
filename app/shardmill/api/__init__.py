"""The HTTP API and the daemon that serves it. Its routes are public; these modules are private."""
