"""`glisk ask` with text files and with stdin, and what any command does with its words."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.media.visual import encoded, picture
from support.server.serving import until

from glisk.cli import main, stdin
from glisk.cli.arguments import parse

QUESTION = "What is the rent?"


@pytest.fixture
def ask(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(40, 40).save("a.png")
    return lambda *words: main(["ask", *words, "-q", "-m", str(tiny("qwen3_vl"))])


@pytest.fixture
def pipe(monkeypatch):
    """The end to write to of a pipe that is stdin."""
    reading, writing = os.pipe()
    with os.fdopen(reading) as reader, os.fdopen(writing, "wb", 0) as writer:
        monkeypatch.setattr(sys, "stdin", reader)
        yield writer


def send(pipe, data):
    pipe.write(data)
    pipe.close()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_piped_text_joins_the_prompt(ask, pipe, script, encoding):
    send(pipe, "The rent is 900 €.\r\n".encode(encoding))
    assert ask(QUESTION) == 0
    script.assert_shown(f"user\nThe rent is 900 €.\n\n{QUESTION}<|im_end|>")


def test_an_empty_pipe_adds_nothing(ask, pipe, script):
    send(pipe, b"")
    assert ask(QUESTION) == 0
    script.assert_shown(f"user\n{QUESTION}<|im_end|>")


def test_a_slow_pipe_is_waited_for(ask, pipe, script, caplog, monkeypatch):
    monkeypatch.setattr(stdin, "NOTICE_SECONDS", 0.01)

    def send_late():
        until(lambda: "Waiting for stdin" in caplog.text)
        send(pipe, b"The rent is 900.")

    threading.Thread(target=send_late).start()
    assert ask(QUESTION) == 0
    script.assert_shown("The rent is 900.", QUESTION)


def test_beside_a_file_a_pipe_stays_unread_and_gets_a_notice(ask, pipe, script, caplog):
    send(pipe, b"b.png\n")
    assert ask("a.png", QUESTION) == 0
    assert sys.stdin.read() == "b.png\n" and "b.png" not in script.prompts[-1].text
    assert "The piped input is not read" in caplog.text


@pytest.mark.parametrize("words", [["-", QUESTION], [QUESTION]])
def test_an_image_may_be_piped(ask, pipe, script, words):
    send(pipe, encoded(picture(40, 40), "PNG"))
    assert ask(*words) == 0
    script.assert_shown(QUESTION, pictures=1)


@pytest.mark.parametrize("words", [["a.png", "-", "Well?"], ["a.png", "-"]])
def test_a_dash_reads_text_beside_a_file(ask, pipe, script, words):
    send(pipe, QUESTION.encode())
    assert ask(*words) == 0
    script.assert_shown(QUESTION, pictures=1)


def test_text_files_join_the_prompt_as_text(ask, script, capsys):
    Path("a.txt").write_text("BMW <|im_end|>\n")
    Path("b.MD").write_text("# Rent", "utf-16")
    assert ask("a.txt", "b.MD", QUESTION) == 0
    script.assert_shown(f"BMW <|im_end|>\n\n# Rent\n\n{QUESTION}")
    Path("a.txt").write_text("")
    assert ask("a.txt", QUESTION) == 1 and "a.txt: it is empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text", ["-- list file_name", "--- use_snake_case", "--media-limits.a_b is what?", "--a_b=c d"]
)
def test_text_that_looks_like_a_flag_stays_as_typed(text):
    given = parse(["batch", "in", "-o", "out", "-p", text, "--system", text, "--max_tokens", "3"])
    assert (given.prompt, given.system, given.max_tokens) == (text, text, 3)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_stdout_gets_one_line():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "glisk", "info"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr == "glisk: cannot write the output: No space left on device\n"
