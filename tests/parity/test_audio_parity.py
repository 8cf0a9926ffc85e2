"""The chat models that take audio, against their oracles. How audio gets into a prompt is tested in
test_audio_parts.py.
"""

import functools
import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from support.checkpoints.audio_families import IDS, RATE, audio, video_with_audio
from support.checkpoints.audio_models import audio_model
from support.checkpoints.divergence import (
    MARGIN,
    force_w8a8,
    kl_divergence,
    use_mask,
    without_the_last_key,
)
from support.checkpoints.oracle import assert_matches, distance, edit_json, greedy, oracle_for
from support.checkpoints.ultravox import UltravoxOracle
from support.engines import block_sizes, chat_at_once, runtime_of
from support.media.visual import movie, picture, user

from glisk import ModelError
from glisk.config.settings import Settings
from glisk.debug.inspection import inspect
from glisk.debug.verification import AudioCase
from glisk.inputs.conversation import PromptOptions
from glisk.loading.dummy_steps import profile_run
from glisk.loading.load import load as load_model
from glisk.loading.load import load_encoders
from glisk.models.encoder import run_to_end

# From transformers' processors.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

TOLERANCE = 0.002
STEPS = 4
OMNI = ["qwen2_5_omni", "qwen3_omni_moe"]
GEMMA = ["gemma4", "gemma4_unified"]
FAMILIES = [*OMNI, "qwen3_asr", "qwen2_audio", *GEMMA, "ultravox", "early_ultravox"]
HEARD = {"use_audio_in_video": True}
SMALL_FRAMES = {"size": {"shortest_edge": 4 * 32**2, "longest_edge": 8 * 32**2}}
# Under any minimum, with a ragged end, a sliver past a piece, and several pieces.
SECONDS = {"qwen2_audio": [0.3, 0.716, 1.975, 2]} | dict.fromkeys(FAMILIES[-2:], (0.315, 4.335))
USUAL_SECONDS = [0.3, 0.716, 2.011, 4.337]
# Each family's measured `kl_divergence` with 8-bit weights and activations. A wrong mask gives at
# least 50 times as much.
MEASURED = {
    "qwen2_5_omni": 2.2,
    "qwen3_asr": 2.4,
    "qwen2_audio": 1.6,
    "gemma4": 11.6,
    "gemma4_unified": 5,
    "ultravox": 6.1,
}
CLIPS = {  # The parts, and the frames a second.
    "audio in a video": ([video_with_audio(10, 2, 4.6)], 2),
    "a video that outlasts its audio": ([video_with_audio(10, 2, 1.1)], 2),
    "a video without audio": ([movie(84, 56, 4, 2)], 2),
    "an image beside a video with audio": (
        [picture(90, 60), "and", video_with_audio(6, 2, 3.3)],
        2,
    ),
    "times that are not whole": ([audio(1), video_with_audio(6, 3, 2, seed=1)], 3),
    "frames further apart than a turn": ([video_with_audio(4, 0.4, 9.5)], 0.4),
}


@functools.cache
def expected(family, case):
    """Returns the parts, Glisk's options for them, and the oracle's answer."""
    folder = audio_model(family)
    oracle = (
        UltravoxOracle(audio_model("llama"), folder) if "ultra" in family else oracle_for(folder)
    )
    parts, fps = CLIPS.get(case) or ([audio(case)], None)
    parts = parts if family == "qwen3_asr" else [*parts, "Why?"]
    options = {"fps": fps} | SMALL_FRAMES if fps and family in OMNI else {}
    theirs = {"videos_kwargs": options} if options else {}
    ours = HEARD | options if fps else {}
    if family in OMNI and "image" in str(case):
        theirs["images_kwargs"] = SMALL_FRAMES
    return parts, ours, oracle.answer(parts, STEPS, **theirs)


def ask(llm, parts, options=None):
    return llm.chat(user(*parts), greedy(STEPS), mm_processor_kwargs=options)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_families_match_their_oracles(load, family, device):
    llm = load(audio_model(family), dtype="float32", device=device)
    cases = list(SECONDS.get(family, USUAL_SECONDS))
    if family in (*OMNI, *GEMMA):
        cases += list(CLIPS)[: None if family in OMNI else 4]
    for case in cases:
        parts, options, answer = expected(family, case)
        assert_matches(ask(llm, parts, options), answer, TOLERANCE)
    parts, _, answer = expected(family, cases[1])
    other = ask(llm, [audio(cases[1], seed=1), *parts[1:]])
    assert other.prompt_token_ids == answer.prompt_ids
    assert distance(other, answer) > 20 * TOLERANCE


