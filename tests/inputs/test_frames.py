"""Frames that the client has chosen, and the options in a message's part."""

import re

import numpy as np
import pytest
from support.checkpoints.oracle import greedy
from support.engines import runtime_of
from support.media.awkward import clip
from support.media.visual import data_url, encoded, image_part, movie, picture, user, video_part
from support.server.serving import website

from glisk import InputError
from glisk.errors import LimitError

FRAMES = movie(64, 64, 12, 2).frames
ARRAY = np.stack(FRAMES)
URLS = [data_url(frame) for frame in FRAMES]
EVERY_FRAME = {"mm_processor_kwargs": {"num_frames": 12}}


def answer(llm, part, **options):
    result = llm.chat(user(part, "What?"), greedy(2), **options)[0]
    return result.prompt_token_ids, result.outputs


def prompt_of(llm, part, **options):
    return runtime_of(llm).input_processor.detokenize(answer(llm, part, **options)[0])


def times(llm, part, **options):
    return [float(t) for t in re.findall(r"<([\d.]+) seconds>", prompt_of(llm, part, **options))]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "smolvlm", "glm4v"])
def test_every_way_to_give_frames_is_the_clip(load, family):
    llm = load(family)
    twin = answer(llm, clip(FRAMES, rate=2), **EVERY_FRAME)
    inline = "data:video/jpeg;base64," + ",".join(url.partition(",")[2] for url in URLS)
    for part in [
        ARRAY,
        FRAMES,
        {"type": "video", "video": URLS},
        {"type": "video", "video": FRAMES, "fps": 2},
        {"type": "video", "video": list(ARRAY), "sample_fps": 2.0},
        {"type": "video", "video": ARRAY / 255},
        {"type": "video", "video": np.moveaxis(ARRAY, 3, 1).astype(np.float32)},
        {"type": "video", "video": (ARRAY, {"fps": 2, "video_backend": "opencv"})},
        {"type": "video_url", "video_url": {"url": inline}},
    ]:
        assert answer(llm, part) == twin


def test_frames_in_a_raw_prompt(load):
    llm = load("qwen3_vl")
    marker = "<|vision_start|><|video_pad|><|vision_end|>"

    def outputs(video, count=1):
        prompt = {"prompt": marker * count, "multi_modal_data": {"video": video}}
        return llm.generate(prompt, greedy(2))[0].outputs

    twin = outputs(clip(FRAMES, rate=2))
    for video in (ARRAY, FRAMES, list(ARRAY), (ARRAY, {"fps": 2}), [ARRAY], [(ARRAY, None)]):
        assert outputs(video) == twin
    assert outputs([ARRAY, ARRAY], 2) == outputs([FRAMES, FRAMES], 2) != twin


def test_frames_may_be_links(load):
    llm = load("qwen3_vl", allowed_media_domains=["127.0.0.1"])
    with website({f"/{i}": encoded(frame) for i, frame in enumerate(FRAMES)}) as site:
        links = [f"{site.url}/{i}" for i in range(12)]
        assert answer(llm, {"type": "video", "video": links}) == answer(llm, ARRAY)


def test_a_picture_may_be_an_array(load):
    llm = load("qwen3_vl")
    assert answer(llm, ARRAY[0]) == answer(llm, FRAMES[0])


def test_metadata_gives_the_frames_their_true_times(load):
    llm = load("qwen3_vl")
    metadata = {"fps": 30.0, "frames_indices": np.array([30, 90, 300, 360]), "duration": 20}
    assert times(llm, (ARRAY[:4], metadata)) == [2, 11]
    assert times(llm, (ARRAY[:4], {"fps": 30, "total_num_frames": 240})) == [1, 5]
    kwargs = {"video": {"fps": 30, "frames_indices": [30, 90, 300, 360]}}
    assert times(llm, {"type": "video", "video": URLS[:4]}, media_io_kwargs=kwargs) == [2, 11]


