"""glisk batch"""

import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.media.visual import encoded, image_part, movie, picture, user
from support.server.serving import until

from glisk import SamplingParams
from glisk.batch.manifest import read_manifest
from glisk.batch.tables import CsvFormat
from glisk.cli import main
from glisk.tasks.output.files import output_lock

SCHEMA = {
    "properties": {"file": {"enum": ["=1+1"]}, "n": {"const": -3}, "tags": {"const": ["a", "é"]}},
    "required": ["file", "n", "tags"],
}


@pytest.fixture
def batch(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/deep").mkdir(parents=True)
    for seed, name in enumerate(["a.png", "b, é.jpg", "deep/=c.png"]):
        picture(60, 40, seed).save(f"in/{name}")
    Path("schema.json").write_text(json.dumps(SCHEMA))

    def words(source, output, *flags):
        return ["batch", source, "--output", output, "--model", str(tiny("qwen3_vl")), *flags]

    def run(*args):
        return main(words(*args))

    run.words = words
    return run


def rows(name):
    with Path(name).open(newline="") as file:
        return list(csv.DictReader(file) if name.endswith("csv") else map(json.loads, file))


ASK = "--prompt", "What?", "--max-tokens", "6"


def test_a_folder(batch, load, capsys):
    Path("in/__MACOSX").mkdir()
    for name in (
        ".DS_Store",
        "._a.png",
        "Thumbs.db",
        "__MACOSX/a.png",
        "notes.txt",
        os.fsdecode(b"\xff.png"),
    ):
        Path("in", name).write_text("junk")
    Path("in/clip.mov").write_bytes(movie(64, 64, 4, 2).content)
    Path("in/deep/loop").symlink_to("..")
    for _ in range(2):
        assert batch("in", "in/out.jsonl", *ASK) == 3
        found = {row["file"]: row for row in rows("in/out.jsonl")}
        assert len(rows("in/out.jsonl")) == 6
    assert list(found) == [
        "a.png",
        "b, é.jpg",
        "clip.mov",
        "deep/=c.png",
        "notes.txt",
        "\udcff.png",
    ]
    assert ["error" in row for row in found.values()] == [False] * 4 + [True] * 2
    expected = load("qwen3_vl").chat(
        user(Path("in/a.png"), "What?"), SamplingParams(temperature=0, max_tokens=6)
    )
    assert found["a.png"] == {
        "file": "a.png",
        "answer": expected[0].outputs[0].text.strip(),
        "truncated": True,
    }
    assert "1 of 6, 0:00:" in capsys.readouterr().err


def test_a_pattern_and_a_schema(batch):
    assert batch("in/**/*.png", "out.csv", "--prompt", "?", "--schema", "schema.json") == 0
    cells = {"answer.file": "'=1+1", "n": "-3", "tags": '["a", "é"]', "error": ""}
    assert rows("out.csv") == [{"file": name} | cells for name in ("in/a.png", "in/deep/=c.png")]
    assert batch("in/a.png", "out.jsonl", "--prompt", "?", "--schema", "schema.json") == 0
    assert rows("out.jsonl")[0]["answer"] == {"file": "=1+1", "n": -3, "tags": ["a", "é"]}
    assert batch("in/a.png", "short.jsonl", *ASK, "--schema", "schema.json") == 1
    assert "cut short" in rows("short.jsonl")[0]["error"]


def test_per_page_has_no_limit_on_pages(batch):
    pages = [picture(20, 20, seed) for seed in range(3)]
    Path("in/scan.pdf").write_bytes(
        encoded(pages[0], "PDF", save_all=True, append_images=pages[1:])
    )
    assert batch("in/scan.pdf", "out.jsonl", *ASK, "--per-page", "--media-limits.pages", "2") == 0
    assert [row["page"] for row in rows("out.jsonl")] == [1, 2, 3]
    assert len({row["answer"] for row in rows("out.jsonl")}) == 3


def test_a_manifest_has_its_own_prompts_and_may_repeat_a_file(batch, capsys):
    Path("in/list.csv").write_text(
        "ID,Image,Question\n1,a.png,Why?\n1,a.png,Why?\n2,deep\\=c.png,\n3,gone.png,\n"
    )
    assert batch("in/list.csv", "out.csv", *ASK) == batch("in/list.csv", "out.csv", *ASK) == 3
    found = rows("out.csv")
    assert [(row["id"], row["prompt"], bool(row["answer"])) for row in found] == [
        ("1", "Why?", True),
        ("1", "Why?", True),
        ("2", "", True),
        ("3", "", False),
    ]
    assert "No such file" in found[3]["error"]
    Path("in/list.csv").write_text("ID,Image,Question\n1,a.png,How?\n")
    assert batch("in/list.csv", "out.csv", *ASK) == 1
    assert "no longer has" in capsys.readouterr().err


def test_an_openai_batch_file(batch):
    body = {
        "model": "gpt-4o",
        "messages": user(image_part(picture(40, 40)), "What?"),
        "max_tokens": 3,
    }
    lines = [
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body},
        {"custom_id": "b", "url": "/v1/completions", "body": {"prompt": "Once"}},
        {"custom_id": "c", "url": "/v1/images", "body": {}},
        {"custom_id": "d", "body": body | {"max_tokens": 100_000}},
    ]
    Path("requests.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert batch("requests.jsonl", "out.jsonl") == batch("requests.jsonl", "out.jsonl") == 3
    a, b, c, d = rows("out.jsonl")
    assert (a["custom_id"], a["error"], a["response"]["body"]["usage"]["completion_tokens"]) == (
        "a",
        None,
        3,
    )
    assert (
        b["response"]["body"]["object"] == "text_completion"
        and "/v1/images" in c["error"]["message"]
    )
    assert d["error"]["code"] == "400" and "maximum context length" in d["error"]["message"]
    assert batch("requests.jsonl", "other.jsonl", "--prompt", "?") == 1


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_killed_and_resumed(batch, name):
    for seed in range(150):
        picture(90, 90, seed).save(f"in/{seed}.png")
    flags = "--prompt", "What?", "--max-tokens", "60", "--max-num-seqs", "2"
    assert batch("in", f"whole-{name}", *flags) == 0
    whole, output = Path(f"whole-{name}").read_bytes(), Path(name)
    for size in (0.1 * len(whole), 0.4 * len(whole)):
        with subprocess.Popen(
            [sys.executable, "-m", "glisk", *batch.words("in", name, *flags)]
        ) as process:
            until(
                lambda least=size: output.exists() and output.stat().st_size > least,
                120,
            )
            process.kill()
        assert process.returncode == -9 and output.stat().st_size < len(whole)
        os.truncate(output, output.stat().st_size - 7)  # A half-written last line.
    assert batch("in", name, *flags) == 0
    assert output.read_bytes() == whole


@pytest.mark.parametrize(
    "text", ["=A1", "+1", "-2+3", "@SUM(1)", "\t=1", "\r=1", "  =1", "\uff1d1"]
)
def test_formulas_stay_text(text):
    table = CsvFormat(["file"], [text])
    content = table.header + table.line({"file": text, "answer": {text: text}, "error": text})
    assert list(csv.reader(io.StringIO(content.decode(), ""))) == [
        ["file", f"'{text}", "error"],
        [f"'{text}"] * 3,
    ]


def test_another_job_is_noticed_and_the_output_left_alone(batch, tiny, capsys):
    assert batch("in", "out.csv", *ASK) == 0
    before = Path("out.csv").read_bytes()
    for flag, value in [
        ("prompt", "Who?"),
        ("schema", "schema.json"),
        ("model", tiny("qwen2_vl")),
        ("dtype", "float32"),
    ]:
        assert batch("in", "out.csv", *ASK, f"--{flag}", str(value)) == 1
        assert f"made with another {flag};" in capsys.readouterr().err
    with output_lock(Path("out.csv")):
        assert batch("in", "out.csv", *ASK) == 1 and "another command" in capsys.readouterr().err
    Path("bad.json").write_text('{"type": "nonsense"}')
    assert batch("in", "out.csv", *ASK, "--overwrite", "--schema", "bad.json") == 1
    Path("out.csv.job.json").unlink()
    assert batch("in", "out.csv", *ASK) == 1 and "no record of its job" in capsys.readouterr().err
    assert Path("out.csv").read_bytes() == before
    assert batch("in", "out.csv", *ASK, "--prompt", "Who?", "--overwrite") == 0
    assert len(rows("out.csv")) == 3 and Path("out.csv").read_bytes() != before


CLEAN = 'file,prompt\né.png,"What, and why?"\nb.png,Who?\n'


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        "sep=;\nFile Name;PROMPT\né.png;What, and why?\n;\nb.png;Who?".encode(),
        "Bills, May\n\n Path \tprompt\t\né.png \tWhat, and why?\t\n\nb.png\tWho?\t\n\n".encode(),
        'Prompt, "file"\n"What, and why?", é.png\nWho?, b.png\n'.encode(),
    ],
)
def test_manifests_as_people_save_them(tmp_path, content):
    (tmp_path / "list.csv").write_bytes(content)
    expected = [{"file": "é.png", "prompt": "What, and why?"}, {"file": "b.png", "prompt": "Who?"}]
    assert list(read_manifest(tmp_path / "list.csv")) == expected


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [
        ("cp1251", "Что это?"),
        ("cp1252", "Quel est le montant à payer ?"),
        ("cp1252", "Wie groß ist die Tür?"),
        ("gb18030", "这张图片里有什么"),
        ("cp932", "これは何ですか"),
        ("utf-8", "Что это?"),
    ],
)
def test_a_manifest_in_a_local_code_page(tmp_path, encoding, prompt):
    (tmp_path / "list.csv").write_bytes(f'file,prompt\nb.png,"{prompt}"\n'.encode(encoding))
    assert list(read_manifest(tmp_path / "list.csv")) == [{"file": "b.png", "prompt": prompt}]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_the_first_accent_may_come_late_in_a_manifest(tmp_path, encoding):
    text = "file,prompt\n" + "a.png,What?\n" * 30_000 + "b.png,Où est le café?\n"
    (tmp_path / "list.csv").write_bytes(text.encode(encoding))
    *_, last = read_manifest(tmp_path / "list.csv")
    assert last == {"file": "b.png", "prompt": "Où est le café?"}


