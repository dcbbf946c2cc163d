"""Refuse to build from a checkout whose symbolic links are missing: its wheel would be empty."""

from pathlib import Path

from setuptools import setup

for package in ("runner", "tasks", "models"):
    if not Path("fairveil", package, "__init__.py").is_file():
        raise SystemExit(
            f"fairveil/{package} must be a symbolic link to ../{package}. Clone the repository "
            "with `git clone -c core.symlinks=true`, or install a wheel."
        )

setup()
