"""A job that is under way: its progress, and what a signal does to it."""

import os
import pty
import re
import select
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from checks import TIMEOUT_S, names_in
from command.inputs import SHARDED, save_expanded

# Seconds of work for the slowest cast on one thread. No test waits for its end.
LONG_JOB = ("merge", "in.pt", "out", "--dtype", "float8_e5m2", "--threads", 1)
FIGURES = r"\d+%  .* of 2\.1 GB  [\d.]+ \w?B/s  [\d:-]+ left"
LOG_INTERVAL_S = 10


@contextmanager
def long_job(reshard, *args, **options):
    """Yields the process once it has begun to write."""
    save_expanded("in.pt", 8 << 30)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    with subprocess.Popen(reshard.command_line(*LONG_JOB, *args), **options) as process:
        try:
            deadline = time.monotonic() + TIMEOUT_S
            while not any(Path("out").rglob("*.partial")):
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.002)
            yield process
        finally:
            process.kill()


@pytest.fixture(autouse=True)
def default_signals():
    """A child inherits the signals that nohup or a background shell made this process ignore."""
    ignored = [n for n in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_IGN]
    for number in ignored:
        signal.signal(number, lambda *_: None)
    yield
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)


def pause(process, seconds):
    """Makes a job last at least this long, however fast the machine."""
    process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    process.send_signal(signal.SIGCONT)


def read_until(descriptor, pattern):
    text = ""
    while not re.search(pattern, text):
        assert select.select([descriptor], [], [], TIMEOUT_S)[0], text
        more = os.read(descriptor, 4096)
        assert more, text
        text += more.decode()
    return text


def stop(process, number=signal.SIGTERM):
    process.send_signal(number)
    return process.wait(TIMEOUT_S)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_job_and_leaves_nothing(reshard, number):
    with long_job(reshard) as process:
        assert stop(process, number) == -number
    assert names_in(".") == ["in.pt"]


def test_an_interrupted_job_keeps_the_output_that_it_would_have_replaced(reshard):
    Path("out").mkdir()
    Path("out/model.safetensors").write_text("earlier")
    with long_job(reshard, "--force") as process:
        stop(process, signal.SIGINT)
    assert names_in("out") == ["model.safetensors"]
    assert Path("out/model.safetensors").read_text() == "earlier"


def test_a_killed_job_leaves_no_weights_and_the_next_one_clears_up(reshard, cases):
    with long_job(reshard) as process:
        stop(process, signal.SIGKILL)
    assert [name for name in names_in("out") if not name.startswith(".")] == []
    reshard("merge", cases.input(SHARDED), "out")
    assert names_in("out") == ["model.safetensors"]


def test_a_second_job_in_the_folder_leaves_a_live_one_alone(reshard, cases):
    with long_job(reshard) as process:
        process.send_signal(signal.SIGSTOP)
        reshard("merge", cases.input(SHARDED), "out", "--part", "optimizer")
        assert any(Path("out").rglob("*.partial"))
        process.send_signal(signal.SIGCONT)
        stop(process)
    assert names_in("out") == ["optimizer.safetensors"]


def test_a_terminal_gets_a_bar_with_rate_and_time_left_that_is_erased(reshard):
    screen, terminal = pty.openpty()
    with long_job(reshard, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        pause(process, 0.2)
        read_until(screen, r"\r\x1b\[K\[[= ]+\] +" + FIGURES)
        stop(process)
        assert "\r\x1b[Kerror: interrupted" in read_until(screen, "interrupted")
    os.close(screen)


def test_a_log_gets_plain_lines(reshard):
    with long_job(reshard) as process:
        pause(process, LOG_INTERVAL_S)
        log = read_until(process.stderr.fileno(), FIGURES + "\n")
        stop(process)
    assert not re.search("[\r\x1b]", log)
