"""The server that a plain `convert` starts for itself."""

import os
import subprocess
import sys

import pytest

from support.service import assert_keeps_strangers_out

pytestmark = pytest.mark.service

START = """
import sys
from ckptflow.tasks.client.server import embedded
print(embedded.server().url, embedded.server().password, flush=True)
sys.stdin.read()
"""


def test_each_has_a_password_of_its_own_and_keeps_strangers_out(tmp_path):
    passwords, env = set(), os.environ | {"PREFECT_HOME": str(tmp_path)}
    for _ in range(2):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", START], env=env, text=True, **pipes) as process:
            url, password = process.stdout.readline().split()
            assert_keeps_strangers_out(url, password)
            passwords.add(password)
    assert len(passwords) == 2
