"""Every family against transformers on tiny random checkpoints, in float32 and then rounded.

The oracles of HunyuanOCR and Ovis2.5 are corrected first: see `glisk.debug.reference`.
"""

import functools
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints.audio_families import audio
from support.checkpoints.composed import COMPOSED
from support.checkpoints.divergence import (
    MARGIN,
    force_w8a8,
    kl_divergence,
    use_mask,
    without_causality,
    without_the_last_key,
)
from support.checkpoints.oracle import (
    Oracle,
    assert_matches,
    distance,
    edit_json,
    greedy,
    oracle_for,
)
from support.engines import runtime_of
from support.media.visual import VideoCase, movie, picture, user

from glisk.backends.cpu.ops import CpuOps
from glisk.backends.ops import Approximation
from glisk.inputs.conversation import Conversation, PromptOptions
from glisk.models.layers import attention
from glisk.models.processor import SizeOptions
from glisk.models.vision.grids import GridProcessor
from glisk.prompt.positions import sequential

QWEN = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
VIDEO = [*QWEN, "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "glm4v", "glm_ocr", "ernie4_5_vl_moe"]
VIDEO += ["gemma4", "gemma4_moe", "gemma4_unified", "internvl", "internvl_moe"]
VISION = [*VIDEO, "gemma3", "smolvlm", "paddleocr_vl", "hunyuan_vl", "llama4", "ovis2_5"]
VISION += COMPOSED
TEXT = ["llama", "mistral", "qwen2", "qwen3", "gemma3_text"]
TEXT += ["qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "gemma4_text", "glm4"]
TEXT += ["llama4_text", "deepseek_v3", "granite_swa", "bloom", "gemma4_unified_text"]
SIGMOID_ROUTED = ["llama4", "llama4_text", "deepseek_v3", "kimi_vl"]
STEPS, TOLERANCE = 12, 0.002

WIDE, TALL = picture(300, 130, 1), picture(90, 201, 2)
CLIP, OTHER_CLIP = movie(120, 70, 14, 4, 3), movie(60, 100, 9, 3, 4)
# Every frame of both is sampled, so ids and pixels are equal, and only times differ.
SLOW, SLOWER = (VideoCase(CLIP.frames[:6], fps) for fps in (1.2, 0.5))


def cases(family):
    found = [["Tell me about the tides, and at some length, please."]]
    if family in VISION:
        found += [
            [WIDE, "What is it?"],
            ["Compare\n", TALL, "\nwith", WIDE, WIDE, "now"],
            [picture(5, 3)],
        ]
    if family in VIDEO:
        mixes = not family.startswith("glm")  # Their oracle raises on a picture beside a clip.
        found += [
            [CLIP, "and", *[TALL] * mixes, OTHER_CLIP, "?"],
            [*[WIDE] * mixes, OTHER_CLIP],
            [SLOW, "When?"],
            [SLOWER, "When?"],
        ]
    return found


@pytest.fixture(scope="module")
def answers(tiny):
    @functools.cache
    def get(family, **variant):
        options = {"fps": 2} if family.startswith("qwen") and family in VIDEO else {}
        oracle = oracle_for(tiny(family, **variant))
        return [oracle.answer(parts, STEPS, **options) for parts in cases(family)]

    return get


# On torch a step takes ten times as long, and its small chunks are left to test_invariants.py.
@pytest.mark.parametrize(
    ("device", "chunk"),
    [("cpu", 1), ("cpu", 7), ("cpu", 32), ("cpu", 4096), ("torch", 24), ("torch", 4096)],
    indirect=["device"],
)
@pytest.mark.parametrize("family", VISION + TEXT)
def test_cold_cached_alone_and_batched(load, answers, family, chunk, device):
    conversations = [user(*parts) for parts in cases(family)]
    options = {"device": device, "dtype": "float32", "max_num_batched_tokens": chunk}
    alone, batched = load(family, **options), load(family, **options)
    rounds = [[alone.chat(c, greedy(STEPS))[0] for c in conversations] for _ in range(2)]
    rounds += [batched.chat(conversations, greedy(STEPS)) for _ in range(2)]
    for outputs in rounds:
        for output, answer in zip(outputs, answers(family), strict=True):
            assert_matches(output, answer, TOLERANCE)
    assert all(output.num_cached_tokens for output in rounds[1] + rounds[3])


def test_the_same_frames_at_two_rates_differ_only_in_positions(answers):
    slow, slower = answers("qwen2_5_vl")[-2:]
    assert slow.prompt_ids == slower.prompt_ids
    assert abs(slow.logprobs[0] - slower.logprobs[0]).max() > 0.1


@pytest.mark.parametrize("family", [*QWEN, "glm4v"])
def test_one_dimensional_positions_would_fail(load, answers, family, monkeypatch):
    def flat(length, slots):
        positions, next_position = sequential(length, slots)
        return positions.repeat(3, 0), next_position

    monkeypatch.setattr(GridProcessor, "position_rule", staticmethod(flat))
    output = load(family, dtype="float32").chat(user(*cases(family)[1]), greedy(STEPS))[0]
    assert distance(output, answers(family)[1]) > 0.3


@pytest.mark.parametrize("family", ["gemma3", "gemma4_moe", "gemma4_unified"])
def test_a_plain_causal_mask_would_fail(load, answers, monkeypatch, family):
    layout = attention.attention_layout
    monkeypatch.setattr(
        attention,
        "attention_layout",
        lambda chunks, window, _: layout(chunks, window, False),
    )
    output = load(family, dtype="float32").chat(user(*cases(family)[2]), greedy(STEPS))[0]
    assert distance(output, answers(family)[2]) > 0.1


@pytest.mark.parametrize(
    ("family", "endings"),
    [
        (
            "gemma4",
            "input_min input_max output_min output_max layer_scalar position_embedding_table "
            "embed_tokens_per_layer.weight per_layer_model_projection.weight",
        ),
        (
            "gemma4_moe",
            "std_bias std_scale router.scale per_expert_scale norm_1.weight norm_2.weight",
        ),
        ("gemma4_unified", "pos_embedding patch_ln1.weight patch_ln2.weight pos_norm.weight"),
        ("llama4", "class_embedding positional_embedding_vlm layernorm_pre.weight router.weight"),
        ("ovis2_5", "vte.weight head.1.weight position_embedding.weight"),
        ("dots_ocr", "patchifier.norm.weight post_trunk_norm.weight ln_q.weight"),
        ("Keye", "q_norm.weight k_norm.weight position_embedding.weight"),
        ("kimi_vl", "pos_emb.weight kv_a_layernorm.weight e_score_correction_bias"),
        ("qwen3_5_moe", "shared_expert_gate.weight"),
        ("glm_ocr", "attn.q_norm.weight attn.k_norm.weight down_proj.bias"),
        ("internvl", "cls_token lambda_1 lambda_2"),
        ("internvl_moe", "attention.q_norm.weight attention.k_norm.weight tower.layernorm.weight"),
    ],
)
def test_each_special_weight_matters(load, tiny, answers, tmp_path, family, endings):
    def faded(tensor):
        return tensor * torch.linspace(0.3, 1, tensor.numel()).reshape(tensor.shape)

    original = load_file(tiny(family) / "model.safetensors")
    for ending in endings.split():
        folder = shutil.copytree(tiny(family), tmp_path / ending)
        changed = {
            name: faded(tensor) for name, tensor in original.items() if name.endswith(ending)
        }
        save_file(original | changed, folder / "model.safetensors")
        output = load(folder, dtype="float32").chat(user(*cases(family)[1]), greedy(STEPS))[0]
        assert distance(output, answers(family)[1]) > 5 * TOLERANCE, ending


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama4_text", {"attention_chunk_size": 4096}),
        ("llama4_text", {"no_rope_layers": [1] * 4}),
        ("llama4_text", {"attn_temperature_tuning": False}),
        ("llama4_text", {"use_qk_norm": False}),
        ("llama4", {"vision_config": {"rope_theta": 1e9}}),
        ("ovis2_5", {"vision_config": {"layer_types": ["full_attention"] * 2}}),
        ("Keye", {"rope_scaling": {"mrope_section": [16, 0, 0]}}),
        ("deepseek_v3", {"topk_group": 3}),
        ("deepseek_v3", {"norm_topk_prob": False}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("deepseek_v3", {"rope_scaling": {"mscale": 0.001, "mscale_all_dim": 0.001}}),
        ("granite_swa", {"sliding_window": 4096}),
        ("granite_swa", {"residual_multiplier": 1}),
    ],
)
def test_each_special_setting_matters(load, answers, family, change):
    case = 1 if family in VISION else 0
    llm = load(family, dtype="float32", hf_overrides=change)
    output = llm.chat(user(*cases(family)[case]), greedy(STEPS))[0]
    assert distance(output, answers(family)[case]) > 20 * TOLERANCE


@pytest.mark.parametrize("family", ["granite_swa", "bloom"])
def test_attention_without_sinks_or_alibi_would_fail(load, answers, monkeypatch, family):
    monkeypatch.setattr(CpuOps, "load_score_terms", lambda *_: None)
    output = load(family, dtype="float32").chat(user(*cases(family)[0]), greedy(STEPS))[0]
    assert distance(output, answers(family)[0]) > 0.3


def test_ovis_video(load, tiny):
    parts = [SLOW, "and", TALL, "When?"]
    output = load("ovis2_5", dtype="float32").chat(user(*parts), greedy(STEPS))[0]
    answer = oracle_for(tiny("ovis2_5")).answer(parts, STEPS, do_sample_frames=False)
    assert_matches(output, answer, TOLERANCE)


def test_unified_gemma_4_gets_the_pixels_and_samples_of_its_own_processor(load, tiny):
    processor = runtime_of(load("gemma4_unified")).input_processor.processor
    theirs = oracle_for(tiny("gemma4_unified")).inputs([WIDE, audio(0.316)])
    (pixels,) = processor.image(WIDE, SizeOptions()).pixels[0]
    columns = pixels.shape[1] // 12
    patches = pixels.reshape(-1, 12, columns, 12, 3).swapaxes(1, 2).reshape(-1, 12 * 12 * 3)
    is_used = theirs["image_position_ids"][0, :, 0] >= 0
    np.testing.assert_allclose(patches / 255, theirs["pixel_values"][0, is_used], atol=1e-6)
    (frames,) = processor.audio(audio(0.316).samples).features
    np.testing.assert_array_equal(frames, theirs["input_features"][0])


def test_keye_places_each_frame_like_a_picture(load):
    input_processor = runtime_of(load("Keye")).input_processor

    def places(*parts):
        turns = input_processor.parser(trusted=True).turns(user(*parts))
        return input_processor.build(Conversation(turns, PromptOptions())).positions

    clip, still = places(VideoCase(CLIP.frames[:2], 1)), places(CLIP.frames[0])
    start = len("^user\n^")
    frame = still[:, start : -len("$$\n^assistant\n")]
    both = np.hstack([frame, frame - start + frame.max() + 1])
    np.testing.assert_array_equal(clip[:, start : start + both.shape[1]], both)


@pytest.mark.parametrize("size", [(31, 200), (64, 64), (33, 20), (500, 41), (700, 900)])
@pytest.mark.parametrize("family", ["llama4", "kimi_vl"])
def test_padded_pictures(load, tiny, family, size):
    output = load(family, dtype="float32").chat(user(picture(*size)), greedy(2))[0]
    assert_matches(output, oracle_for(tiny(family)).answer([picture(*size)], 2), TOLERANCE)


@pytest.mark.parametrize("size", [(900, 300), (300, 1500), (401, 330), (620, 500)])
def test_pan_and_scan(load, tiny, size):
    parts = ["Read", picture(*size), "\nit"]
    llm = load("gemma3", dtype="float32", max_num_batched_tokens=7)
    output = llm.chat(user(*parts), greedy(STEPS), mm_processor_kwargs={"do_pan_and_scan": True})[0]
    answer = oracle_for(tiny("gemma3")).answer(parts, STEPS, do_pan_and_scan=True)
    assert_matches(output, answer, TOLERANCE)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("smolvlm", {"do_image_splitting": False}),
        ("smolvlm", {"size": {"longest_edge": 50}}),
        ("gemma4", {"max_soft_tokens": 140}),
        ("gemma4_unified", {"max_soft_tokens": 140}),
        ("internvl", {"max_patches": 3}),
        ("internvl", {"crop_to_patches": False}),
        ("qwen2_vl", {"size": {"shortest_edge": 3136, "longest_edge": 10_000}}),
        ("qwen3_vl", {"size": {"shortest_edge": 90_000, "longest_edge": 120_000}}),
    ],
)
def test_processor_options(load, tiny, family, options):
    output = load(family, dtype="float32").chat(user(WIDE), greedy(4), mm_processor_kwargs=options)[
        0
    ]
    assert_matches(output, oracle_for(tiny(family)).answer([WIDE], 4, **options), TOLERANCE)


