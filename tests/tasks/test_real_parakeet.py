"""The default speech model, from the hub. whisper-tiny stands in for its larger fallback."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support.media.audio import SAMPLE_RATE, saved
from support.media.voices import SAID, VOICES, joined, voice, words

from glisk.checkpoint.hub import cached_folder
from glisk.cli import main
from glisk.config.defaults import LANGUAGE_MODEL, SPEECH_MODEL
from glisk.models.audio.features import nemo_mel
from glisk.tasks.speech import models

pytestmark = pytest.mark.xdist_group("parakeet")


def test_float32_gives_transformers_tokens(load):
    llm = load(SPEECH_MODEL, dtype="float32")
    found = {name: llm.transcribe((voice(name), SAMPLE_RATE), language="en") for name in SAID}
    llm.close()
    model = transformers.ParakeetForTDT.from_pretrained(cached_folder(SPEECH_MODEL, None))
    for name, transcript in found.items():
        features = torch.tensor(nemo_mel(voice(name), 128)[None])
        mask = torch.ones(features.shape[:2], dtype=torch.long)
        tokens = model.generate(features, attention_mask=mask, max_new_tokens=200).sequences[0]
        expected = tokens[tokens != model.config.blank_token_id].tolist()
        assert [token for each in transcript.segments for token in each.tokens] == expected


@pytest.fixture
def transcribe(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(VOICES, tmp_path / "voices"))
    monkeypatch.setattr(models, "SPEECH_FALLBACK_MODEL", LANGUAGE_MODEL)
    Path("mixed.wav").write_bytes(saved(joined(2, "weather", 1, "japanese", 1, "station")))

    def run(*given, status=0):
        assert main(["transcribe", *given, "--device", "cpu", "--to", "json"]) == status
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def test_the_default_names_languages_and_hands_foreign_speech_to_whisper(transcribe):
    english, german, mixed = transcribe("station.ogg", "german.ogg", "mixed.wav", "--word-times")
    assert (english["text"], english["language"]) == (SAID["station"], "en")
    assert "mutter" in words(german["text"]) and german["language"] == "de"
    first, *middle, _, last = mixed["segments"]
    word, *times = first["words"][1].values()
    assert word == "weather" and times == pytest.approx([2.4, 2.7], abs=0.2)
    assert {each["language"] for each in middle} == {"ja"} and "ticket" in last["text"]
    (translated,) = transcribe("german.ogg", "--translate")
    assert "mother" in words(translated["text"]) and not translated["segments"][0]["words"]


def test_a_model_that_was_named_is_not_swapped(transcribe):
    (mixed,) = transcribe("mixed.wav", "-m", SPEECH_MODEL, status=3)
    assert mixed["text"].endswith(f"going to the market. {SAID['station']}")
    assert [gap["reason"] for gap in mixed["gaps"]] == ["Japanese, which this model does not know"]
    assert not transcribe("german.ogg", "-m", SPEECH_MODEL, "--translate", status=1)
