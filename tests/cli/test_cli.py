"""The `glisk` command."""

import io
import re
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import CancelledError

import pytest
from PIL import Image
from support.media.visual import encoded, movie, picture, user
from support.server.serving import until, website

from glisk import SamplingParams
from glisk.cli import common, main
from glisk.cli.arguments import COMMANDS, parse
from glisk.cli.commands import chat
from glisk.cli.common import Assistant
from glisk.models.decoder import Decoder
from glisk.utils import extras


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(70, 50).save("photo.png")
    (tmp_path / "clip.bin").write_bytes(movie(64, 64, 8, 4).content)
    (tmp_path / "scan.pdf").write_bytes(encoded(picture(60, 80), "PDF"))
    (tmp_path / "broken.jpg").write_bytes(b"\xff\xd8\xff and no more")
    return tmp_path


@pytest.mark.parametrize("name", ["clip.bin", "photo.png", "scan.pdf"])
def test_a_url_is_told_by_its_content(files, tiny, capsys, name):
    flags = ["What?", "-m", str(tiny("qwen3_vl")), "--max-tokens", "6", "-q"]
    assert main(["ask", name, *flags]) == 0
    expected = capsys.readouterr().out
    with website(
        dict.fromkeys(["/file", "/file.mp4", "/file.png"], (files / name).read_bytes())
    ) as site:
        for path in ("/file", "/file.mp4", "/file.png"):
            assert (
                main(["ask", site.url + path, *flags, "--allowed-media-domains", "127.0.0.1"]) == 0
            )
            assert capsys.readouterr().out == expected


def test_ask_streams_the_answer_to_stdout_and_timings_to_stderr(files, tiny, load, capsys):
    names = ["photo.png", "clip.bin", "scan.pdf"]
    assert (
        main(
            [
                "ask",
                *names,
                "--model",
                str(tiny("qwen3_vl")),
                "What?",
                "--max_tokens=12",
                "--num-frames",
                "2",
            ]
        )
        == 0
    )
    conversation = user(*(files / name for name in names), "What?")
    params, reading = SamplingParams(temperature=0, max_tokens=12), {"video": {"num_frames": 2}}
    expected = load("qwen3_vl").chat(conversation, params, media_io_kwargs=reading)[0]
    printed = capsys.readouterr()
    assert printed.out == expected.outputs[0].text.lstrip() + "\n"
    assert f"{len(expected.prompt_token_ids)} prompt tokens" in printed.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["missing.png", "What?"], "missing.png: cannot read the file: No such file"),
        (["broken.jpg", "What?"], "broken.jpg: the JPEG image is damaged"),
        (["/dev/null", "What?"], "not a regular file"),
        (["photo.png"], "put a question after"),
        (["x" * 5000], "maximum context length is 4096"),
        (["What?", "--model", "./nowhere"], "no folder ./nowhere"),
        (["What?", "--model", "."], "config.json"),
        (["What?", "--dtype", "int3"], "dtype must be"),
        (["What?", "--threads", "many"], "--threads: invalid int"),
    ],
)
def test_a_mistake_gets_one_line_and_a_non_zero_exit(files, tiny, words, cause):
    command = [sys.executable, "-m", "glisk", "ask", "--model", str(tiny("qwen2_vl")), *words]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0 and result.stdout == ""
    assert cause in result.stderr and result.stderr.count("\n") == 1


def test_a_model_that_cannot_be_downloaded(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, "-m", "glisk", "ask", "Hi", "--model", "nobody/nothing"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.startswith(
        "glisk: cannot download nobody/nothing"
    )
    assert result.stderr.count("\n") == 1


def test_a_taken_port_is_reported_before_the_model_is_opened(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "./nowhere", "--port", str(taken.getsockname()[1])]) == 1
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err


def test_a_vllm_launch_line():
    line = (
        "serve my_org/my_model --served_model_name a b --max-model-len 8K "
        "--trust-remote-code -tp 1 "
        "--limit-mm-per-prompt.image 0.004k --limit_mm_per_prompt.video=0 "
        "--media-io-kwargs.video.num_frames 8 "
        '--no-enable_prefix_caching --mm-processor-kwargs {"max_pixels":1.5} '
        "--gpu-memory-utilization=0.9"
    )
    given = parse(line.split())
    assert (given.served, given.served_model_name, given.max_model_len) == (
        ["my_org/my_model"],
        ["a", "b"],
        8192,
    )
    assert (given.limit_mm_per_prompt, given.media_io_kwargs) == (
        {"image": 4, "video": 0},
        {"video": {"num_frames": 8}},
    )
    assert (given.enable_prefix_caching, given.mm_processor_kwargs) == (False, {"max_pixels": 1.5})


def test_info_shows_a_forced_set(monkeypatch, capsys):
    monkeypatch.setenv("GLISK_KERNELS", "portable")
    assert main(["info"]) == 0
    assert "kernels: portable (" in capsys.readouterr().out