@pytest.mark.parametrize("count", [3, 30, 100])
def test_smolvlm_video(load, tiny, count):
    clip = movie(32, 32, count, 4)
    output = load("smolvlm", dtype="float32").chat(user(clip, "What moves?"), greedy(STEPS))[0]
    answer = oracle_for(tiny("smolvlm")).answer([clip, "What moves?"], STEPS, do_resize=False)
    assert_matches(output, answer, TOLERANCE)


@pytest.mark.parametrize("frames", [3, 5, 7, 8, 32])
def test_timestamps_follow_the_frames_that_are_sampled(load, tiny, frames):
    clips = [movie(64, 64, 120, 2), movie(64, 64, 50, 5)]
    llm = load("qwen3_vl", dtype="float32")
    output = llm.chat(user(*clips), greedy(2), media_io_kwargs={"video": {"num_frames": frames}})[0]
    answer = oracle_for(tiny("qwen3_vl")).answer(clips, 2, num_frames=frames, fps=None)
    assert_matches(output, answer, TOLERANCE)


@pytest.mark.parametrize(("count", "fps"), [(40, 30), (100, 24), (77, 7.5), (95, 3)])
def test_glm_ocr_samples_by_the_length_of_the_clip(load, tiny, count, fps):
    clip = movie(56, 56, count, fps)
    input_processor = runtime_of(load("glm_ocr", max_image_tokens=4096)).input_processor
    turns = input_processor.parser(trusted=True).turns(user(clip))
    ids = input_processor.build(Conversation(turns, PromptOptions())).token_ids.tolist()
    assert ids == oracle_for(tiny("glm_ocr")).inputs([clip])["input_ids"][0].tolist()


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("family", [name for name in VISION if name not in COMPOSED])
def test_what_transformers_saves_today(load, tiny, answers, tmp_path, family, original_names):
    oracle = Oracle(tiny(family))
    oracle.model.save_pretrained(
        tmp_path, max_shard_size="500KB", save_original_format=original_names
    )
    oracle.processor.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists()
    outputs = load(tmp_path, dtype="float32").chat(
        [user(*parts) for parts in cases(family)], greedy(STEPS)
    )
    for output, answer in zip(outputs, answers(family), strict=True):
        assert_matches(output, answer, TOLERANCE)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0},
        {
            "rope_type": "yarn",
            "factor": 4.0,
            "beta_fast": 4,
            "mscale": 1,
            "mscale_all_dim": 0.5,
            "truncate": False,
        },
    ],
)
def test_rope_scaling(load, tiny, tmp_path, scaling):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    scaling = scaling | {"original_max_position_embeddings": 64}
    edit_json(folder / "config.json", lambda config: config.update(rope_scaling=scaling))
    parts = cases("llama")[0]
    output = load(folder, dtype="float32").chat(user(*parts), greedy(STEPS))[0]
    assert_matches(output, Oracle(folder).answer(parts, STEPS), TOLERANCE)


