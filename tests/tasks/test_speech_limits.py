"""What a speech model was not trained for is refused."""

import pytest
from support.checkpoints import whisper
from support.checkpoints.audio_families import audio, wav
from support.checkpoints.audio_models import audio_model
from support.server.serving import serve

from glisk import InputError
from glisk.cli import main

REFUSAL = "turbo was not trained to translate"


def test_turbo_refuses_to_translate_before_it_reads_the_recording(load, tmp_path, capsys):
    whisper.write(tmp_path, encoder_layers=32, decoder_layers=4)
    damaged = tmp_path / "a.wav"
    damaged.write_bytes(b"RIFF")
    llm = load(tmp_path)
    with pytest.raises(InputError, match=REFUSAL):
        llm.transcribe(damaged, translate=True)
    assert llm.transcribe(wav(audio(1))).duration == 1
    (tmp_path / "b.wav").write_bytes(wav(audio(1)))
    assert (
        main(["transcribe", str(tmp_path / "b.wav"), "--translate", "--model", str(tmp_path)]) == 1
    )
    assert REFUSAL in capsys.readouterr().err
    with serve(tmp_path, "--device", "cpu") as server:
        reply = server.http.post("/v1/audio/translations", files={"file": damaged.read_bytes()})
    assert reply.status_code == 400 and REFUSAL in reply.text


def test_qwen3_asr_gets_only_the_names_of_languages_that_it_knows(load, script):
    llm = load(audio_model("qwen3_asr"))
    assert llm.transcribe(wav(audio(1)), language="fil").language == "tl"
    assert script.prompts[-1].text.endswith("language Filipino<asr_text>")
    with pytest.raises(InputError, match="does not know Ukrainian; it knows ar, cs"):
        llm.transcribe(wav(audio(1)), language="uk")


def test_qwen3_asr_finds_the_language_of_each_window(load, script):
    llm = load(audio_model("qwen3_asr"), max_num_seqs=1)
    script.say("language German<asr_text>Ja.", "language French<asr_text>Oui.")
    transcript = llm.transcribe(wav(audio(32)))
    assert (transcript.language, transcript.text) == ("de", "Ja. Oui.")
    assert [prompt.text[-10:] for prompt in script.prompts] == ["assistant\n"] * 2
