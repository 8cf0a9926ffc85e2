"""What was released keeps working: its interface, and the files that it wrote."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import interface
from support.checkpoints.audio_models import audio_model
from support.checkpoints.oracle import greedy
from support.media.visual import user
from support.paths import TESTS
from support.server.browser import browser, needs_browser
from support.server.serving import serve

from glisk.api.openai import protocol
from glisk.backends.cpu.ops import CpuOps
from glisk.backends.cpu.packed import PackedFile
from glisk.cli import main
from glisk.cli.arguments import parse
from glisk.engine.offload.folder import FolderStore
from glisk.loading import identity

RELEASED = TESTS / "released"
SECOND = RELEASED / "a193a53"
# Makes the browser's database as the second release left it.
STORE_CHATS = """
const [chats, done] = arguments, request = indexedDB.open("glisk", chats.version);
for (const entry of chats.attachments.flatMap(row => row.attachments)) {
  const {bytes, name, type} = entry.file;
  entry.file = new File([new Uint8Array(bytes)], name, {type});
}
request.onupgradeneeded = () => {
  for (const name of ["turns", "attachments"]) {
    const store = request.result.createObjectStore(name, {keyPath: ["chat", "id"]});
    for (const row of chats[name]) store.put(row);
  }
};
request.onsuccess = () => done(request.result.close());
"""


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the released files, as the working folder."""
    folder = shutil.copytree(RELEASED, tmp_path / "released").resolve()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("GLISK_KERNELS", "portable")
    return folder


@pytest.fixture(scope="module")
def facts(tiny):
    return interface.facts(tiny("qwen3_vl"))


def lines_of(path):
    return {line for line in path.read_text().splitlines() if line and not line.startswith("#")}


@pytest.mark.xdist_group("released interface")
@pytest.mark.parametrize("release", [RELEASED, SECOND], ids=["6e69a7b", "a193a53"])
def test_names_flags_routes_reply_fields_and_metrics(facts, release):
    promised = lines_of(release / "interface.txt")
    assert len(promised) > 500
    # A random model decides whether a segment is decoded again, at a temperature that is not 0.
    for fact in [fact for fact in facts if ".segments[].temperature: " in fact]:
        facts = facts | {f"{fact.rpartition(' ')[0]} {kind}" for kind in ("int", "float")}
    missing = promised - facts - lines_of(RELEASED / "exceptions.txt")
    # A flag that no longer lists its choices must still take each of them.
    choices = {fact for fact in missing if re.fullmatch(r"glisk serve -\S+ \S+", fact)}
    assert missing == choices
    assert all(parse(fact.split()[1:]).command == "serve" for fact in choices)


def test_request_fields():
    for name, fields in json.loads((RELEASED / "request_fields.json").read_text()).items():
        assert set(fields) <= set(getattr(protocol, name).model_fields)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
def test_a_batch_resumes(stored, capsys, name):
    """The release was stopped in its second row, with its files in /data."""
    job = Path(f"{name}.job.json")
    job.write_text(job.read_text().replace('"/data/', f'"{stored}/'))
    whole_rows = Path(name).read_bytes().rpartition(b"\n")[0]
    command = ["batch", "pictures", "-o", name, "-m", "model", "-p", "What?", "--dtype", "float32"]
    assert main([*command, "--max-tokens", "5"]) == 1
    assert "another max_tokens" in capsys.readouterr().err
    assert main([*command, "--max-tokens", "4"]) == 0
    assert "2 rows (1 were there already)" in capsys.readouterr().err
    resumed = Path(name).read_bytes()
    assert main([*command, "--max-tokens", "4", "--overwrite"]) == 0
    assert resumed.startswith(whole_rows) and resumed == Path(name).read_bytes()


