"""Import Opacus on first use, without the change to logging that its import makes."""

import logging
from functools import cache
from importlib import import_module
from typing import Any


@cache
def import_opacus(name: str) -> Any:
    """Import the module `opacus.{name}`, and leave logging unconfigured.

    Opacus takes a second to import. It configures the root logger unless that has a handler, so a
    temporary handler is installed.
    """
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        return import_module(f"opacus.{name}")
    finally:
        logging.root.removeHandler(handler)
