"""Two machines, as network namespaces that a veth pair joins. Both lie inside one user namespace, with no way out."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest

NAMES = ("first", "second")
ADDRESSES = ("192.0.2.1", "192.0.2.2")


@dataclass
class Machine:
    index: int
    pid: int

    def command(self, *words):
        enter = ["nsenter", f"--target={self.pid}", "--user", "--preserve-credentials", "--net", "--uts", "--mount"]
        return [*enter, "--wd", *map(str, words)]

    def run(self, *words):
        subprocess.run(self.command(*words), check=True, capture_output=True)

    def torchrun(self, *arguments):
        options = ["--nnodes=2", f"--node-rank={self.index}", f"--master-addr={NAMES[0]}"]
        return self.command(sys.executable, "-m", "torch.distributed.run", *options, *arguments)

    def set_link(self, state):
        """A link that is down drops packets, and resets no connection."""
        self.run("ip", "link", "set", f"cable{self.index}", state)


@contextmanager
def two_machines(folder):
    """As on Debian, each machine resolves its own name to loopback."""
    with ExitStack() as stack:
        try:
            first = _start(0, ["unshare", "--map-root-user"], stack)
            second = _start(1, first.command("unshare"), stack)
            first.run("ip", "link", "add", "cable0", "type", "veth", "peer", "name", "cable1", "netns", second.pid)
        except (OSError, subprocess.CalledProcessError) as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"network namespaces cannot be made: {error}")
        for own, machine in enumerate((first, second)):
            hosts = folder / f"hosts_{own}"
            hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 {NAMES[own]}\n{ADDRESSES[1 - own]} {NAMES[1 - own]}\n")
            machine.run("mount", "--bind", hosts, "/etc/hosts")
            machine.run("hostname", NAMES[own])
            machine.run("ip", "address", "add", f"{ADDRESSES[own]}/24", "dev", f"cable{own}")
            machine.run("ip", "link", "set", "lo", "up")
            machine.set_link("up")
        yield first, second


def _start(index, unshare, stack):
    """The process that holds the namespaces ends when its input closes."""
    command = [*unshare, "--net", "--uts", "--mount", "sh", "-c", "echo ready && exec cat"]
    holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    if not holder.stdout.readline():
        raise subprocess.CalledProcessError(holder.wait(), command)
    return Machine(index, holder.pid)
