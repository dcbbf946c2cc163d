"""Machines for a test: each has its own network, processes, home and /tmp, and no route out.

The first is the submitter's, and holds the bridge. The others run Debian's sshd.
"""

import os
import shlex
import shutil
import signal
import site
import subprocess
import sys
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.commands import ROOT
from tests.support.markers import UNSHARE
from tests.support.process_memory import list_processes, read_private_memory, read_unnamed_files

ENVIRONMENT = {
    "TMPDIR": "/tmp",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # With no index in reach, pip builds the project and finds its dependencies installed.
    "PIP_NO_INDEX": "1",
    "PIP_NO_BUILD_ISOLATION": "0",
    "PIP_CONFIG_FILE": "/dev/null",
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_preload_python_modules": "input_recorder",
}
LIBRARIES = [path for path in sys.path if path.endswith("site-packages")] or site.getsitepackages()
SOURCES = ("traffic", "disk", "worker inputs", "memory", "object store")
CAPTURE = """
import socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.setsockopt(socket.SOL_SOCKET, 33, 2**29)  # SO_RCVBUFFORCE: room for every packet
tap.bind((sys.argv[1], 0))
with open(sys.argv[2], "ab", buffering=0) as file:
    while True:
        file.write(tap.recv(2**18))
"""


def get_skip_reason():
    missing = [
        tool for tool in ("unshare", "ip", "rsync", "/usr/sbin/sshd") if not shutil.which(tool)
    ]
    if missing:
        return f"needs {', '.join(missing)}"
    return "cannot make namespaces here" if subprocess.run([*UNSHARE, "true"]).returncode else None