def test_sample_overwrites_nothing_else(files, capsys):
    assert [main(["sample"]), main(["sample"]), main(["sample", "photo.png"])] == [0, 0, 1]
    assert capsys.readouterr().out == "sample.png\n" * 2


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_imports_nothing_heavy(command):
    words = [sys.executable, "-X", "importtime", "-m", "glisk", *command.split(), "--help"]
    imported = set(subprocess.run(words, capture_output=True, text=True, check=True).stderr.split())
    assert "argparse" in imported
    assert not imported & {"numpy", "fastapi", "pydantic"}


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_is_short_and_its_examples_parse(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit):
        parse([*command.split(), "--help"])
    opening, *lines = capsys.readouterr().out.splitlines()
    assert opening == "Examples:" and len(lines) < 50
    for example in lines[: lines.index("")]:
        assert parse(shlex.split(example.partition(">")[0])[1:]).command in COMMANDS


def test_help_for_all_has_the_other_flags(capsys):
    for flag in ("--help", "--help=all"):
        with pytest.raises(SystemExit):
            main(["ask", flag])
        assert ("--kv-cache-memory-bytes" in capsys.readouterr().out) == (flag == "--help=all")


def test_bash_completes_with_no_python(capsys):
    assert main(["completion", "bash"]) == 0
    script = capsys.readouterr().out
    asking = """
        COMP_WORDS=(glisk convert --text-l); COMP_CWORD=2; _shtab_glisk; echo "${COMPREPLY[@]}"
        COMP_WORDS=(glisk convert --to ht); COMP_CWORD=3; _shtab_glisk; echo "${COMPREPLY[@]}"
    """
    line = [shutil.which("bash"), "-c", script + asking]
    done = subprocess.run(line, capture_output=True, text=True, env={"PATH": "/none"})
    assert done.stdout.split() == ["--text-layer", "html"]


def test_advice_names_this_installation(monkeypatch):
    assert extras.install_command("ray") == f"{sys.executable} -m pip install 'glisk[ray]'"
    monkeypatch.setattr(extras, "find_spec", lambda _: None)  # As after `uv tool install`.
    assert extras.install_command("ray") == f"uv pip install -p {sys.executable} 'glisk[ray]'"


def test_chat_reads_a_picture_while_the_question_is_typed(files, tiny, monkeypatch, capsys):
    finished = threading.Event()
    read_ahead = Assistant.read_ahead

    def lines():
        yield "/attach photo.png"
        assert finished.wait(60)
        yield "What?"

    monkeypatch.setattr(
        Assistant, "read_ahead", lambda *given: (read_ahead(*given), finished.set())
    )
    monkeypatch.setattr(chat, "_lines", lines)
    monkeypatch.setattr(
        common, "_timings", lambda output, _: f"{output.metrics.pieces_encoded} new"
    )
    assert main(["chat", "--model", str(tiny("qwen2_vl")), "--max-tokens", "1"]) == 0
    assert capsys.readouterr().err.endswith("\n0 new\n")


def test_chat_stops_reading_a_picture_that_is_taken_off(files, tiny, monkeypatch):
    begun, stopped = threading.Event(), threading.Event()

    def endless(assistant, messages, interrupt):
        begun.set()
        with pytest.raises(CancelledError):
            until(interrupt)
        stopped.set()

    def lines():
        assert begun.wait(60)
        yield "/detach"
        assert stopped.wait(60)

    monkeypatch.setattr(Assistant, "read_ahead", endless)
    monkeypatch.setattr(chat, "_lines", lines)
    assert main(["chat", "photo.png", "--model", str(tiny("qwen2_vl"))]) == 0


def test_chat_attaches_files_reuses_the_caches_and_survives_mistakes(
    files, tiny, monkeypatch, capsys
):
    picture(50, 50).save("my photo.png")
    typed = (
        "One\n/attach missing.png\n/attach broken.jpg\nLost\n"
        "/attach my photo.png\nTwo\n/undo\n//3\n/clear\nOne\n/exit\nNever\n"
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    assert main(["chat", "photo.png", "--model", str(tiny("qwen2_vl")), "--max-tokens", "4"]) == 0
    log = capsys.readouterr().err
    first, second, third, fresh = [
        tuple(map(int, m)) for m in re.findall(r"(\d+) prompt tokens \((\d+) cached", log)
    ]
    assert fresh[0] < first[0] < third[0] < second[0]
    assert second[1] >= first[0] // 16 * 16 > first[1] == 0
    assert "missing.png: cannot read" in log and "broken.jpg: the JPEG image is damaged" in log


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("smolvlm", {"video_pruning_rate": 0.5, "video_pruning_method": "frames"}),
        ("qwen2_5_vl", {"video_pruning_rate": 0.5}),
        ("qwen3_vl", {}),
    ],
)
def test_inspect_counts_what_the_model_gets_and_runs_no_decoder(
    files, tiny, load, monkeypatch, capsys, family, options
):
    names = ["photo.png", "clip.bin", "scan.pdf"]
    conversation = user(*(files / name for name in names), "Hm?")
    expected = load(family, **options).chat(conversation, SamplingParams(max_tokens=1))[0]
    monkeypatch.setattr(Decoder, "forward", None)
    flags = [f"--{name}={value}" for name, value in options.items()]
    assert (
        main(
            ["inspect", *names, "--model", str(tiny(family)), "-p", "Hm?", "-o", "view.png", *flags]
        )
        == 0
    )
    photo, clip, _, total = capsys.readouterr().out.splitlines()
    assert photo.startswith("photo.png: 70x50 becomes") and ("prun" in clip) == bool(options)
    assert total.startswith(f"{len(expected.prompt_token_ids)} prompt tokens")
    assert Image.open("view.png").height > 1500