@pytest.mark.parametrize("family", MEASURED)
def test_the_default_precision_is_within_a_bound_that_a_wrong_mask_fails(load, monkeypatch, family):
    """Qwen3-Omni has Qwen3-ASR's tower, and a random router that any rounding would sway."""
    cases = [expected(family, seconds) for seconds in SECONDS.get(family, USUAL_SECONDS)]

    def divergence():
        conversations = [user(*parts) for parts, _, _ in cases]
        answers = [answer for _, _, answer in cases]
        return kl_divergence(load(audio_model(family)), conversations, answers)

    bound = MARGIN * MEASURED[family]
    assert divergence() < bound
    force_w8a8(monkeypatch)
    assert divergence() < bound
    use_mask(monkeypatch, without_the_last_key)
    assert divergence() > bound


@pytest.mark.parametrize(
    ("family", "longest"), [("qwen2_audio", 2), ("gemma4", 30), ("gemma4_unified", 30)]
)
def test_audio_that_is_too_long_becomes_several(load, family, longest):
    whole = audio(longest + 0.5)
    halves = map(AudioCase, np.split(whole.samples, [longest * RATE]))
    answer = oracle_for(audio_model(family)).answer([*halves, "Why?"], STEPS)
    llm = load(audio_model(family), dtype="float32")
    assert_matches(ask(llm, [whole, "Why?"]), answer, TOLERANCE)


@pytest.mark.parametrize("family", OMNI)
@pytest.mark.parametrize("pruning", [None, "evs", "frames"])
def test_serving_changes_no_answer(load, family, pruning):
    options = {"mm_processor_kwargs": HEARD | SMALL_FRAMES, "speculation": False}
    options["max_model_len"] = 400  # It decides the size of frames.
    if pruning:
        options |= {"video_pruning_rate": 0.4, "video_pruning_method": pruning}
    video = video_with_audio(10, 2, 4.6)
    conversations = [
        user(video, "Why?"),
        user(audio(2.5), video, "How?"),
        user(video_with_audio(6, 0.4, 9)),
    ]
    conversations.append(user(video, "Why not?"))
    plain = load(audio_model(family), enable_prefix_caching=False, **options)
    alone = [plain.chat(messages, greedy(40))[0] for messages in conversations]
    # One piece fills this encoder cache, and two or three sequences the KV cache.
    room = 40 * block_sizes(plain)[0]
    options |= {"kv_cache_memory_bytes": room, "encoder_cache_bytes": 1}
    tight = load(audio_model(family), max_num_batched_tokens=23, **options)
    outputs = tight.chat(conversations, greedy(40))
    outputs += [tight.chat(conversations[0], greedy(40))[0] for _ in range(2)]
    assert [output.outputs for output in outputs] == [
        output.outputs for output in [*alone, alone[0], alone[0]]
    ]
    assert outputs[-1].num_cached_tokens >= len(outputs[-1].prompt_token_ids) - 16


