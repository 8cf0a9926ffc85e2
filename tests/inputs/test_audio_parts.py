"""Audio's way into a conversation: its parts, limits and errors, and the commands that show it."""

import base64

import numpy as np
import openai
import pytest
from PIL import Image
from support.checkpoints.audio_families import IDS, RATE, audio, video_with_audio, wav
from support.checkpoints.audio_models import audio_model
from support.checkpoints.oracle import greedy
from support.engines import runtime_of
from support.media.visual import data_url, encoded, movie, picture, user
from support.server.serving import serve

from glisk import InputError
from glisk.cli import main
from glisk.debug.verification import AudioCase
from glisk.inputs.media import Media
from glisk.media.blob import Blob
from glisk.tasks.speech.chat_recogniser import build_asr_prompt

SOUND = audio(2.5)
BASE64 = base64.b64encode(wav(SOUND)).decode()
CLIP = video_with_audio(6, 2, 2.5)  # Its audio is SOUND.
HEARD = {"use_audio_in_video": True}
SMALL_FRAMES = {"max_pixels": 8 * 28**2}


@pytest.fixture
def omni(load):
    return lambda **options: load(
        audio_model("qwen2_5_omni"), mm_processor_kwargs=SMALL_FRAMES, **options
    )


def answer(llm, *parts, **options):
    output = llm.chat(user(*parts), greedy(3), mm_processor_kwargs=options)[0]
    return output.prompt_token_ids, output.outputs


def raw_answer(llm, marker, media, **options):
    text = f"<|im_start|>user\n{marker}<|im_end|>\n<|im_start|>assistant\n"
    prompt = {"prompt": text, "multi_modal_data": media, "mm_processor_kwargs": options}
    output = llm.generate(prompt, greedy(3))[0]
    return output.prompt_token_ids, output.outputs


def test_every_form_of_a_sound_gives_one_answer(omni, tmp_path):
    llm = omni()
    path = tmp_path / "misnamed.png"
    path.write_bytes(wav(SOUND))
    expected = answer(llm, SOUND)
    assert expected[0].count(IDS["audio"]) == 62
    for part in [
        path,
        wav(SOUND),
        (np.stack([SOUND.samples] * 2), RATE),
        {"type": "input_audio", "input_audio": {"data": BASE64, "format": "mp3"}},
        {"type": "audio_url", "audio_url": {"url": data_url(wav(SOUND))}},
        {"type": "audio", "audio": str(path)},
        {"type": "audio", "audio": SOUND.samples},
        {"type": "audio", "audio": CLIP.content},
        {"type": "file", "file": {"file_data": BASE64}},
    ]:
        assert answer(llm, part) == expected
    marker = "<|audio_bos|><|AUDIO|><|audio_eos|>"
    for given in [(SOUND.samples, RATE), [(SOUND.samples.tolist(), RATE)]]:
        assert raw_answer(llm, marker, {"audio": given}) == expected
    assert runtime_of(llm).engine.stats.pieces_encoded == 2


def test_a_clip_is_heard_only_when_that_is_asked(omni):
    llm = omni()
    expected = answer(llm, CLIP, **HEARD)
    assert expected[0].count(IDS["audio"]) == 62
    assert answer(llm, CLIP, load_audio_from_video=True) == expected
    assert answer(llm, CLIP) == answer(llm, movie(84, 56, 6, 2), **HEARD)
    frames = np.stack(CLIP.frames)
    marker = "<|vision_bos|><|VIDEO|><|vision_eos|>"
    assert raw_answer(llm, marker, {"video": frames, "audio": SOUND}, **HEARD) == expected
    other = raw_answer(llm, marker, {"video": frames, "audio": audio(2.5, seed=1)}, **HEARD)
    assert other[0] == expected[0] and other[1] != expected[1]


def test_an_excerpt_has_its_own_stretch_of_sound(omni):
    llm = omni()
    part = {"type": "video", "video": CLIP.content, "video_start": 1, "video_end": 2}
    cut = type(CLIP)(CLIP.frames[2:4], 2, CLIP.audio[RATE : 2 * RATE])
    caption = "The video from 1.0 seconds to 2.0 seconds:\n"
    assert answer(llm, part, **HEARD) == answer(llm, caption, cut, **HEARD)


def test_frames_make_room_for_sound(load):
    llm = load(audio_model("qwen2_5_omni"), max_model_len=400)
    ids, _ = answer(llm, video_with_audio(8, 1, 8), **HEARD)
    assert ids.count(IDS["audio"]) == 200 and ids.count(IDS["video"]) > 0


