"""The throw-away Slurm cluster of cluster.sh, held open for many commands."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil

SCRIPT = Path(__file__).with_name("cluster.sh")
_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"


def obstacle():
    """Why there can be no cluster here, if there cannot."""
    if os.geteuid() != 0:
        return "the test cluster needs root"
    for program in ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter"):
        if shutil.which(program, path=_PATH) is None:
            return f"the test cluster needs {program}"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "the test cluster needs to make namespaces"
    return None


class Cluster:
    def __init__(self, home, pid):
        self.home = home
        enter = ["nsenter", f"--target={pid}", "--net", "--uts", "--mount", "--pid", f"--wd={home}"]
        self.login = [*enter, "env", f"SLURM_CONF={home}/slurm.conf"]  # the words that put a command on the login node

    def run(self, *words, check=True, **options):
        words = [*self.login, *map(str, words)]
        done = subprocess.run(words, capture_output=True, text=True, timeout=120, **options)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout.strip()

    def power_off(self, node):
        """End a node as a power cut would, so that nothing on it can tell the others."""
        ending = f"ip -netns {node} link set eth0 down && kill -KILL $(ip netns pids {node})"
        self.run("env", f"PATH={_PATH}", "sh", "-c", f"{ending} || true")

    def has_job(self, job):
        return bool(self.run("squeue", "--noheader", f"--jobs={job}", check=False))


@contextlib.contextmanager
def running(nodes, hardware=""):
    # Slurm's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as home:
        words = ["bash", SCRIPT, home, str(nodes), "sh", "-c", "echo up; read -r _"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        environment = {**os.environ, "PATH": _PATH, "NODE_HARDWARE": hardware}
        with subprocess.Popen(words, text=True, env=environment, **pipes) as process:
            if process.stdout.readline() != "up\n":
                raise RuntimeError("the test cluster did not start")
            yield Cluster(Path(home), psutil.Process(process.pid).children()[0].pid)
