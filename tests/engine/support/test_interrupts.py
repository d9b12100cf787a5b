"""Signals are sent only to the subprocesses that these tests start."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.engine import save_model, write_recipe
from support.models import parse_model

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGINT to one process")

TIMEOUT_SECONDS = 120
INFINITE_LOOP = """g (bool keep_running, float x) => (float y) {
    y = Loop("", keep_running, x) <body = body (int64 i, bool condition, float a) => (bool next, float b) {
        next = Identity(condition)
        b = Neg(a)
    }>
}"""
RUN_SESSION = """
import pathlib, sys, numpy
from concurrent.futures import ThreadPoolExecutor
from burnish.engine import interrupts
from burnish.engine.runtime.session_factory import open_reference_session

session = open_reference_session(pathlib.Path("model.onnx"))
def run_model(keep_running):
    return session.run({"keep_running": numpy.array(keep_running), "x": numpy.array(1, "float32")})
try:
    with interrupts.watch_signals(), ThreadPoolExecutor(2) as pool:
        print("ready", flush=True)
        list((pool.map if sys.argv[1] == "threads" else map)(run_model, [True, True]))
except KeyboardInterrupt:
    print(run_model(False)["y"])
"""


def interrupt_process(arguments, number):
    """Send the signal `number` after the first line of output. Return the exit code and the remaining output."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            process.stdout.readline()
            time.sleep(1)
            process.send_signal(number)
            return process.wait(TIMEOUT_SECONDS), process.stdout.read()
        finally:
            process.kill()


@pytest.mark.parametrize("mode", ["main", "threads"])
def test_an_interrupt_terminates_inferences_and_leaves_the_session_usable(mode):
    save_model(parse_model(INFINITE_LOOP))
    assert interrupt_process(["-c", RUN_SESSION, mode], signal.SIGINT) == (0, "1.0\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_exits_with_130_during_an_inference(number):
    save_model(parse_model(INFINITE_LOOP))
    recipe = write_recipe(data={"generate": {"keep_running": {"value": True}, "x": {"value": 1}}})
    exit_code, output = interrupt_process(["-m", "burnish", "run", recipe], number)
    assert exit_code == 130 and "Traceback" not in output
    assert not Path("out").exists()


def test_an_interrupt_while_the_arguments_are_parsed_exits_with_130():
    script = (
        "import time\nfrom burnish import cli\n"
        "cli.burnish.parse_args = lambda *_: print('ready', flush=True) or time.sleep(600)\ncli.main()"
    )
    assert interrupt_process(["-c", script], signal.SIGINT)[0] == 130


def test_an_interrupt_kills_a_busy_device_process():
    script = (
        "import time\nfrom burnish.engine.runtime import subprocess_client\n"
        "from burnish.engine.targets import registry\n"
        "process = subprocess_client.SubprocessClient(registry.CPU)\nprint('ready', flush=True)\n"
        "try:\n    process.call_function(time.sleep, 600)\nexcept KeyboardInterrupt:\n    print(process.is_alive)"
    )
    assert interrupt_process(["-c", script], signal.SIGINT) == (0, "False\n")
