"""Builds the bubblewrap command and the seccomp filter that sandbox this Python interpreter."""

import errno
import platform
import shutil
import struct
import sys
from pathlib import Path

from rlcore import UsageError

REMEDY = "Or set the tool's option unconfined=true, which gives the model's code your files and your network."

# The rest of /usr and of an environment's folder stays hidden, because people also keep their projects there.
_SYSTEM = ("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_OF_PYTHON = ("bin", "lib", "lib64", "pyvenv.cfg")

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # as seccomp names them
_REFUSED = {  # Each system call has its number on each of those architectures.
    # The kernel's limit on processes spares root, and its limit on memory holds for each process alone.
    "fork": (57, None),
    "vfork": (58, None),
    "clone": (56, 220),
    "clone3": (435, 435),
    # With these, the code could outlive its call.
    "setsid": (112, 157),
    "setpgid": (109, 154),
    "prctl": (157, 167),
    # A new user namespace could mount more space, and these hold memory beyond the limit.
    "unshare": (272, 97),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "io_uring_setup": (425, 425),
    # No namespace hides the user's keyring, or a virtual machine's sockets to its host.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "socket": (41, 198),
}


def bubblewrap(disk_bytes: int, filter_descriptor: int) -> list[str]:
    """Return the words that go before a command to sandbox it. The descriptor holds `system_call_filter()`."""
    if not (program := shutil.which("bwrap")):
        raise UsageError(f"The tool python needs bubblewrap (bwrap) 0.8 or later. Install it. {REMEDY}")
    of_python = [str(Path(prefix, name)) for prefix in (sys.base_prefix, sys.prefix) for name in _OF_PYTHON]
    shared = [word for path in dict.fromkeys([*_SYSTEM, *of_python]) for word in ("--ro-bind-try", path, path)]
    return [
        *(program, "--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent", "--as-pid-1"),
        *("--hostname", "sandbox", "--seccomp", str(filter_descriptor), "--size", str(disk_bytes), "--tmpfs", "/tmp"),
        *(*shared, "--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"),
    ]


def system_call_filter() -> bytes:
    """Return a seccomp program in classic BPF that refuses the system calls in `_REFUSED`."""
    if (machine := platform.machine()) not in _ARCHITECTURES:
        raise UsageError(f"The tool python confines code on Linux for x86_64 and aarch64, not {machine}. {REMEDY}")
    load = 0x20
    if_equal = 0x15
    if_at_least = 0x35
    give = 0x06
    refuse = (give, 0, 0, 0x50000 | errno.EPERM)
    allow = (give, 0, 0, 0x7FFF0000)
    program = [(load, 0, 0, 4), (if_equal, 1, 0, _ARCHITECTURES[machine]), refuse]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), refuse]  # the x32 calls, which have other numbers
    for numbers in _REFUSED.values():
        if (number := numbers[list(_ARCHITECTURES).index(machine)]) is not None:
            program += [(if_equal, 0, 1, number), refuse]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, allow])