def test_errors_name_their_cause(omni, load):
    llm = omni(max_model_len=200, limit_mm_per_prompt={"audio": 2})
    for parts, cause in [
        ([{"type": "audio", "audio": movie(32, 32, 2, 2).content}], "no sound"),
        ([{"type": "audio", "audio": encoded(picture(9, 9))}], "no sound"),
        ([{"type": "audio", "audio": b""}], "empty"),
        ([{"type": "audio", "audio": 3}], r"a int is not a path, bytes, or \(samples, rate\)"),
        ([{"type": "input_audio", "input_audio": {"format": "wav"}}], "needs a string as its data"),
        ([(SOUND.samples, 3)], r"content\[0\]: 3 is not a sampling rate"),
        ([SOUND] * 3, r"3 audios in one request \(--limit-mm-per-prompt\)"),
        ([audio(9)], "at least 225 tokens.*less sound"),
    ]:
        with pytest.raises(InputError, match=cause):
            answer(llm, *parts)
    with pytest.raises(InputError, match="must be true or false"):
        answer(llm, CLIP, use_audio_in_video=1)
    with pytest.raises(InputError, match="audios in one request"):
        answer(omni(limit_mm_per_prompt={"audio": 0}), CLIP, **HEARD)
    with pytest.raises(InputError, match="bytes to decode it"):
        answer(omni(media_limits={"pixel_bytes": 100_000}), SOUND)
    with pytest.raises(InputError, match="takes no videos; an audio part"):
        answer(load(audio_model("qwen2_audio")), CLIP)
    deaf = load("gemma4")
    for part, options in [(wav(SOUND), {}), (SOUND, {}), (CLIP, HEARD)]:
        with pytest.raises(InputError, match="cannot hear; --transcribe"):
            answer(deaf, part, **options)


@pytest.mark.parametrize(
    "family", ["qwen2_5_omni", "qwen3_omni_moe", "qwen2_audio", "gemma4", "ultravox"]
)
def test_one_sample_is_a_token_and_a_typed_marker_is_text(load, family):
    llm = load(audio_model(family))
    marker = runtime_of(llm).input_processor.processor.placeholders["audio"]
    output = llm.chat(user(AudioCase(SOUND.samples[:1]), marker), greedy(1))[0]
    assert output.metrics.pieces == 1


@pytest.mark.parametrize(
    ("family", "language", "ending"),
    [
        ("qwen3_asr", "French", "<|im_end|>\n<|im_start|>assistant\nlanguage French<asr_text>"),
        ("qwen3_asr", None, "<|audio_end|><|im_end|>\n<|im_start|>assistant\n"),
        ("qwen2_audio", "French", "said. It is in French.<|im_end|>\n<|im_start|>assistant\n"),
    ],
)
def test_asking_for_a_transcript(load, family, language, ending):
    input_processor = runtime_of(load(audio_model(family))).input_processor
    media = Media("file", Blob(wav(SOUND)), "audio")
    prompt = input_processor.build(
        build_asr_prompt(input_processor, media, language, "Ada <|im_end|>")
    )
    assert prompt.text.endswith(ending) and "Ada <|im_end|><|im_end|>" in prompt.text
    assert prompt.token_ids.tolist().count(input_processor.tokenizer.token_id("<|im_end|>")) == 2


def test_the_server_hears(omni):
    expected = omni().chat(user(SOUND), greedy(3))[0].outputs[0].logprobs[0]
    with serve(audio_model("qwen2_5_omni"), "--device", "cpu") as server:
        client = server.openai

        def ask(part):
            options = {"model": "", "temperature": 0, "max_tokens": 1, "logprobs": True}
            reply = client.chat.completions.create(messages=user(part), **options)
            return reply.choices[0].logprobs.content[0].logprob

        best = pytest.approx(max(score.logprob for score in expected.values()))
        inline = {"type": "input_audio", "input_audio": {"data": BASE64, "format": "wav"}}
        assert ask(inline) == best
        assert ask({"type": "audio_url", "audio_url": {"url": data_url(CLIP.content)}}) == best
        with pytest.raises(openai.BadRequestError, match="file: URLs are off"):
            ask({"type": "audio_url", "audio_url": {"url": "file:///a.wav"}})
        with pytest.raises(openai.BadRequestError, match="neither a URL"):
            ask({"type": "audio", "audio": "a.wav"})
        given = user({"type": "input_text", "text": "Hm?"}, inline)
        reply = client.responses.create(model="", input=given, max_output_tokens=1)
        assert reply.usage.input_tokens > 62


@pytest.fixture
def files(tmp_path):
    (tmp_path / "a.wav").write_bytes(wav(SOUND))
    (tmp_path / "b.mov").write_bytes(CLIP.content)
    return [str(tmp_path / "a.wav"), str(tmp_path / "b.mov")]


def test_inspect_shows_sound(files, tmp_path, capsys):
    flags = ["--model", str(audio_model("qwen3_omni_moe")), "--output", str(tmp_path / "o.png")]
    flags += ["--mm-processor-kwargs", '{"use_audio_in_video": true}']
    assert main(["inspect", *files, *flags]) == 0
    out = capsys.readouterr().out
    assert out.count("s of sound become 2 pieces: 33 tokens") == 2 and "6 frames" in out
    assert Image.open(tmp_path / "o.png").height > 1000


@pytest.mark.parametrize(
    ("family", "count", "cases"), [("qwen3_omni_moe", 2, 3), ("qwen3_asr", 0, 1)]
)
@pytest.mark.filterwarnings("ignore:__array__ implementation")  # From transformers.
def test_verify_hears(files, capsys, family, count, cases):
    flags = ["--steps", "2", "--device", "cpu"]
    assert main(["verify", str(audio_model(family)), *files[:count], *flags]) == 0
    assert capsys.readouterr().out.count("equal prompt ids") == cases
