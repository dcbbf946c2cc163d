"""Import this first: it configures the process as the `fairveil` command does."""

from fairveil.runner.environment import configure_process

configure_process()
