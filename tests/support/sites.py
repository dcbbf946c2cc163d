"""A federated study in this process: a real host and real sites, each in a thread, over gRPC."""

import io
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import MagicMock, patch

import numpy as np
from rich.console import Console

from fairveil.runner.federation import client, coordinator, host
from fairveil.runner.federation.joining import join_study
from fairveil.runner.federation.membership import SitePolicy
from fairveil.tasks.datasets.synthetic import generate_applicants
from fairveil.tasks.federation.site_table import TableSettings
from tests.support.commands import find_free_port, wait_until

SITES = ("north", "south", "east")
ROLES = {"target": "approved", "positive": "yes", "sensitive": "group"}
DECLARED = {
    "bounds": {
        "income": [0, 120_000],
        "debt_ratio": [0, 1],
        "years_employed": [0, 40],
        "age": [18, 80],
    },
    "categories": {"sector": ["care", "industry", "office", "retail"], "owns_home": ["yes"]},
}


def create_study(data=None, **keys):
    method = {"kind": "encrypted", "epsilon": 2}
    return {
        "name": "loans",
        "data": ROLES | (data or {}),
        "method": method,
        "explain": False,
    } | keys


def generate_site_tables(row_count=6000, seed=0):
    """Return a table for each of `SITES`. They differ in size and in age."""
    table = generate_applicants(row_count, seed).sort_values("age", kind="stable")
    ranges = np.split(np.arange(row_count), [row_count // 5, row_count // 2])
    return {site: table.iloc[rows].sort_index() for site, rows in zip(SITES, ranges, strict=True)}


def start_thread(function, *arguments):
    """Run `function` in a daemon thread, so that a site that waits forever cannot hang pytest."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Stopped(BaseException):
    """Ends a party's thread as a kill would end its process."""


class Federation:
    def __init__(self, directory):
        self.directory, self.address = directory, f"127.0.0.1:{find_free_port()}"
        self.host_log, self.logs, self.is_stopping, self.host = [], {}, False, None

    def start_host(self, study, sites=SITES, name="host"):
        self.host_log.clear()
        self.is_stopping, self.host_directory = False, self.directory / name
        arguments = study, sites, (self.address,) * 2, self.host_directory, self.host_log.append
        self.host = start_thread(host.host_study, *arguments)
        wait_until(lambda: self.host.done() or "Hosting" in "".join(self.host_log))
        assert not self.host.done() or self.host.result() is None

    def stop_host(self):
        self.is_stopping = True
        self.host.exception(30)

    def start_site(self, site, table=None, out=None, invitation=None, settings=None, **policy):
        path = self.directory / f"{site}.csv"
        if table is not None:
            table.to_csv(path, index=False)
        console = Console(file=self.logs.setdefault(site, io.StringIO()), soft_wrap=True)
        return start_thread(
            join_study,
            invitation or self.host_directory / f"{site}.invitation",
            TableSettings(path, **(settings or {})),
            replace(SitePolicy(100, 1, lambda _: None), **policy),
            self.directory / (out or site),
            console,
        )

    def run(self, study, tables, **policy):
        """Run a whole study, and return each site's results."""
        self.start_host(study, tuple(tables))
        futures = {site: self.start_site(site, table, **policy) for site, table in tables.items()}
        return self.wait_for_sites(futures)

    def wait_for_sites(self, futures):
        wait_until(
            lambda: (
                all(f.done() for f in futures.values())
                or any(f.done() and f.exception() for f in futures.values())
            )
        )
        for future in sorted(futures.values(), key=lambda future: not future.done()):
            future.result(0)
        self.host.result(30)
        return {site: future.result() for site, future in futures.items()}

    def wait_for_line(self, site, text):
        wait_until(lambda: text in self.logs[site].getvalue(), 60)


@contextmanager
def open_federation(directory):
    """Yield a `Federation` whose sites write no report and no MLflow run, which are slow."""
    federation, is_closed = Federation(directory), threading.Event()
    wait_for_end, sleep = coordinator.Coordinator.wait_for_end, client.time.sleep

    def stop_on_request(self, timeout):
        if federation.is_stopping:
            raise Stopped
        return wait_for_end(self, timeout)

    def stop_once_closed(seconds):
        if is_closed.is_set():
            raise Stopped
        sleep(0.05)

    with (
        patch.object(coordinator, "POLL_SECONDS", 0.2),
        patch.object(host, "POLL_SECONDS", 0.3),
        patch.object(coordinator.Coordinator, "wait_for_end", stop_on_request),
        patch.object(client, "time", MagicMock(sleep=stop_once_closed, monotonic=lambda: 0)),
        patch("fairveil.runner.orchestration.MlflowTracker"),
        patch("fairveil.runner.orchestration._write_outputs"),
        patch("fairveil.runner.federation.site.configure_mlflow", MagicMock()),
        patch.dict("os.environ", XDG_STATE_HOME=str(directory / "state")),
    ):
        try:
            yield federation
        finally:
            is_closed.set()
            if federation.host:
                federation.stop_host()
            sleep(0.3)  # the sites that still wait now find the host gone, and stop
