"""The documented commands, on four machines whose processes are killed and whose links are cut."""

import os
import re
import signal
from contextlib import suppress

import msgpack
import pandas as pd
import pytest

from tests.support import hosts
from tests.support.commands import ROOT, get_mlflow_runs, wait_until
from tests.support.sites import generate_site_tables

pytestmark = [pytest.mark.root, pytest.mark.slow]
GUIDE = (ROOT / "docs/federation.md").read_text()
# The site `east` computes as a processor without AVX would.
OTHER_PROCESSOR = (
    "OPENBLAS_CORETYPE=Nehalem ATEN_CPU_CAPABILITY=default NPY_DISABLE_CPU_FEATURES=X86_V4"
)


def kill_commands(machine):
    for process in machine._list_processes():
        with suppress(OSError):
            if b"bin/fairveil" in (process / "cmdline").read_bytes():
                os.kill(int(process.name), signal.SIGKILL)


def wait_for_round(host, number, processes):
    def has_reached_round():
        for process in processes.values():
            assert process.poll() is None, process.stdout.read()
        return path.exists() and msgpack.unpackb(path.read_bytes())["number"] >= number

    path = host.home / "invitations/host-state/last-round"
    wait_until(has_reached_round, 600)


def test_walk_through_survives_kills_and_a_cut_link(tmp_path):
    if reason := hosts.get_skip_reason():
        pytest.skip(reason)
    tables = generate_site_tables(15_000)
    tables["north"].loc[tables["north"].index[0], "sector"] = "a rare sector"
    (study,) = re.findall(r"```yaml\n# study.yaml\n(.*?)```", GUIDE, re.DOTALL)
    host_command, join_command = re.findall(r"```sh\n(fairveil .*)\n```", GUIDE)
    with hosts.start_network(tmp_path, 3) as (host, *machines):
        sites = dict(zip(tables, machines, strict=True))
        (host.home / "study.yaml").write_text(study)
        commands = {"host": host_command.replace("host.example.org", host.address)}
        processes = {"host": host.start(commands["host"])}
        wait_until((host.home / "invitations/east.invitation").exists)
        for name, machine in sites.items():
            tables[name].to_csv(machine.home / f"{name}.csv", index=False)
            invitation = f"{name}.invitation"
            (machine.home / invitation).write_text(
                (host.home / "invitations" / invitation).read_text()
            )
            environment = OTHER_PROCESSOR if name == "east" else ""
            commands[name] = f"echo y | {environment} {join_command.replace('north', name)}"
            processes[name] = machine.start(commands[name])

        for round_count, name, machine in [(30, "north", sites["north"]), (60, "host", host)]:
            wait_for_round(host, round_count, processes)
            kill_commands(machine)
            processes[name].communicate()
            processes[name] = machine.start(commands[name])
        wait_for_round(host, 90, processes)
        host.run(
            f"ip link set {sites['south'].link} down; sleep 7; ip link set {sites['south'].link} up"
        )
        outputs = {name: process.communicate(timeout=600)[0] for name, process in processes.items()}
        assert {process.returncode for process in processes.values()} == {0}, outputs
        assert "Waiting for south." in outputs["east"]
        assert "Waiting for the host" in outputs["east"]
        assert "Resuming" in outputs["north"]
        needles = {"column": b"years_employed", "rare value": b"a rare sector"}
        assert not sites["north"].find_needles(needles, ["traffic"])
        assert host.find_needles(needles, ["disk"]) == {"column"}

    def read_outputs(machine):
        directory = machine.home / "results"
        tables = [pd.read_csv(directory / f"{name}.csv") for name in ("results", "groups")]
        paths = (path for path in directory.glob("models/*/*") if path.name != "MLmodel")
        runs = {
            run.info.run_name: (run.data.params, round(run.data.metrics["accuracy"], 6))
            for run in get_mlflow_runs(machine.home)[2]
        }
        assert "north, south, east" in (directory / "report.html").read_text()
        table = pd.concat(tables).filter(regex="^(?!.*(seconds|_gb))")
        return table, {path.relative_to(directory): path.read_bytes() for path in paths}, runs

    north, south, east = map(read_outputs, machines)
    assert (len(north[1]), len(north[2])) == (4 * 4, 4)
    for other in (south, east):
        pd.testing.assert_frame_equal(north[0], other[0])
        assert north[1:] == other[1:]
