"""Video pruning, against transformers' decoder fed what survives."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from support.checkpoints.oracle import assert_matches, greedy, oracle_for
from support.engines import runtime_of
from support.media.visual import VideoCase, movie, picture, user

from glisk.debug.verification import Answer
from glisk.prompt.pruning import retained_count, select_frame_groups, select_tokens

STEPS, RATE = 6, 0.6
CLIP, OTHER, STILL = movie(120, 70, 16, 4, 3), movie(60, 130, 12, 2, 4), picture(100, 70)
ORDERS = {
    "video, image": [CLIP, "and", STILL, "?"],
    "image, video": [STILL, OTHER],
    "two videos": [CLIP, OTHER, "Which?"],
}


def decoder_inputs(oracle, parts):
    """What transformers hands its decoder, and each video's (groups, tokens in a group)."""
    options = {"do_resize": False} if oracle.model.config.model_type == "smolvlm" else {"fps": 2}
    inputs, inner, seen = oracle.inputs(parts, **options), oracle.model.model, {}
    decoder = getattr(inner, "language_model", None) or inner.text_model
    with decoder.register_forward_pre_hook(
        lambda _, __, kwargs: seen.update(kwargs), with_kwargs=True
    ):
        oracle.model(**inputs)
    ids = inputs["input_ids"][0]
    if "video_grid_thw" not in inputs:
        shapes, token = [(inputs["pixel_values"].shape[1], 16)], oracle.model.config.image_token_id
        seen["position_ids"] = torch.arange(len(ids))[None]
    else:
        shapes = [(t, h * w // 4) for t, h, w in inputs["video_grid_thw"].tolist()]
        token = oracle.model.config.video_token_id
    return decoder, ids, seen, torch.where(ids == token)[0], shapes


def evs_mask(embeddings, places, shapes):
    keep = torch.ones(len(embeddings), dtype=torch.bool)
    for clip, (groups, size) in zip(
        places.split([math.prod(s) for s in shapes]), shapes, strict=True
    ):
        frames = embeddings[clip].double().reshape(groups, size, -1)
        change = 1 - torch.cosine_similarity(frames[1:], frames[:-1], dim=-1)
        count = max(size, groups * size * 4 // 10)
        keep[
            clip[size:][change.flatten().argsort(descending=True, stable=True)[count - size :]]
        ] = False
    return keep


@torch.no_grad()
def pruned_answer(oracle, parts, choose):
    decoder, ids, seen, places, shapes = decoder_inputs(oracle, parts)
    keep = choose(seen["inputs_embeds"][0], places, shapes)
    x, positions = seen["inputs_embeds"][:, keep], seen["position_ids"][..., keep]
    next_position, extras = seen["position_ids"].max() + 1, {}
    tokens, logprobs = [], []
    for step in range(STEPS):
        if (visual := seen.get("visual_pos_masks")) is not None:
            extras["visual_pos_masks"] = torch.nn.functional.pad(visual[:, keep], (0, step))
            extras["deepstack_visual_embeds"] = [
                e[keep[visual[0]]] for e in seen["deepstack_visual_embeds"]
            ]
        mask = torch.ones(
            x.shape[:2], dtype=torch.long
        )  # Or gaps would be read as packed sequences.
        hidden = decoder(inputs_embeds=x, position_ids=positions, attention_mask=mask, **extras)[0]
        logprobs.append(oracle.model.lm_head(hidden[0, -1]).log_softmax(-1).numpy())
        tokens.append(int(logprobs[-1].argmax()))
        x = torch.cat([x, decoder.embed_tokens(torch.tensor([tokens[-1:]]))], 1)
        positions = torch.cat(
            [positions, torch.full_like(positions[..., :1], next_position + step)], -1
        )
    return Answer(ids[keep].tolist(), tokens, np.array(logprobs))


@pytest.mark.parametrize(
    ("family", "parts"),
    [
        pytest.param(f, parts, id=f"{f} {name}")
        for f in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
        for name, parts in ORDERS.items()
    ]
    + [pytest.param("smolvlm", [movie(32, 32, 12, 2), "What?"], id="smolvlm")],
)
def test_evs(load, tiny, family, parts):
    answer = pruned_answer(oracle_for(tiny(family)), parts, evs_mask)
    for chunk, cache_bytes in [
        (4096, 10**8),
        (7, 1),
    ]:  # The second cache is smaller than any piece.
        llm = load(
            family,
            dtype="float32",
            video_pruning_rate=RATE,
            max_num_batched_tokens=chunk,
            encoder_cache_bytes=cache_bytes,
        )
        cold, cached = (llm.chat(user(*parts), greedy(STEPS))[0] for _ in range(2))
        assert_matches(cold, answer, 0.002)
        assert cached.num_cached_tokens > 0 and cached.outputs == cold.outputs


def still_but_for_second_six():
    frames = [picture(64, 64)] * 16
    frames[12:14] = [picture(64, 64, 1), picture(64, 64, 2)]
    return VideoCase(frames, 2)


@pytest.mark.parametrize("method", ["evs", "frames"])
def test_survivors_follow_their_own_timestamps(load, method):
    llm = load("qwen3_vl", video_pruning_rate=0.625, video_pruning_method=method)
    cold, cached = (llm.chat(user(still_but_for_second_six()), greedy(4))[0] for _ in range(2))
    text = runtime_of(llm).input_processor.detokenize(cold.prompt_token_ids)
    counts = {
        stamp[-4:].strip("<"): body.count("video_pad")
        for stamp, body in pairwise(text.split(" seconds>"))
    }
    assert {stamp: count for stamp, count in counts.items() if count} == {
        "0.2": 4,
        "6.2": 4,
        "7.2": 4,
    }
    assert len(counts) == (8 if method == "evs" else 3)
    assert cached.outputs == cold.outputs


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl"])
def test_dropped_frames_leave_the_others_at_their_times(load, tiny, family):
    def choose(embeddings, places, shapes):
        keep = torch.ones(len(embeddings), dtype=torch.bool)
        keep[places.reshape(shapes[0])[1:6].flatten()] = False
        return keep

    parts = [still_but_for_second_six(), "When?"]
    llm = load(family, dtype="float32", video_pruning_rate=0.625, video_pruning_method="frames")
    output = llm.chat(user(*parts), greedy(STEPS))[0]
    assert_matches(output, pruned_answer(oracle_for(tiny(family)), parts, choose), 0.002)


def test_dropped_frames_are_never_encoded(load):
    llm = load("smolvlm", video_pruning_rate=0.75, video_pruning_method="frames")
    output = llm.chat(user(movie(64, 64, 16, 2)), greedy(1))[0]
    assert output.metrics.pieces_encoded == 2
    assert "series of two frames" in runtime_of(llm).input_processor.detokenize(
        output.prompt_token_ids
    )


def test_counts_are_exact_and_ties_go_to_the_earlier():
    assert (retained_count(10, 0.9, 0), retained_count(100, 0.99, 16), retained_count(7, 0, 1)) == (
        1,
        16,
        7,
    )
    rows = select_tokens([np.array([0.5, 0, 0.5]), np.array([0.5, 0.9, 0]), np.zeros(3)], 6)
    assert [group.tolist() for group in rows] == [[0, 2], [1], []]


def test_slow_change_adds_up_against_the_last_kept_frame():
    ramp = [np.full((1, 8, 8, 3), level, np.uint8) for level in (0, 10, 21, 33, 46, 60, 61, 60)]
    kept = select_frame_groups(ramp, 0.625)
    assert kept[0] == 0 and len(kept) == 3
    assert min(np.diff([int(ramp[i][0, 0, 0, 0]) for i in kept])) > 20
