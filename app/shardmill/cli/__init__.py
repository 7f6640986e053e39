"""The command line. Its flags are public; these modules are private."""

from shardmill.cli.secret_flags import hide_secret_flags

hide_secret_flags()  # here, so that they do not show while the rest is imported
