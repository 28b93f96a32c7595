"""Fresh interpreters, for what a process does only once."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

LOOPBACK = {
    "UCX_TLS": "self,sm",
    "UCX_NET_DEVICES": "lo",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
}


def python(*arguments, path=None, cwd=None, **variables):
    """Run Python with `path` importable, and with `variables` set or, if None, unset."""
    search = [str(path)] if path else []
    search += filter(None, [os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search)} | variables
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={name: value for name, value in environment.items() if value is not None},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=250,
    )


def output_of(code, **options):
    """Run code that must succeed, with `lw` imported, and return what it printed."""
    done = python("-c", f"import lanewise as lw\n{textwrap.dedent(code)}", **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def mpiexec(ranks, *arguments, seconds=60):
    """Run Python on each of `ranks` processes of this machine. A hang raises `TimeoutExpired`."""
    launcher = Path(sys.executable).with_name("mpiexec")
    command = [launcher, "-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
    command += ["-n", str(ranks), sys.executable, *map(str, arguments)]
    environment = os.environ | LOOPBACK
    with subprocess.Popen(
        command,
        env=environment,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as job:
        try:
            output = job.communicate(timeout=seconds)
        finally:
            job.terminate()
    return subprocess.CompletedProcess(command, job.returncode, *output)
