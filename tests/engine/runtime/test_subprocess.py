import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from burnish.engine.runtime.subprocess_client import RemoteCallError, SubprocessClient
from burnish.engine.support.errors import TargetError
from support.errors import raises_code
from support.targets import WEBGPU


def test_output_and_exceptions_in_the_subprocess_do_not_corrupt_responses():
    with closing(SubprocessClient(WEBGPU)) as client:
        assert client.call_function(os.write, 1, b"noise from native code\n") == 23
        assert client.read_log_tail() == "\n  noise from native code"
        with pytest.raises(RemoteCallError, match="invalid literal"):
            client.call_function(int, "x")
        assert client.read_log_tail() == ""
        handle = client.create_remote_object(list, "ab")
        assert client.call_function(len, handle) == 2
        client.release_handle(handle)
        with pytest.raises(RemoteCallError):
            client.call_function(len, handle)
    assert not client.is_alive


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no POSIX signals")
def test_termination_signal_is_named():
    with (
        closing(SubprocessClient(WEBGPU)) as client,
        raises_code("provider_crashed", TargetError, match=r"Killed.*--simulate"),
    ):
        client.call_function(signal.raise_signal, signal.SIGKILL)


def test_crash_is_an_error_but_releasing_handles_afterwards_is_not():
    with closing(SubprocessClient(WEBGPU)) as client:
        with pytest.raises(TargetError, match="exit code 70"):
            client.call_function(os._exit, 70)
        client.flush_releases()
        assert not client.is_alive


def test_subprocess_imports_neither_the_main_script_nor_the_working_directory(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "pickle.py").write_text("raise SystemExit('a file in the working directory was run')")
    (tmp_path / "script.py").write_text(
        "from burnish.engine.runtime import subprocess_client; from burnish.engine.targets import registry\n"
        "print('started')\n"
        "print(subprocess_client.get_shared_client(registry.TARGETS['webgpu']).call_function(abs, -3))\n"
    )
    command = [sys.executable, "-W", "error", str(tmp_path / "script.py")]
    process = subprocess.run(command, cwd=tmp_path / "work", capture_output=True, text=True, check=True)
    assert (process.stdout, process.stderr) == ("started\n3\n", "")
