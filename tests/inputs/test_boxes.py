"""Families whose boxes are in pixels, and the prompt that dots.ocr's own parser sends."""

import shutil

import pytest
from PIL import Image
from support.checkpoints.audio_models import audio_model
from support.checkpoints.oracle import edit_json
from support.media.visual import image_part, movie, user

from glisk.config.settings import Settings
from glisk.inputs.conversation import Conversation, PromptOptions
from glisk.loading.load import load_input_processor_alone

PAGE = Image.new("RGB", (1654, 2339), "white")  # A4 at 200 dpi.
SMALL = Image.new("RGB", (56, 56))
MARKER = "<|img|><|imgpad|><|endofimg|>"


@pytest.fixture
def input_processor_of(tiny, tmp_path):
    """A tiny family with the published limits."""

    def make(family, **options):
        source = audio_model(family) if "omni" in family else tiny(family)
        folder = shutil.copytree(source, tmp_path / family, dirs_exist_ok=True)
        for path in folder.glob("*preprocessor_config.json"):
            edit_json(path, lambda config: config.update(max_pixels=11_289_600))
        context = {"max_position_embeddings": 32_768}
        if "omni" in family:
            context = {"thinker_config": {"text_config": context}}
        return load_input_processor_alone(Settings.of(folder, options | {"hf_overrides": context}))

    return make


def conversation(input_processor, messages):
    return Conversation(input_processor.parser(trusted=True).turns(messages), PromptOptions())


def sizes(input_processor, *parts):
    return list(input_processor.build(conversation(input_processor, user(*parts))).image_sizes)


@pytest.mark.parametrize("family", ["dots_ocr", "qwen2_5_vl", "qwen2_5_omni"])
def test_a_page_keeps_its_scale_unless_a_size_is_chosen(input_processor_of, family):
    input_processor = input_processor_of(family)
    assert sizes(input_processor, PAGE) == [(1652, 2352)]
    assert sizes(input_processor, image_part(PAGE, detail="high")) == [(1652, 2352)]
    assert sizes(input_processor, image_part(PAGE, detail="low")) == [(364, 532)]
    assert sizes(input_processor_of(family, max_image_tokens=1280), PAGE) == [(840, 1176)]


def test_the_cap_stays_where_it_moves_no_box(input_processor_of):
    assert sizes(input_processor_of("qwen2_vl"), PAGE) == [(840, 1176)]
    input_processor = input_processor_of("qwen2_5_vl")
    clip = input_processor.build(conversation(input_processor, user(movie(1400, 1400, 2, 2))))
    assert [len(span.rows) for span in clip.spans] == [35 * 35]
    page = conversation(input_processor, user(PAGE))
    page.media[0].needs_boxes = False
    assert list(input_processor.build(page).image_sizes) == [(840, 1176)]


def count_controls(input_processor, messages):
    ids = input_processor.build(conversation(input_processor, messages)).token_ids.tolist()
    tokens = "<|img|>", "<|im_end|>"
    return input_processor.detokenize(ids), [
        ids.count(input_processor.tokenizer.token_id(t)) for t in tokens
    ]


def test_a_typed_marker_stands_for_its_messages_picture(input_processor_of):
    input_processor = input_processor_of("dots_ocr")
    parsers = count_controls(input_processor, user(SMALL, MARKER + "Read <|im_end|>"))
    assert parsers == count_controls(input_processor, user(SMALL, "Read <|im_end|>"))
    assert parsers[1] == [1, 1] and parsers[0].count("<|img|>") == 1
    placed = count_controls(input_processor, user(SMALL, SMALL, f"A{MARKER}B{MARKER}"))
    assert placed == count_controls(input_processor, user("A", SMALL, "B", SMALL))


@pytest.mark.parametrize(
    ("messages", "turns"),
    [
        (user(SMALL, MARKER * 2), 1),
        (user(SMALL, "<|img|><|imgpad|>"), 1),
        ([*user(SMALL), {"role": "assistant", "content": "Yes."}, *user(MARKER)], 3),
    ],
)
def test_other_typed_markers_stay_text(input_processor_of, messages, turns):
    text, counts = count_controls(input_processor_of("dots_ocr"), messages)
    assert counts == [1, turns] and text.count("<|img|>") > 1
