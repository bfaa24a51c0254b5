"""gallop chat, from a pipe and at a terminal."""

import fcntl
import os
import pty
import re
import select
import subprocess
import termios
from pathlib import Path

import pytest
from harness import DEMO, GALLOP, load_golden_cases

CASE = next(
    case
    for case in load_golden_cases()
    if len(case["messages"]) == 1 and case["enable_thinking"] and not case["tools"]
    if "</think>" in case["text"] and len(case["output_ids"]) < case["max_new_tokens"]
)
QUESTION = CASE["messages"][0]["content"]
REASONING, ANSWER = (
    part.strip() for part in re.sub("<think>|<.im_end.>", "", CASE["text"]).split("</think>")
)
TIMING_PATTERN = r"\[(\d+) tokens, first in \d+ ms, [\d.]+ tok/s, ([\d.]+) tokens per step\]"


def run_chat(text, *args):
    command = [GALLOP, "chat", "--temperature", "0", "--speculate", "chain", *args]
    return subprocess.run(command, input=text.encode(), capture_output=True, timeout=120)


def test_response_goes_to_stdout_and_other_output_to_stderr():
    result = run_chat(f"\ufeff{QUESTION}\r\n\n/clear\n{QUESTION}\n/exit\nnever read\n")
    assert (result.returncode, result.stdout.decode()) == (0, f"{ANSWER}\n" * 2)
    assert result.stderr.decode().count(REASONING) == 2
    timings = re.findall(TIMING_PATTERN, result.stderr.decode())
    assert [int(count) for count, _ in timings] == [len(CASE["output_ids"])] * 2
    assert float(timings[0][1]) > 1


def test_thinking_can_be_switched():
    log = run_chat(f"{QUESTION}\n/clear\n/think\n{QUESTION}\n", "--no-think").stderr.decode()
    first, second, _ = re.split(r"\[\d+ tokens.*\]", log)
    assert REASONING not in first and REASONING in second


def test_turns_accumulate_until_the_context_is_full():
    result = run_chat(f"{QUESTION}\n" * 20, "--max-seq-len", str(3 * len(CASE["prompt_ids"])))
    assert result.returncode == 1
    assert b"cut off at the limit" in result.stderr and b"/clear starts again" in result.stderr


class Terminal:
    def __init__(self, *args):
        self.fd, child_fd = pty.openpty()
        self.process = subprocess.Popen(
            [GALLOP, "chat", "--temperature", "0", *args],
            stdin=child_fd,
            stdout=child_fd,
            stderr=child_fd,
            env={**os.environ, "TERM": "xterm"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(child_fd)
        self.unread = b""

    def read_until(self, pattern):
        while not (match := re.search(pattern.encode(), self.unread)):
            assert select.select([self.fd], [], [], 60)[0], self.unread
            self.unread += os.read(self.fd, 65536)
        output, self.unread = self.unread[: match.end()], self.unread[match.end() :]
        return output.decode().replace("\r", "")

    def wait_for_blocking_read(self):
        """libedit misses a signal that comes between its echo and its next read."""
        while ") S " not in Path(f"/proc/{self.process.pid}/stat").read_text():
            assert self.process.poll() is None
            select.select([], [], [], 0.001)

    def send_keys(self, keys):
        self.read_until(r"(^|\n|\[0m)> ")
        while termios.tcgetattr(self.fd)[3] & termios.ICANON:
            select.select([], [], [], 0.001)
        os.write(self.fd, keys.encode())


@pytest.fixture
def terminal():
    opened = []
    yield lambda *args: opened.append(Terminal(*args)) or opened[-1]
    for session in opened:
        session.process.kill()
        session.process.wait()
        os.close(session.fd)


def test_editing_history_and_ctrl_c_at_the_prompt(terminal):
    session = terminal()
    session.send_keys("abandoned")
    session.read_until("abandoned")
    session.wait_for_blocking_read()
    os.write(session.fd, b"\x03")
    session.send_keys(f"{QUESTION[1:]}é\x7f\x01{QUESTION[0]}\r")  # Backspace, then Ctrl-A
    assert ANSWER in session.read_until(r"tok/s.*\]")
    session.send_keys("/clear\r")
    session.send_keys("\x1b[A\x1b[A\r")
    assert ANSWER in session.read_until(r"tok/s.*\]")
    session.send_keys("\x04")
    assert session.process.wait(60) == 0


def test_a_paste_is_one_message(terminal):
    session = terminal("--max-seq-len", "16")
    session.send_keys("x\r" * 40 + "end")
    assert "conversation is" not in session.read_until("end")
    os.write(session.fd, b"\r")
    assert int(re.search(r"is (\d+) tokens", session.read_until("starts again\r"))[1]) > 80


def test_ctrl_c_cancels_the_response_and_the_chat_continues(terminal, tmp_path):
    # Random weights, and no EOS token.
    config = (DEMO / "target" / "config.json").read_text()
    (tmp_path / "config.json").write_text(re.sub(r'(embeddings": )\d+', r"\g<1>100000", config))
    for name in "tokenizer.json", "chat_template.jinja":
        (tmp_path / name).symlink_to(DEMO / "target" / name)
    config = re.sub(r'(eos_token_id": )\d+', r"\1null", (tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(config)
    session = terminal(tmp_path, "--random-weights", "--temperature", "50", "--seed", "1")
    session.send_keys("Go\r")
    text = session.read_until(r"(?s).{3000}[a-z]")
    os.write(session.fd, b"\x03")
    session.read_until(r"; stopped\]")
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", text.split("Go", 1)[1])
    session.send_keys("/exit\r")
    assert session.process.wait(60) == 0