@pytest.mark.parametrize("family", OMNI)
def test_a_video_survives_preemption(load, family):
    options = {"mm_processor_kwargs": HEARD | SMALL_FRAMES, "enable_prefix_caching": False}
    options["max_model_len"] = 200
    conversations = [user(video_with_audio(4, 2, 2, seed), "Why?") for seed in range(2)]
    plain = load(audio_model(family), **options)
    alone = [plain.chat(messages, greedy(90))[0] for messages in conversations]
    room = (2 * len(alone[0].prompt_token_ids) // 16 + 5) * block_sizes(plain)[0]
    tight = load(audio_model(family), kv_cache_memory_bytes=room, **options)
    outputs = chat_at_once(tight, conversations, greedy(90))
    assert [output.outputs for output in outputs] == [output.outputs for output in alone]
    assert runtime_of(tight).engine.stats.preemptions


@pytest.mark.parametrize("family", OMNI)
@pytest.mark.parametrize(
    ("method", "case"),
    [("evs", "frames further apart than a turn"), ("frames", "an image beside a video with audio")],
)
@torch.no_grad()
def test_pruning_hides_only_frames(load, family, method, case):
    """What is left has its unpruned positions, so the oracle agrees if it masks the rest."""
    folder = audio_model(family)
    parts, options, _ = expected(family, case)
    pruning = {"video_pruning_rate": 0.3, "video_pruning_method": method, "dtype": "float32"}

    def tokens(settings):
        given = PromptOptions(mm_processor_kwargs=options)
        prompt = inspect(
            Settings.of(folder, settings | {"device": "cpu"}), user(*parts), given
        ).prompt
        return np.vstack([prompt.token_ids, prompt.positions / prompt.position_unit]).T

    whole, pruned = tokens({}), tokens(pruning)
    is_kept = (whole[:, None] == pruned).all(axis=2).any(axis=1)
    assert is_kept.sum() == len(pruned) and set(whole[~is_kept, 0]) == {IDS["video"]}
    oracle = oracle_for(folder)
    sizes = {"videos_kwargs": SMALL_FRAMES | {"fps": options["fps"]}, "images_kwargs": SMALL_FRAMES}
    inputs = oracle.inputs(parts, **sizes)
    inputs["attention_mask"] = torch.from_numpy(is_kept[None]).long()
    positions = torch.from_numpy(whole.T[1:, None]).float()
    theirs = oracle.model(**inputs, position_ids=positions).logits[0, -1].log_softmax(-1)
    ours = ask(load(folder, **pruning), parts, options).outputs[0].logprobs[0]
    assert max(abs(score.logprob - theirs[token]) for token, score in ours.items()) < TOLERANCE


def rename_tensors(folder, *replacements):
    def renamed(name):
        return functools.reduce(lambda name, pair: re.sub(*pair, name), replacements, name)

    path = folder / "model.safetensors"
    save_file({renamed(name): value for name, value in load_file(path).items()}, path)


def test_qwen3_asr_as_its_makers_publish_it(load, tmp_path):
    folder = shutil.copytree(audio_model("qwen3_asr"), tmp_path / "model")
    rename_tensors(
        folder,
        (r"^model\.multi_modal_projector\.linear_", "audio_tower.proj"),
        (r"^model\.audio_tower", "audio_tower"),
        (r"language_model\.", ""),
        ("^", "thinker."),
    )
    thinker = json.loads((folder / "config.json").read_text())
    thinker["text_config"]["rope_scaling"] = {"type": "default", "mrope_section": [8, 4, 4]}
    config = {"model_type": "qwen3_asr", "thinker_config": thinker}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").unlink()
    vocabulary = {token: i for token, i in tokenizer["model"]["vocab"].items() if i < 256}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    added = {token["id"]: token for token in tokenizer["added_tokens"]}
    listed = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
    edit_json(folder / "tokenizer_config.json", lambda settings: settings.update(listed))
    parts, _, answer = expected("qwen3_asr", 2.011)
    llm = load(folder, dtype="float32")
    assert_matches(ask(llm, parts), answer, TOLERANCE)
    assert ask(llm, [*parts, "Names: Ada"]).prompt.startswith("<|im_start|>system\nNames: Ada<|")


@pytest.mark.parametrize("family", OMNI)
def test_a_thinker_alone_as_transformers_names_it(load, tmp_path, family):
    folder = shutil.copytree(audio_model(family), tmp_path / "model")
    model = oracle_for(audio_model(family)).model
    model.save_pretrained(folder, save_original_format=False)
    parts, options, answer = expected(family, "audio in a video")
    assert_matches(ask(load(folder, dtype="float32"), parts, options), answer, TOLERANCE)


def test_qwen2_audio_numbers_its_audio_if_its_template_has_none(tmp_path):
    folder = shutil.copytree(audio_model("qwen2_audio"), tmp_path / "model")
    shutil.copy(audio_model("llama") / "chat_template.jinja", folder)
    messages = user(audio(0.3), "and", audio(0.4))
    text = inspect(Settings.of(folder, {}), messages, PromptOptions()).prompt.text
    processor = oracle_for(audio_model("qwen2_audio")).processor
    content = [{"type": "audio"}, {"type": "text", "text": "and"}, {"type": "audio"}]
    options = {"chat_template": processor.default_chat_template, "add_generation_prompt": True}
    assert text == processor.apply_chat_template(user(*content), **options)


def test_ultravox_says_which_model_it_lacks(load):
    with pytest.raises(ModelError, match=r"its text_model_id names.*no folder /no/where"):
        load(audio_model("ultravox"), hf_overrides={"text_model_id": "/no/where"})


@pytest.mark.parametrize("family", ["qwen3_omni_moe", "ultravox"])
def test_encoders_load_alone_and_memory_can_be_profiled(family):
    settings = Settings.of(audio_model(family), {"device": "cpu"})
    model = load_model(settings)
    profile_run(model.runner, model.input_processor, settings)
    features = model.input_processor.processor.audio(audio(1).samples).features[0]
    alone = load_encoders(settings)
    np.testing.assert_array_equal(
        alone.ops.numpy(*run_to_end(alone.encoders["audio"].encode([features]))),
        model.runner.ops.numpy(*run_to_end(model.runner.encode("audio", [features]))),
    )
