"""A temporary PostgreSQL server that listens only on a Unix socket in its own directory."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path


def find_postgresql():
    """Return the directory of the server's programs, which Debian keeps off the PATH, or None."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return initdb and Path(initdb).resolve().parent


class PostgreSql:
    def __init__(self):
        self._user = "postgres" if os.geteuid() == 0 else None  # It does not run as root.

    def __enter__(self):
        self._directory = tempfile.mkdtemp()
        if self._user:
            shutil.chown(self._directory, self._user)
        self._run_program("initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-sync")
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.crash(check=False)
        shutil.rmtree(self._directory)

    @property
    def url(self):
        return f"postgresql://postgres@/postgres?host={self._directory}"

    def start(self):
        options = f"-c listen_addresses= -c unix_socket_directories={self._directory}"
        self._run_program("pg_ctl", "start", "--options", options, "--log", f"{self._directory}/log")

    def crash(self, check=True):
        """Stop with no checkpoint, so that the next start has to recover."""
        self._run_program("pg_ctl", "stop", "--mode=immediate", check=check)

    def _run_program(self, name, *arguments, check=True):
        command = [find_postgresql() / name, "--pgdata", f"{self._directory}/data", *arguments]
        result = subprocess.run(command, user=self._user, cwd=self._directory, capture_output=True, text=True)
        assert result.returncode == 0 or not check, result.stdout + result.stderr