def test_do_sample_frames(load):
    llm, content = load("qwen3_vl"), clip(FRAMES, rate=6)
    sampled, whole = answer(llm, content), answer(llm, content, **EVERY_FRAME)
    assert sampled != whole
    assert answer(llm, content, mm_processor_kwargs={"do_sample_frames": True}) == sampled
    assert answer(llm, content, mm_processor_kwargs={"do_sample_frames": False}) == whole
    assert answer(llm, (ARRAY, {"fps": 6, "do_sample_frames": True})) == sampled
    as_qwen_does = {"do_sample_frames": False, "fps": [6.0]}
    assert answer(llm, ARRAY, mm_processor_kwargs=as_qwen_does) == whole
    with pytest.raises(LimitError, match="12 frames, of which all are to be used"):
        answer(load("qwen3_vl", media_limits={"frames": 8}), ARRAY)


@pytest.mark.parametrize(
    ("keys", "kwargs"),
    [
        ({"nframes": 6}, {"num_frames": 6}),
        ({"fps": 4}, {"fps": 4}),
        ({"fps": 6, "max_frames": 6}, {"num_frames": 6}),
        ({"min_frames": 8}, {"num_frames": 8}),
        ({"max_pixels": 1024}, {"max_pixels": 1024}),
        ({"min_pixels": 16384}, {"min_pixels": 16384}),
        ({"total_pixels": 2048}, {"max_pixels": 1024}),
        ({"resized_width": 32, "resized_height": 32}, {"max_pixels": 1024}),
    ],
)
def test_qwens_keys_apply_to_their_own_part(load, keys, kwargs):
    llm, part = load("qwen3_vl"), video_part(clip(FRAMES, rate=6))
    twin = answer(llm, part, mm_processor_kwargs=kwargs)
    assert answer(llm, part | keys) == twin != answer(llm, part)
    assert answer(llm, part | {"video_url": part["video_url"] | keys}) == twin


def test_a_parts_keys_stay_under_the_servers_ceiling(load):
    llm, part = load("qwen3_vl", mm_processor_kwargs={"max_pixels": 4096}), image_part(FRAMES[0])
    huge = {"resized_width": 10**6, "resized_height": 10**6, "max_pixels": 10**12}
    assert answer(llm, part | huge) == answer(llm, part)


def test_a_part_of_a_clip_keeps_its_true_times(load):
    llm, part = load("qwen3_vl"), video_part(clip(FRAMES, rate=1))
    excerpt = part | {"video_start": 4, "video_end": 8}
    assert times(llm, excerpt) == [4.5, 6.5]
    twin = ARRAY[4:8], {"fps": 1, "frames_indices": [4, 5, 6, 7]}
    assert answer(llm, excerpt) == answer(llm, twin)
    assert times(llm, part | {"video_start": 10}) == [10.5]


def test_a_key_that_is_not_honoured_is_named(load, caplog):
    part = image_part(picture(40, 40)) | {"cache_control": {}, "uuid": "a"}
    llm = load("smolvlm")
    plain = answer(llm, part)
    assert "not honoured" not in caplog.text
    assert answer(llm, part | {"max_pixels": 9, "crop": [1, 2]}) == plain
    assert "not honoured for this model: 'max_pixels', 'crop'" in caplog.text


@pytest.mark.parametrize(
    ("video", "keys", "cause"),
    [
        ([], {}, "list of frames is empty"),
        ([URLS[0], data_url(b"junk")], {}, "frame 2: it is not an image"),
        (ARRAY[0], {}, r"is not \[frames, height"),
        (ARRAY - 0.5, {}, "from 0 to 255"),
        (np.zeros((2, 9, 9, 7), np.uint8), {}, "channels"),
        ((ARRAY, {"frames_indices": [1, 2]}), {}, "has 2 for 12 frames"),
        (ARRAY, {"nframes": "many"}, "nframes must be a whole number"),
        (ARRAY, {"video_start": 7}, "it ends at 6 s"),
        (ARRAY, {"video_start": 3, "video_end": 2}, "must come after"),
        (ARRAY, {"resized_width": 64}, "both"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_is_named(load, video, keys, cause):
    with pytest.raises(InputError, match=rf"content\[0\].*{cause}"):
        answer(load("qwen3_vl"), {"type": "video", "video": video} | keys)