def test_a_code_page_is_a_guess_and_is_named_once(batch, caplog):
    Path("in/list.csv").write_bytes("file,prompt\na.png,Что это?\n".encode("cp1251"))
    assert batch("in/list.csv", "out.jsonl", "--max-tokens", "1") == 0
    assert caplog.text.count("is read as Windows-1251; if that is wrong, name its --encoding") == 1


def test_an_encoding_can_be_named(batch):
    Path("in/list.csv").write_bytes("file,prompt\na.png,Co to je Čeňku?\n".encode("cp1250"))
    assert batch("in/list.csv", "out.jsonl", "--max-tokens", "1", "--encoding", "cp1250") == 0
    assert rows("out.jsonl")[0]["prompt"] == "Co to je Čeňku?"


@pytest.mark.parametrize(
    "flags",
    [
        ["--max-model-len", "40"],
        ["--kv-cache-memory-bytes", "100k"],
        ["--device", "torch-cpu"],
    ],
)
def test_a_resumed_batch_refuses_what_would_change_its_rows(batch, capsys, flags):
    assert batch("in", "out.jsonl", *ASK) == batch("in", "out.jsonl", *ASK, "--device", "cpu") == 0
    assert batch("in", "out.jsonl", *ASK, *flags) == 1
    assert f"another {flags[0][2:].replace('-', '_')};" in capsys.readouterr().err