@pytest.mark.parametrize("command", (SECOND / "commands.txt").read_text().splitlines())
def test_a_batch_of_the_second_release_resumes(stored, capsys, caplog, command):
    """Its last row is deleted, and the file of its first has since changed."""
    shutil.copytree("a193a53", ".", dirs_exist_ok=True)
    words = command.split()
    table = Path(words[words.index("-o") + 1])
    job = Path(f"{table}.job.json")
    job.write_text(job.read_text().replace('"/data/', f'"{stored}/'))
    kept = b"".join(table.read_bytes().splitlines(keepends=True)[:-1])
    table.write_bytes(kept)
    shutil.copy("pictures/b.png", "pictures/a.png")
    for already in (1, 2):
        assert main([*words, "--dtype", "float32"]) == 0
        assert f"2 rows ({already} were there already), 0 new errors" in capsys.readouterr().err
        assert table.read_bytes().startswith(kept) and table.read_bytes() != kept
    assert ("confidence has another scale" in caplog.text) == ("--confidence" in words)


def test_a_transcripts_json_keeps_its_fields(load):
    released = json.loads((SECOND / "speech.json").read_text())
    llm = load(audio_model("whisper"), dtype="float32")
    transcript = llm.transcribe(SECOND / "speech.flac", language="en", timestamps="word")
    ours = json.loads(transcript.to("json"))
    paths = [{field.split(":")[0] for field in interface.fields(each)} for each in (released, ours)]
    assert paths[0] <= paths[1]
    assert all(ours[name] == released[name] for name in ("version", "duration", "language"))


@needs_browser
def test_the_pages_chats_open(tiny):
    chats = json.loads((SECOND / "chats.json").read_text())
    with serve(tiny("qwen3_vl")) as server, browser() as page:
        page.driver.get(f"{server.url}/version")
        page.driver.execute_async_script(STORE_CHATS, chats)
        page.driver.get(server.url)
        page.wait("#composer")
        page("#earlier").click()
        page.button("Say One", "#chats").click()
        page.wait(".user img")
        assert page.texts(".user p") == ["Say One", "Say **Two**"]
        assert page.texts(".text") == ["One", "Two"]


def test_cache_entries_open(stored):
    store = FolderStore(Path("cache"), 1 << 20)
    paths = list(Path("cache").glob("entries/*/*"))
    assert paths and all(store.get(bytes.fromhex(path.name)) for path in paths)


@pytest.mark.parametrize("recipe", [1, 2])
def test_cache_entries_are_used_only_with_their_own_arithmetic(stored, load, monkeypatch, recipe):
    monkeypatch.setattr(identity, "RECIPE_VERSION", recipe)
    monkeypatch.setattr(identity.metadata, "version", lambda _: "0.1.0")
    warm, cold = load("model", dtype="float32", cache_dir="cache"), load("model", dtype="float32")
    picture = Path("pictures/a.png")
    for messages in (user(picture, "What is in this picture here?"), user("And", picture)):
        ours, fresh = (llm.chat(messages, greedy(8))[0].outputs[0] for llm in (warm, cold))
        assert ours.token_ids == fresh.token_ids
        assert ours.cumulative_logprob == pytest.approx(fresh.cumulative_logprob, abs=1e-4)
    stats = warm._runtime.engine.stats
    assert (stats.blocks_loaded > 0, stats.pieces_encoded == 0) == (recipe == 1, recipe == 1)


def test_the_integer_path_does_not_take_the_releases_entries_for_its_own():
    """The release chose 8-bit activations by shape, so some checkpoints had other bits."""
    released = "cpu {} portable".format
    assert CpuOps("float32", 1, "portable").arithmetic == released("float32")
    for dtype in ("auto", "int8", "int4"):
        assert CpuOps(dtype, 1, "portable").arithmetic != released(dtype)


def test_packed_weights_open_only_with_their_stamp(stored):
    fresh = np.zeros(3, np.uint8)
    kept = PackedFile(Path("packed"), "model", "stamp").get("layer", lambda: fresh)
    assert kept.tolist() == list(range(100))
    assert PackedFile(Path("packed"), "model", "other").get("layer", lambda: fresh) is fresh
