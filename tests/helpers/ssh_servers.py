"""Real OpenSSH servers on loopback, each with runs of its own."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from run_helpers import wait_for


class Servers:
    def __init__(self, folder):
        self.folder, self._processes = folder, {}
        self._sshd = shutil.which("sshd", path=os.environ["PATH"] + ":/usr/sbin")
        if not self._sshd and not os.environ.get("CI"):
            pytest.skip("needs openssh-server")
        for key in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        (folder / "known_hosts").write_text(f"loopback {(folder / 'host.pub').read_text()}")
        (folder / "ssh_config").write_text(
            f"HostName 127.0.0.1\nHostKeyAlias loopback\nUserKnownHostsFile {folder}/known_hosts\n"
            "IdentitiesOnly yes\nIdentityAgent none\n"
        )
        self.ssh = f"ssh -F {folder}/ssh_config"

    def name(self, name, key="user"):
        """A host's name for a port on which nothing listens yet."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with open(self.folder / "ssh_config", "a") as file:
            file.write(f"Host {name}\nPort {port}\nIdentityFile {self.folder / key}\n")
        return port

    def start(self, name, key="user"):
        """Its runs are in FOLDER/NAME, which also comes first on its PATH and PYTHONPATH."""
        folder, home, port = self.folder, self.folder / name, self.name(name, key)
        home.mkdir(exist_ok=True)
        path = f"{home}:{Path(sys.executable).parent}:/usr/bin:/bin"
        (home / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
            "PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\n"
            f"ForceCommand cd {home}; export CGTOP_HOME={home} PYTHONPATH={home} PATH={path}; "
            "printf 'Welcome\\n\\033[1mmotd'; eval \"$SSH_ORIGINAL_COMMAND\"\n"
        )
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        with open(home / "log", "w") as log:
            server = subprocess.Popen([self._sshd, "-D", "-e", "-f", home / "sshd_config"], stderr=log)
        self._processes[name] = server
        wait_for(lambda: "listening" in (home / "log").read_text() or server.poll() is not None)
        assert server.poll() is None, (home / "log").read_text()

    @contextmanager
    def on(self, name):
        """Runs that are made inside belong to that host."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CGTOP_HOME", str(self.folder / name))
            yield

    def sessions(self, name):
        return psutil.Process(self._processes[name].pid).children(recursive=True)

    @contextmanager
    def frozen(self, name):
        processes = [psutil.Process(self._processes[name].pid), *self.sessions(name)]
        _signal_all(processes, signal.SIGSTOP)
        try:
            yield
        finally:
            _signal_all(processes, signal.SIGCONT)

    def close(self):
        for server in self._processes.values():
            server.terminate()
            server.wait()


def _signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
