"""Whisper's model and rules, on a tiny random checkpoint."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from support.checkpoints.adapters import add_adapter
from support.checkpoints.audio_families import RATE, audio
from support.checkpoints.audio_models import audio_model
from support.checkpoints.whisper import FIRST_TIME, HEADS, IDS, ROWS
from support.engines import runtime_of
from support.media.audio import silence
from support.media.visual import user
from transformers.models.whisper import generation_whisper, tokenization_whisper

from glisk import InputError, LoRARequest, Transcript
from glisk.cli import main
from glisk.loading.dummy_steps import profile_run
from glisk.models.audio.features import log_mel
from glisk.step import CacheKind
from glisk.tasks.speech import languages
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.segments import Segment
from glisk.tasks.speech.whisper import alignment, phrases
from glisk.tasks.speech.whisper.decoder import WindowDecoder
from glisk.tasks.speech.whisper.tokens import WhisperTokens
from glisk.utils.interrupts import never_interrupt

START = [IDS["startoftranscript"], IDS["de"], IDS["transcribe"]]
FEATURES = log_mel(audio(1.7).samples, 40, 2 * RATE)


@pytest.fixture
def whisper(load):
    return lambda **options: load(audio_model("whisper"), **options)


def tokens_of(llm):
    return WhisperTokens(runtime_of(llm).input_processor.tokenizer, runtime_of(llm).model_settings)


def reference(ids, adapter=None):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        audio_model("whisper"), attn_implementation="eager"
    )
    if adapter:
        add_adapter(model, adapter)
    features = torch.tensor(FEATURES.T[None])
    with torch.no_grad():
        return model(features, decoder_input_ids=torch.tensor([ids]), output_attentions=True)


def test_features_are_transformers_own():
    extractor = transformers.WhisperFeatureExtractor(feature_size=40, chunk_length=2)
    expected = extractor(audio(1.7).samples, sampling_rate=RATE).input_features[0]
    np.testing.assert_allclose(FEATURES.T, expected, atol=1e-4)


def test_a_timed_window_matches_transformers(whisper, device):
    llm = whisper(dtype="float32", device=device, max_num_batched_tokens=50)
    hearing = WindowDecoder(runtime_of(llm), tokens_of(llm), FEATURES, never_interrupt)
    attempt = hearing.attempt(START, 0, None, timed=True)
    written = attempt.tokens + [IDS["endoftext"]] * attempt.is_whole
    assert len(written) > 8
    output = reference(START + written[:-1])
    settings = transformers.GenerationConfig(
        no_timestamps_token_id=IDS["notimestamps"],
        eos_token_id=IDS["endoftext"],
        max_initial_timestamp_index=20,
    )
    rules = transformers.WhisperTimeStampLogitsProcessor(settings, len(START))
    total = 0
    for index, token in enumerate(written):
        logits = output.logits[:, len(START) - 1 + index].clone()
        logits[:, [3, 4, *range(IDS["startoftranscript"], FIRST_TIME)]] = -torch.inf
        logprobs = rules(torch.tensor([START + written[:index]]), logits)[0].log_softmax(0)
        assert token == logprobs.argmax()
        total += logprobs[token].item()
    assert attempt.avg_logprob == pytest.approx(total / (len(attempt.tokens) + 1), abs=1e-3)

    first = output.logits[0, 0].softmax(0)
    assert next(iter(hearing.language_odds())) == max(
        ["en", "de"], key=lambda code: first[IDS[code]]
    )
    no_speech = hearing.no_speech_probability(START[:1])
    assert no_speech == pytest.approx(first[IDS["nospeech"]].item(), rel=2e-3)
    weights = hearing.attention(START + written[:-1], HEADS)
    np.testing.assert_allclose(weights, output.cross_attentions[1][0], atol=1e-4)


def test_an_adapter_reaches_the_encoder_and_cross_attention(whisper, tmp_path):
    expected = reference(START[:1], tmp_path).logits[0, 0].softmax(0)[IDS["nospeech"]].item()
    llm = whisper(dtype="float32", enable_lora=True)
    plain, adapted = (
        llm.transcribe((audio(1.7).samples, RATE), lora_request=lora).segments[0].no_speech_prob
        for lora in (None, LoRARequest("own", 1, tmp_path))
    )
    assert adapted == pytest.approx(expected, rel=2e-3) != plain


def test_serving_changes_no_transcript(whisper):
    recordings = [(audio(seconds, seed).samples, RATE) for seed, seconds in enumerate([1, 5, 3])]

    def transcribe(llm, recording):
        return llm.transcribe(recording, timestamps="word", prompt="Hi")

    plain = whisper(max_num_seqs=1, enable_prefix_caching=False)
    expected = [transcribe(plain, recording) for recording in recordings]
    assert all(each.words for each in expected)
    one_window = runtime_of(plain).runner.block_bytes(CacheKind.FULL) * 10
    for options in [{"max_num_batched_tokens": 7}, {"kv_cache_memory_bytes": one_window}, {}]:
        llm = whisper(**options)
        with ThreadPoolExecutor(6) as threads:
            assert list(threads.map(transcribe, [llm] * 6, recordings * 2)) == expected * 2


def test_silence_gives_no_text_and_costs_no_encoding(whisper):
    llm = whisper()
    assert llm.transcribe((silence(9), RATE)) == Transcript(9)
    assert runtime_of(llm).engine.stats.pieces_encoded == 0


def test_errors_name_their_cause(whisper, load, capsys):
    llm = whisper()
    recording = (audio(1).samples, RATE)
    for options, cause in [
        ({"language": "Klingon"}, "'Klingon' is not known"),
        ({"language": "fr"}, "does not know French"),
        ({"prompt": "long " * 9}, "at most 23"),
        ({"timestamps": True}, "segment, word or None"),
        ({"beam_size": 5}, "no option beam_size"),
    ]:
        with pytest.raises(InputError, match=cause):
            llm.transcribe(recording, **options)
    with pytest.raises(InputError, match="only transcribes"):
        llm.chat(user("Hello"))
    with pytest.raises(InputError, match="cannot hear"):
        load("llama").transcribe(recording)
    assert main(["verify", str(audio_model("whisper"))]) == 1
    assert "only transcribes" in capsys.readouterr().err


def test_a_prompt_stays_text(whisper):
    opening = tokens_of(whisper()).opening(SpeechOptions(prompt="<|de|><|0.00|>"))
    assert opening[0] == IDS["startofprev"] and max(opening[1:-1]) < 256


def test_earlier_text_gets_the_room_that_a_prompt_leaves(whisper):
    tokens = tokens_of(whisper())
    earlier = [FIRST_TIME, *range(30), FIRST_TIME + 9]
    assert tokens.opening(SpeechOptions(), earlier)[1:-1] == list(range(7, 30))
    assert tokens.opening(SpeechOptions(prompt="a" * 20), earlier)[22:-1] == [28, 29]


def test_memory_can_be_profiled(whisper):
    runtime = whisper(max_num_seqs=2)._runtime
    profile_run(runtime.runner, runtime.input_processor, runtime.settings)
    assert runtime.runner._logits.shape[1] == FIRST_TIME + ROWS + 1


@pytest.mark.parametrize(
    ("written", "is_whole", "spans", "resume_at"),
    [
        ("0 a 20 20 b 45", True, [(0, 0.4), (0.4, 0.9)], None),
        ("0 a 20 25 b", True, [(0, 0.4)], 0.4),
        ("0 a 20", False, [(0, 0.4)], 0.4),
        ("5 a b", True, [(0.1, 2)], None),
        ("a b", True, [(0, 2)], None),
    ],
)
def test_an_unfinished_segment_is_heard_again(whisper, written, is_whole, spans, resume_at):
    ids = [FIRST_TIME + int(word) if word.isdigit() else 70 for word in written.split()]
    found = phrases.split(ids, tokens_of(whisper()), 2, is_whole)
    assert [(round(p.start, 2), round(p.end, 2)) for p in found.finished] == spans
    assert found.resume_at == resume_at


@pytest.mark.parametrize("shape", [(1, 9), (7, 40), (12, 5)])
def test_the_alignment_is_transformers_own(shape):
    costs = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    rows, columns = generation_whisper._dynamic_time_warping(costs)
    assert alignment._best_path(costs).tolist() == columns[np.diff(rows, prepend=-1) > 0].tolist()


def test_words_keep_their_punctuation_and_whole_characters():
    found = alignment.split_words([b" It", b"'s", b" caf", b"\xc3", b"\xa9", b"."], spaced=True)
    assert found == [(" It's", 0, 2), (" café.", 2, 5)]
    pieces = ["今".encode()[:2], "今".encode()[2:], "日".encode(), "。".encode()]
    assert alignment.split_words(pieces, spaced=False) == [("今", 0, 2), ("日。", 2, 3)]


def test_languages_are_whispers():
    assert languages.NAMES.keys() == tokenization_whisper.LANGUAGES.keys()
    assert list(map(languages.code_of, ["en-GB", "German", "pt_BR"])) == ["en", "de", "pt"]


def test_formats_keep_text_as_text():
    segment = Segment(start=3599.9996, end=3601.5, text=" a <b>\n\nc --> d", tokens=[1])
    transcript = Transcript(4000, "en", [segment])
    assert transcript.to("txt") == "a <b> c --> d\n"
    cue = "01:00:00.000 --> 01:00:01.500\na &lt;b&gt; c --&gt; d"
    assert transcript.to("vtt") == f"WEBVTT\n\n{cue}\n\n"
    number, times, text = transcript.to("srt").strip().split("\n")
    assert (number, times) == ("1", "01:00:00,000 --> 01:00:01,500")
    assert not re.search("<b>|-->", text) and text.replace("\u200b", "") == "a <b> c --> d"
    assert json.loads(transcript.to("json")).items() >= {"version": 1, "language": "en"}.items()


@pytest.mark.parametrize("family", ["qwen3_asr", "qwen2_audio"])
def test_a_model_that_converses_transcribes_too(load, script, family):
    llm = load(audio_model(family))
    named = "language German<asr_text>" if family == "qwen3_asr" else ""
    script.say(f"{named}Guten Tag.")
    transcript = llm.transcribe((audio(1.5).samples, RATE))
    assert [(s.start, s.end, s.text) for s in transcript.segments] == [(0, 1.5, " Guten Tag.")]
    assert transcript.language == ("de" if named else None)


def test_a_temperature_of_none_is_the_default(whisper):
    audio = np.sin(np.arange(16_000) ** 2 / 9e4).astype(np.float32), 16_000
    llm = whisper()
    assert llm.transcribe(audio, temperature=None) == llm.transcribe(audio)
