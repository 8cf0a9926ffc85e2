"""What `transcribe`, `inspect`, `sample` and `Transcript.save` replace, and what they leave."""

import resource
import stat
import wave
from pathlib import Path

import pytest
from PIL import Image
from support.checkpoints.audio_models import audio_model
from support.media.visual import picture

from glisk import InputError, Transcript
from glisk.cli import main
from glisk.engine.offload.folder import FolderStore
from glisk.tasks.speech.segments import Segment
from glisk.tasks.speech.transcriber import Transcriber, WindowResult


def segment(number, text):
    return Segment(start=number, end=number + 1, text=f" {text} {number}.", tokens=[])


@pytest.fixture
def transcribe(tmp_path, monkeypatch):
    """Runs the command on a model that hears `transcribe.says` in each of three windows."""
    monkeypatch.chdir(tmp_path)
    for name in ("a.wav", "b.wav"):
        with wave.open(name, "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(bytes(48_000))

    def stream(*_):
        for number in range(3):
            run.windows += 1
            run.meanwhile()
            yield WindowResult([segment(number, run.says)], "en", number + 1)

    def run(*words, model=None):
        return main(["transcribe", *words, "--model", model or str(audio_model("whisper"))])

    run.says, run.windows, run.meanwhile = "Hello", 0, lambda: None
    monkeypatch.setattr(Transcriber, "stream", stream)
    return run


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_a_recording_is_never_replaced(transcribe, capsys, flags):
    before = Path("a.wav").read_bytes()
    assert transcribe("--to", "srt", "--output", "a.wav", "b.wav", *flags, model="./none") == 1
    assert "text never replaces" in capsys.readouterr().err
    Path("a.txt").hardlink_to("a.wav")
    for name in ("a.wav", Path("a.wav").absolute().as_uri()):
        assert transcribe(name, "-o", "a.txt", *flags) == 1
        assert "is an input" in capsys.readouterr().err
    with pytest.raises(InputError, match="text never replaces"):
        Transcript(1).save("a.wav", "vtt")
    assert Path("a.wav").read_bytes() == before


def test_an_untouched_transcript_is_replaced_and_a_corrected_one_is_not(transcribe, capsys):
    assert transcribe("a.wav", "-o", "a.txt") == 0
    transcribe.says = "Yellow"
    assert transcribe("a.wav", "-o", "a.txt") == 0
    assert Path("a.txt").read_text().startswith("Yellow 0.")
    Path("a.txt").write_text("Corrected")
    assert transcribe("a.wav", "-o", "a.txt", model="./none") == 1
    assert "was changed since" in capsys.readouterr().err
    assert Path("a.txt").read_text() == "Corrected"
    assert transcribe("a.wav", "-o", "a.txt", "--overwrite") == 0
    transcribe.meanwhile = lambda: Path("a.txt").write_text("Meanwhile")
    assert transcribe("a.wav", "-o", "a.txt") == 1 and Path("a.txt").read_text() == "Meanwhile"


@pytest.mark.parametrize("name", ["a.txt", "a.srt", "a.vtt", "a.json"])
def test_with_no_record_the_first_difference_decides(transcribe, name):
    Transcript(3.0, "en", [segment(number, "Hello") for number in range(3)]).save(name)
    transcribe.says = "Other"
    assert transcribe("a.wav", "-o", name) == 1
    assert transcribe.windows == 1 + name.endswith(("srt", "vtt"))  # A cue's end awaits the next.
    assert "Hello 2." in Path(name).read_text()
    transcribe.says = "Hello"
    assert transcribe("a.wav", "-o", name) == 0


def test_in_a_folder_a_changed_transcript_is_left(transcribe, capsys):
    assert transcribe("a.wav", "--output", "texts") == 0
    assert Path("texts/a.txt").read_text().startswith("Hello 0.")
    Path("texts/a.txt").write_text("Corrected")
    assert transcribe("a.wav", "b.wav", "--output", "texts") == 3
    assert "texts/a.txt was changed" in capsys.readouterr().err and transcribe.windows == 6
    assert Path("texts/a.txt").read_text() == "Corrected" and Path("texts/b.txt").exists()


def test_an_empty_file_and_dev_null_take_a_transcript(transcribe):
    Path("made").touch()
    assert transcribe("a.wav", "-o", "made") == transcribe("a.wav", "-o", "/dev/null") == 0
    assert "Hello" in Path("made").read_text() and Path("/dev/null").is_char_device()


def test_a_write_that_fails_leaves_the_earlier_transcript(tmp_path):
    path = tmp_path / "a.txt"
    Transcript(1, "en", [segment(0, "Earlier")]).save(path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(InputError, match="cannot write"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            Transcript(1, "en", [segment(0, "Later " * 50)]).save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_text() == "Earlier 0.\n" and list(tmp_path.iterdir()) == [path]


def test_stdin_is_transcribed_only_when_it_is_named(transcribe, monkeypatch, caplog, capsys):
    with Path("a.wav").open() as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        assert transcribe("b.wav") == 0
        assert "piped input is not read" in caplog.text and stdin.tell() == 0
        assert transcribe("-", "-o", "texts/") == 0 and Path("texts/stdin.txt").exists()
        assert transcribe("-") == 1
    assert "glisk: stdin: the file is empty" in capsys.readouterr().err


def test_inspect_replaces_only_its_own_drawing(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("a.png", "b.png"):
        picture(50, 50).save(name)

    def inspect(*words):
        return main(["inspect", *words, "--model", str(tiny("qwen3_vl"))])

    assert inspect("-o", "a.png", "b.png") == 1
    Path("link.png").hardlink_to("b.png")
    assert inspect("-o", "link.png", "b.png", "--overwrite") == 1
    assert "is an input" in capsys.readouterr().err
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()
    assert inspect("b.png", "-o", "a.png", "--overwrite") == 0
    assert inspect("b.png", "-o", "a.png", "-p", "Another question") == 0
    with Image.open("a.png") as drawing:
        assert drawing.width == 1600


def test_sample_replaces_another_file_only_when_told_to(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(50, 50).save("sample.png")
    assert [main(["sample", *flags]) for flags in ([], ["--overwrite"], [])] == [1, 0, 0]
    assert [path.name for path in tmp_path.iterdir()] == ["sample.png"]


def test_a_cache_that_others_could_read_is_closed_to_them(tmp_path):
    (tmp_path / "entries").mkdir()
    (tmp_path / "entries").chmod(0o755)
    FolderStore(tmp_path, 1 << 20)
    assert stat.S_IMODE((tmp_path / "entries").stat().st_mode) == 0o700
