"""Transcription as people use it, with whisper-tiny from the hub, on synthetic speech."""

import asyncio
import io
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import openai
import pytest
import transformers
from support.media.audio import SAMPLE_RATE, saved, silence
from support.media.visual import movie
from support.media.voices import SAID, VOICES, voice, words
from support.server.serving import serve

from glisk import AsyncLLM
from glisk.checkpoint.hub import cached_folder
from glisk.cli import main
from glisk.inputs.processor import InputProcessor

MODEL = "openai/whisper-tiny"
pytestmark = pytest.mark.xdist_group("whisper")


def test_float32_gives_transformers_tokens_and_word_times(load):
    llm = load(MODEL, dtype="float32")
    folder = cached_folder(MODEL, None)
    processor = transformers.WhisperProcessor.from_pretrained(folder)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder, dtype="float32")

    def generate(name, **options):
        inputs = processor(
            voice(name), sampling_rate=SAMPLE_RATE, return_tensors="pt", return_attention_mask=True
        )
        return model.generate(**inputs, **options)

    def tokens(name, **options):
        transcript = llm.transcribe(VOICES / f"{name}.ogg", **options)
        return [token for segment in transcript.segments for token in segment.tokens]

    assert tokens("station") == generate("station", return_timestamps=True)[0].tolist()
    translated = generate("german", task="translate")[0].tolist()
    assert tokens("german", translate=True, timestamps=None) == translated
    prompted = generate("german", prompt_ids=processor.get_prompt_ids("Hallo.", "pt"))[0].tolist()
    assert tokens("german", prompt="Hallo.", timestamps=None) == prompted

    expected = generate("weather", language="en", return_token_timestamps=True)
    pieces = processor.tokenizer.convert_ids_to_tokens(expected["sequences"][0])
    ends = expected["token_timestamps"][0].tolist()
    starts = [ends[index - 1] for index, piece in enumerate(pieces) if piece.startswith("Ġ")]
    found = llm.transcribe(VOICES / "weather.ogg", timestamps="word").words
    # transformers leaves out the row that predicts the first token, which moves a few.
    assert np.median(abs(np.array([word.start for word in found]) - starts)) <= 0.02


def test_a_long_recording_keeps_its_times():
    parts = [silence(40), voice("weather"), silence(50), voice("station"), silence(35)]

    async def transcribe():
        with AsyncLLM(MODEL, device="cpu") as llm:
            return await llm.transcribe(saved(np.concatenate(parts)), timestamps="word")

    transcript = asyncio.run(transcribe())
    assert words(transcript.text) == words(f"{SAID['weather']} {SAID['station']}")
    assert transcript.language == "en"
    (please,) = (word for word in transcript.words if word.word == "Please")
    assert please.start == pytest.approx(sum(map(len, parts[:3])) / SAMPLE_RATE, abs=0.5)


def test_the_openai_client():
    with serve(MODEL, "--device", "cpu") as server:
        audio = server.openai.audio

        def transcribe(name="weather", **options):
            file = VOICES / f"{name}.ogg"
            return audio.transcriptions.create(file=file, model="whisper-1", **options)

        reply = transcribe()
        assert words(reply.text) == words(SAID["weather"]) and reply.usage.seconds == 4
        assert transcribe(response_format="text") == f"{reply.text}\n"
        assert transcribe(response_format="srt").startswith("1\n00:00:00,")
        assert transcribe(response_format="vtt").startswith("WEBVTT\n\n00:00:00.")
        *deltas, done = transcribe(stream=True)
        assert "".join(event.delta for event in deltas) == done.text == reply.text
        verbose = transcribe(
            "german", response_format="verbose_json", timestamp_granularities=["word", "segment"]
        )
        assert verbose.language == "german" and verbose.segments[0].avg_logprob > -1
        assert [word.word for word in verbose.words] == verbose.text.split()
        translation = audio.translations.create(file=VOICES / "german.ogg", model=MODEL)
        assert "mother" in words(translation.text)
        assert audio.transcriptions.create(file=saved(silence(5)), model=MODEL).text == ""

        for options, cause in [
            ({"language": "xx"}, "not known"),
            ({"timestamp_granularities": ["word"]}, "verbose_json"),
            ({"include": ["logprobs"]}, "include"),
            ({"response_format": "diarized_json"}, "response_format"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                transcribe(**options)
        with pytest.raises(openai.BadRequestError, match="no sound"):
            audio.transcriptions.create(file=movie(32, 32, 2, 2).content, model=MODEL)
        path = "/v1/audio/transcriptions"
        assert "multipart/form-data" in server.http.post(path, json={"file": "a.wav"}).text
        whole = server.http.build_request("POST", path, files={"file": b"RIFF"})
        kind = {"Content-Type": whole.headers["Content-Type"]}
        assert "cut off" in server.http.post(path, content=whole.read()[:-20], headers=kind).text
        assert transcribe() == reply


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(VOICES, tmp_path / "voices"))
    Path("README.md").unlink()
    Path("talk.mkv").write_bytes(replace(movie(64, 64, 8, 2), audio=voice("station")).content)


@pytest.mark.usefixtures("folder")
def test_the_command(capsys):
    flags = ["-m", MODEL, "--device", "cpu"]
    assert main(["transcribe", "talk.mkv", "--output", "talk.srt", *flags]) == 0
    assert "tell me the way" in Path("talk.srt").read_text()
    names = ["weather.ogg", "missing.wav", "german.ogg"]
    assert main(["transcribe", *names, "-o", "out", "--to", "json", "--word-times", *flags]) == 3
    assert "missing.wav" in capsys.readouterr().err
    saved_words = json.loads(Path("out/weather.json").read_text())["segments"][0]["words"]
    assert saved_words[1]["word"] == "weather" and Path("out/german.json").exists()
    for wrong, cause in [
        (["talk.mkv", "-o", "talk.doc"], "txt, srt, vtt, json"),
        (["talk.mkv", "weather.ogg", "--to", "srt"], "need --output"),
        (["talk.mkv", "talk.mp3", "-o", "out"], "one name"),
    ]:
        assert main(["transcribe", *wrong, *flags]) == 1
        assert cause in capsys.readouterr().err


@pytest.mark.usefixtures("folder")
def test_any_model_can_be_told_what_is_said(tiny, monkeypatch):
    prompts = []
    build = InputProcessor.build

    def recording(*arguments, **options):
        prompts.append(build(*arguments, **options))
        return prompts[-1]

    monkeypatch.setattr(InputProcessor, "build", recording)
    monkeypatch.setattr("sys.stdin", io.StringIO("Why?\n"))
    flags = ["-m", str(tiny("qwen3_vl")), "--device", "cpu", "--max-tokens", "2"]
    flags += ["--transcribe", "--transcribe-model", MODEL]
    assert main(["ask", "talk.mkv", "Where to?", *flags]) == 0
    assert main(["chat", "weather.ogg", *flags]) == 0
    assert main(["batch", "s*.ogg", "-p", "Who?", "-o", "rows.jsonl", *flags]) == 0
    asked, chatted, row = prompts
    assert asked.spans and re.search(r"\[0:00-0:0\d\] Please tell me.*Where to", asked.text, re.S)
    assert "weather is" in chatted.text and "my ticket" in row.text
    assert main(["ask", "talk.mkv", "Where to?", "--start", "1", *flags]) == 0
    assert "[0:01-" in prompts[-1].text and "Please" not in prompts[-1].text