def test_a_resumed_batch_refuses_an_edited_template(batch, tiny, capsys):
    template = (tiny("qwen3_vl") / "chat_template.jinja").read_text()
    for status, text in enumerate([template, "Be brief. " + template]):
        Path("template.jinja").write_text(text)
        assert batch("in", "out.jsonl", *ASK, "--chat-template", "template.jinja") == status
    assert "another chat_template_text" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("list.csv", "scan,kind\na.png,chart\nb.png,image\nc.png,chart\n", "only titles"),
        ("list.csv", "in/a.png\nimage\nin/b.png\n", "only titles"),
        ("list.csv", "a.png\nb.png\n", "no column of files"),
        ("list.csv", "file,prompt\na.png,What, and why?\n", "line 2: it has more cells"),
        ("list.csv", 'file,prompt\na.png,"What\nb.png,Who\n', "line 3: unexpected end"),
        ("list.csv", "file,prompt\n,Who?\n", "line 2: it names no file"),
        ("list.csv", "file\n", "has no files"),
        ("list.jsonl", '{"file": "a.png"}\n{"file": \n', "line 2"),
        ("list.jsonl", '{"name": "a.png"}\n', "line 1: it needs a string as its file"),
    ],
)
def test_a_faulty_manifest_is_named_before_any_work(batch, capsys, name, content, cause):
    Path(name).write_text(content)
    assert batch(name, "out.jsonl", *ASK) == 1
    assert cause in capsys.readouterr().err and not Path("out.jsonl").exists()
