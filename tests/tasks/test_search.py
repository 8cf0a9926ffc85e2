"""glisk search and a long glisk ask: the index on tiny models, and finding on real ones."""

import json
import os
import shutil
import sqlite3
from pathlib import Path

import pytest
import skimage.data
from PIL import Image
from support.checkpoints import dual_encoders
from support.media import pdfs
from support.media.visual import picture, text_pdf, video
from support.paths import TESTS

import glisk
from glisk import InputError, ModelError
from glisk.cli import main
from glisk.tasks.search import updating
from glisk.tasks.search.passages import PASSAGE_BYTES, passages
from glisk.tasks.search.reader import FileReader

real = pytest.mark.xdist_group("minilm")
TOPICS = [
    "The boiler is serviced every March by an engineer from the heating company.",
    "Bicycles must be kept in the shed behind the house, and never on the stairs.",
    "The rent is due on the first day of each month, by standing order.",
]
PAGE = (612, 200)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setenv("HF_HOME", constants.HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    return Path("in")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return str(dual_encoders.write("siglip", tmp_path_factory.mktemp("siglip")))


@pytest.fixture
def search(small):
    return lambda *given, **options: glisk.search(
        "in", *given, model=small, text_model=small, **options
    )


@pytest.fixture
def read(monkeypatch):
    """The names of the files that have been read."""
    names = []
    original = FileReader.read

    def noting(self, name, *rest):
        names.append(Path(name).name)
        return original(self, name, *rest)

    monkeypatch.setattr(FileReader, "read", noting)
    return names


def index_file():
    (path,) = Path("cache/glisk/search").iterdir()
    return path


@pytest.mark.parametrize("text", ["word " * 1000, "語" * 3000, "a\n" * 999 + "x" * 5000, "", " \n"])
def test_passages_are_short_and_leave_nothing_out(text):
    covered = 0
    for offset, passage in passages(text):
        assert len(passage.encode()) <= PASSAGE_BYTES and not text[covered:offset].strip()
        covered = offset + len(passage)
    assert not text[covered:].strip()


def test_only_what_is_new_is_read_and_what_is_gone_is_forgotten(folder, search, read, caplog):
    for seed in range(3):
        picture(40, 40, seed).save(folder / f"{seed}.png")
    (folder / "note.txt").write_text("The gate's code is ZK-4471.")
    (folder / "bad.jpg").write_bytes(b"\xff\xd8\xff junk")
    (folder / ".hidden.txt").write_text("Secret.")
    assert len(search("anything")) == 4 and len(read) == 5
    assert caplog.text.count("bad.jpg") == 1
    assert index_file().stat().st_mode & 0o777 == 0o600 and len(list(folder.iterdir())) == 6
    read.clear()
    (folder / "0.png").unlink()
    (folder / "note.txt").write_text("\n\nThe gate is open.")
    results = search("anything")
    assert read == ["note.txt"] and caplog.text.count("bad.jpg") == 1
    assert sorted(each.place for each in results) == ["in/1.png", "in/2.png", "in/note.txt, line 3"]
    with sqlite3.connect(index_file()) as database:
        assert not database.execute("SELECT rowid FROM words('4471')").fetchall()
    search(rebuild=True)
    assert len(read) == 5


def test_an_interrupted_run_goes_on(folder, search, read, monkeypatch):
    for seed in range(6):
        picture(40, 40, seed).save(folder / f"{seed}.png")
    original = updating.read_files

    def interrupted(reader, paths):
        yield from original(reader, list(paths)[:4])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(updating, "read_files", interrupted)
        search()
    read.clear()
    assert len(search("anything")) == 6 and sorted(read) == ["4.png", "5.png"]


@pytest.mark.parametrize(
    "query", ['"NEAR(a b)* OR -', "zk-4471", "浜辺", "'; DROP TABLE words", "\udcff"]
)
def test_a_query_is_only_text(folder, search, query):
    (folder / "a.txt").write_text("ZK-4471 and 白い浜辺の犬")
    (folder / "b.txt").write_text("ZK-4417 and 白い海辺の猫")
    best, _ = search(query)
    assert best.file == "in/a.txt" or query not in ("zk-4471", "浜辺")


def test_the_commands_outputs(folder, small, capsys):
    name = os.fsdecode(b'<img src=x onerror="a()">\xff.png')
    picture(40, 40).save(folder / name, "PNG")
    picture(40, 40).point(lambda level: level // 8 * 8).save(folder / "twin.png")
    (folder / "a.pdf").write_bytes(text_pdf(TOPICS[:1], PAGE))
    (folder / "a.mov").write_bytes(video([picture(64, 48, seed // 20 + 5) for seed in range(40)]))
    command = ["search", "in", "-m", small, "--text-model", small, "--json"]
    assert main([*command, "<b>boiler", "-o", "sheet.html"]) == 0
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [row["score"] for row in rows] == sorted((row["score"] for row in rows), reverse=True)
    assert sorted((row["start"], row["end"]) for row in rows if "start" in row) == [(0, 2), (2, 4)]
    (page,) = (row for row in rows if "page" in row)
    assert (page["page"], page["snippet"]) == (1, TOPICS[0])
    sheet = Path("sheet.html").read_text()
    assert sheet.count("<img") == 5 and "&lt;img src=x" in sheet and "<b>boiler" not in sheet
    assert main([*command, "--like", f"in/{name}", "--top", "1"]) == 0
    assert json.loads(capsys.readouterr().out)["file"] == "in/twin.png"
    Path("sheet.html").write_text("Mine.")
    assert main([*command, "boiler", "-o", "sheet.html"]) == 1
    assert main(["batch", "in", "--embed", "--per-page", "-m", small, "-o", "v.jsonl"]) == 0
    assert glisk.search("v.jsonl", like="in/twin.png")[0].file == "twin.png"


def test_mistakes_are_named(folder, search, small, tmp_path):
    (folder / "a.txt").write_text("Words.")
    for call, cause in [
        (lambda: glisk.search("absent", "a"), "no folder or file absent"),
        (lambda: search(" "), "some words"),
        (lambda: search("a", like="in/a.txt"), "not both"),
        (lambda: search(like="absent.png"), "absent.png: cannot read"),
        (lambda: search("a", top=0), "top"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()
    search("a")
    with sqlite3.connect(index_file()) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match="newer Glisk"):
        search("a")
    index_file().write_bytes(b"junk" * 999)
    with pytest.raises(InputError, match="--rebuild"):
        search("a")
    own = shutil.copytree(small, tmp_path / "own")
    glisk.search("in", "a", text_model=own)
    shutil.rmtree(own)
    with pytest.raises(ModelError, match="weights have changed"):
        glisk.search("in", "a", text_model=dual_encoders.write("clip", own))


@real
def test_photos_moments_pages_and_numbers_are_found_in_one_list(folder):
    photos = {
        name: Image.fromarray(getattr(skimage.data, name)())
        for name in ("chelsea", "coffee", "rocket", "astronaut")
    }
    for name in ("chelsea", "coffee"):
        photos[name].save(folder / f"{name}.jpg")
    frames = [photos[name].resize((320, 240)) for name in ("rocket", "astronaut") for _ in range(6)]
    (folder / "launch.mov").write_bytes(video(frames, fps=2))
    (folder / "rules.pdf").write_bytes(text_pdf(TOPICS, PAGE))
    for number in (4471, 4417, 7144):
        (folder / f"{number % 100}.md").write_text(f"Invoice INV-{number} for gardening work.")
    for query, place in {
        "A cat": "chelsea.jpg",
        "a cup of espresso": "coffee.jpg",
        "an astronaut in an orange suit": "launch.mov, 0:03 to 0:06",
        "where can I leave my bike?": "rules.pdf, page 2",
        "INV-4417": "17.md, line 1",
    }.items():
        assert glisk.search("in", query)[0].place == f"in/{place}"


@real
def test_speech_and_scans_are_read_when_asked_for(folder, caplog):
    shutil.copy(TESTS / "voices" / "station.ogg", folder)
    pdfs.sign("Parcels go to", "locker QX-7781").save(folder / "sign.png")
    (folder / "rules.txt").write_text("\n".join(TOPICS))
    with caplog.at_level("INFO", "glisk"):
        assert len(glisk.search("in", "train")) == 2
    assert "--speech adds it" in caplog.text and "--ocr adds them" in caplog.text
    heard = glisk.search("in", "when does the train leave?", speech=True, ocr=True)[0]
    assert heard.file == "in/station.ogg" and heard.end > heard.start
    assert "QX-7781" in glisk.search("in", "QX-7781")[0].snippet


@real
def test_ask_reads_the_best_parts_of_what_does_not_fit(folder, tiny, script, capsys):
    filler = [
        f"Section {number} describes the paint of room {number} in detail." for number in range(300)
    ]
    (folder / "long.pdf").write_bytes(text_pdf([*filler[:36], TOPICS[0], *filler[36:]], PAGE))
    lines = [f"[{at}:00-{at}:09] {text}" for at, text in enumerate([*filler, TOPICS[0], *filler])]
    Path("talk.txt").write_text("\n".join(lines))
    for source, place in [
        ("in/long.pdf", "in/long.pdf, page 37"),
        ("in", "page 37"),
        ("talk.txt", "talk.txt, 29"),
    ]:
        assert (
            main(["ask", source, "When is the boiler serviced?", "-m", str(tiny("qwen3_vl"))]) == 0
        )
        script.assert_shown(TOPICS[0], "When is the boiler serviced?")
        out, err = capsys.readouterr()
        assert out == "Fine.\n" and place in err.splitlines()[-1]