# Each family's measured `divergence`, in millinats: with 8-bit weights and activations, and in
# bfloat16. The first is the largest of four runs that round differently, as kernel sets do.
MEASURED = {
    "qwen2_vl": (8.7, 1.1),
    "qwen2_5_vl": (11, 1.4),
    "qwen3_vl": (4, 0.67),
    "qwen3_vl_moe": (2.6, 0.36),
    "qwen3_5": (13, 1),
    "qwen3_5_moe": (8.6, 0.76),
    "glm4v": (14, 2.3),
    "glm_ocr": (10, 2.1),
    "ernie4_5_vl_moe": (3.5, 0.59),
    "gemma4": (6.2, 2.6),
    "gemma4_moe": (0.086, 0.12),
    "gemma4_unified": (6.8, 0.82),
    "internvl": (3, 0.61),
    "internvl_moe": (1.8, 0.34),
    "gemma3": (5.8, 1.2),
    "smolvlm": (6.6, 0.91),
    "paddleocr_vl": (4.6, 0.52),
    "hunyuan_vl": (1, 0.21),
    "llama4": (2.3, 0.42),
    "ovis2_5": (3.1, 0.63),
    "dots_ocr": (4.5, 0.82),
    "Keye": (3.4, 0.45),
    "kimi_vl": (1.9, 0.5),
    "llama": (2.8, None),
    "mistral": (2.4, None),
    "qwen2": (3.5, None),
    "qwen3": (1.9, None),
    "gemma3_text": (1.5, None),
    "qwen3_moe": (1.7, None),
    "qwen3_5_text": (1.5, None),
    "qwen3_5_moe_text": (1.1, None),
    "gemma4_text": (7.7, None),
    "glm4": (1.7, None),
    "llama4_text": (1.7, None),
    "deepseek_v3": (1.6, None),
    "granite_swa": (0.68, None),
    "bloom": (0.67, None),
    "gemma4_unified_text": (2.1, None),
}
FLOAT16_BOUND = 0.15  # The largest measured is 0.04, and the smallest under a wrong mask 0.4.
NEVER_FLOAT16 = {"gemma3", "glm4v", "glm_ocr"}  # They overflow it, and run in bfloat16 instead.
# Attention adds so little to these that one missing key is close to the rounding noise.
WEAK_ATTENTION = {"qwen3_5_text", "qwen3_5_moe_text", "granite_swa"}