class Host:
    def __init__(self, base, number):
        self.address, self.link = f"192.0.2.{number + 1}", f"link{number}"
        self.disk, self.traffic = base / f"host{number}", base / f"traffic{number}"
        self.home, self._last_contents = self.disk / "home", None
        for name in ("home/.ssh", "tmp", "shm", "inputs"):
            (self.disk / name).mkdir(parents=True)
        users = Path("/etc/passwd").read_text().replace(":/root:", ":/mnt/home:", 1)
        (self.disk / "passwd").write_text(users)
        (self.disk / "hosts").write_text(f"127.0.0.1 localhost\n{self.address} host{number}\n")
        needed = [sys.prefix, sys.base_prefix, ROOT, *LIBRARIES]
        mounted = [shlex.quote(str(path)) for path in needed if str(path).startswith("/tmp/")]
        script = [
            f"mount --bind {self.disk} /mnt",
            f"mount -t tmpfs tmpfs {base}",
            *(f"mkdir -p /mnt{path}; mount --bind -o ro {path} /mnt{path}" for path in mounted),
            "mount --rbind /mnt/tmp /tmp; mount --bind /mnt/shm /dev/shm",
            "mount --bind /mnt/passwd /etc/passwd; mount --bind /mnt/hosts /etc/hosts",
            "mount -t tmpfs -o mode=755 tmpfs /run; mkdir /run/sshd",
            f"hostname host{number}; ip link set lo up; echo ready",
            "cat; true",  # ends with the test's process, and takes the host along
        ]
        self.init = subprocess.Popen(
            [*UNSHARE, "bash", "-ec", "\n".join(script)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self.init.stdout.readline() == b"ready\n"

    def start(self, command):
        pid = self.init.pid
        enter = ["nsenter", f"-t{pid}", "-n", "-m", "-u", f"--pid=/proc/{pid}/ns/pid_for_children"]
        path = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
        return subprocess.Popen(
            [*enter, "bash", "-ec", f"cd; {command}"],
            env={"HOME": "/mnt/home", "PATH": path, "LANG": "C.UTF-8", **ENVIRONMENT},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, command, exit_code=0):
        process = self.start(command)
        output, _ = process.communicate(timeout=900)
        assert process.returncode == exit_code, output
        return output

    def power_off(self):
        """Kill the machine, and keep what its processes held for `find_needles`."""
        for process in self._list_processes():
            with suppress(ProcessLookupError):
                os.kill(int(process.name), signal.SIGSTOP)
        self._last_contents = {name: list(parts) for name, parts in self._read_processes().items()}
        self.init.kill()
        self.init.communicate()

    def find_needles(self, needles, sources=SOURCES):
        """Return the names of the byte strings in `needles` that any of `sources` contains."""
        contents = {
            "traffic": _read_files([self.traffic]),
            "disk": _read_files(self.disk / name for name in ("home", "tmp", "shm")),
            "worker inputs": _read_files([self.disk / "inputs"]),
            **(self._last_contents or self._read_processes()),
        }
        found_names = set()
        for source in sources:
            for content in contents[source]:
                found_names |= {name for name, needle in needles.items() if needle in content}
        return found_names

    def _list_processes(self):
        return list_processes(f"/proc/{self.init.pid}/ns/pid_for_children")

    def _read_processes(self):
        processes = self._list_processes()
        return {
            "memory": read_private_memory(processes),
            "object store": read_unnamed_files(processes),
        }


def _read_files(roots):
    for root in roots:
        for path in (root, *root.rglob("*")):
            if path.is_file() and not path.is_symlink():
                with suppress(FileNotFoundError):
                    yield path.read_bytes()


@contextmanager
def start_network(base, nodes):
    hosts, captures = [], []
    try:
        hosts += (Host(base, number) for number in range(nodes + 1))
        submitter = hosts[0]
        submitter.run(
            f"ip link add bridge0 up type bridge; ip address add {submitter.address}/24 dev bridge0"
            "; ssh-keygen -q -t ed25519 -N '' -f .ssh/fairveil"
        )
        outside = ["nsenter", f"-t{submitter.init.pid}", "-n"]
        for node in hosts[1:]:
            add_link = f"ip link add {node.link} up master bridge0 type veth peer name eth0 netns"
            subprocess.run([*outside, *add_link.split(), str(node.init.pid)], check=True)
            capture = [*outside, sys.executable, "-c", CAPTURE, node.link, node.traffic]
            captures.append(subprocess.Popen(capture, stderr=subprocess.DEVNULL))
            _set_up_node(node, submitter.home / ".ssh/fairveil.pub")
        yield hosts
    finally:
        for process in captures:
            process.kill()
            process.wait()
        for host in hosts:
            host.init.kill()
            host.init.wait()


def _set_up_node(node, public_key):
    """A venv that borrows our libraries but has no fairveil, and an sshd."""
    environment = node.home / "fairveil-venv"
    venv.create(environment, symlinks=True)
    activate = environment / "bin/activate"
    activate.write_text(activate.read_text().replace(str(node.disk), "/mnt"))
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(LIBRARIES))
    shutil.copy(Path(__file__).with_name("input_recorder.py"), packages)
    ray = Path(sys.executable).with_name("ray").read_text().partition("\n")[2]
    (environment / "bin/ray").write_text(f"#!/mnt/home/fairveil-venv/bin/python\n{ray}")
    (environment / "bin/ray").chmod(0o755)
    shutil.copy(public_key, node.home / ".ssh/authorized_keys")
    (node.home / ".bashrc").touch()
    settings = " ".join(f"{name}={value}" for name, value in ENVIRONMENT.items())
    (node.disk / "sshd_config").write_text(
        f"HostKey /mnt/host_key\nListenAddress {node.address}\nPermitRootLogin prohibit-password\n"
        f"PasswordAuthentication no\nStrictModes no\nUsePAM yes\nSetEnv {settings}\n"
    )
    node.run(
        f"ip address add {node.address}/24 dev eth0; ip link set eth0 up; "
        "ssh-keygen -q -t ed25519 -N '' -f /mnt/host_key; /usr/sbin/sshd -f /mnt/sshd_config"
    )