def decisive(family):
    """Asks for routers that are far from ties, where any rounding would swap an expert."""
    return {"decisive": True} if "moe" in family or family in SIGMOID_ROUTED else {}


@pytest.fixture
def divergence(load, tiny, answers):
    def measure(family, **options):
        llm = load(tiny(family, **decisive(family)), **options)
        conversations = [user(*parts) for parts in cases(family)]
        return kl_divergence(llm, conversations, answers(family, **decisive(family)))

    return measure


@pytest.mark.parametrize("family", VISION + TEXT)
def test_w8a14_is_within_the_bound(divergence, family):
    """Tiny layers keep 14-bit activations, unless they are told otherwise."""
    assert divergence(family) < MARGIN * MEASURED[family][0]


@pytest.mark.parametrize("family", VISION + TEXT)
def test_w8a8_is_within_a_bound_that_a_wrong_mask_fails(divergence, monkeypatch, family):
    force_w8a8(monkeypatch)
    w8a8, bfloat16 = MEASURED[family]
    assert divergence(family) < MARGIN * w8a8

    use_mask(monkeypatch, without_causality if family in WEAK_ATTENTION else without_the_last_key)
    assert divergence(family) > max(MARGIN * w8a8, MARGIN * (bfloat16 or 0), FLOAT16_BOUND)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma3", "smolvlm", "internvl"])
def test_long_sums_at_most_double_the_bound(divergence, monkeypatch, family):
    force_w8a8(monkeypatch, Approximation.INT8_ATTENTION | Approximation.LONG_SUMS)
    assert divergence(family) < 2 * MARGIN * MEASURED[family][0]


@pytest.mark.parametrize(
    ("family", "dtype"),
    [(family, "bfloat16") for family in VISION]
    + [(family, "float16") for family in VISION if family not in NEVER_FLOAT16],
)
def test_half_precision_on_torch_is_within_the_bound(divergence, torch_device, family, dtype):
    bound = MARGIN * MEASURED[family][1] if dtype == "bfloat16" else FLOAT16_BOUND
    assert divergence(family, device=torch_device, dtype=dtype) < bound
