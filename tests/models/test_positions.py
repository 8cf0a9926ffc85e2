"""Rotary tables, position rules and masks."""

import numpy as np
import pytest

from glisk.errors import ModelError
from glisk.models.layers.attention import attention_layout
from glisk.models.layers.rotary import alternating, chunked, decoder_rotary, interleaved
from glisk.prompt.layout import Placeholder
from glisk.prompt.positions import grids, sequential
from glisk.prompt.prompt import Prompt
from glisk.step import CacheKind, Chunk, EmbeddingRows, Readout


def test_band_tables():
    assert chunked([16, 24, 24]).tolist() == [0] * 16 + [1] * 24 + [2] * 24
    assert chunked([16] * 4).tolist() == [0] * 16 + [1] * 16 + [2] * 16 + [3] * 16
    assert interleaved([24, 20, 20]).tolist() == [0, 1, 2] * 20 + [0] * 4
    assert interleaved([11, 11, 10]).tolist() == [0, 1, 2] * 10 + [0, 1]
    assert alternating([22, 22, 20]).tolist() == [1, 2] * 22 + [0] * 20


def test_partial_width_and_ntk_alpha():
    partial = decoder_rotary(
        {"rope_theta": 1e4, "partial_rotary_factor": 0.5}, 128, chunked([8, 12, 12])
    )
    np.testing.assert_allclose(partial.frequencies, 1e4 ** -(np.arange(32) / 32), rtol=1e-6)
    alpha = decoder_rotary({"rope_theta": 1e4, "type": "xdrope", "alpha": 1000.0}, 128)
    base = 1e4 * 1000 ** (128 / 126)
    np.testing.assert_allclose(alpha.frequencies, base ** -(np.arange(64) / 64), rtol=1e-6)


def test_unknown_scaling_and_wrong_sections_are_refused():
    with pytest.raises(ModelError, match="longrope"):
        decoder_rotary({"rope_theta": 1e4, "rope_type": "longrope"}, 64)
    with pytest.raises(ModelError, match="cover 12 bands"):
        decoder_rotary({"rope_theta": 1e4}, 64, chunked([4, 4, 4]))


def test_the_grid_rule():
    slots = [
        (1, Placeholder(1, 2, "")),
        (3, Placeholder(1, 2, "", time=5)),
        (6, Placeholder(2, 1, "")),
    ]
    positions, next_position = grids(9, slots)
    assert positions.tolist() == [
        [0, 1, 1, 6, 6, 7, 8, 8, 10],
        [0, 1, 1, 1, 1, 7, 8, 9, 10],
        [0, 1, 2, 1, 2, 7, 8, 8, 10],
    ]
    assert next_position == 11


@pytest.mark.parametrize(("rule", "axes"), [(grids, 3), (sequential, 1)])
def test_empty_prompts_plain_text_and_empty_spans(rule, axes):
    positions, next_position = rule(0, [])
    assert (positions.shape, next_position) == ((axes, 0), 0)
    for slots in ([], [(2, Placeholder(0, 7, ""))]):
        positions, next_position = rule(4, slots)
        assert (positions.tolist(), next_position) == ([[0, 1, 2, 3]] * axes, 4)


def test_generated_tokens_resume_on_every_axis():
    prompt = Prompt(np.zeros(4, np.int32), *grids(4, [(0, Placeholder(2, 2, ""))]))
    assert prompt.positions_within(3, 6).tolist() == [[0, 2, 3], [1, 2, 3], [1, 2, 3]]
    assert prompt.positions_within(5, 6).tolist() == [[3]] * 3


@pytest.mark.parametrize("window", [None, 1, 8, 40])
@pytest.mark.parametrize("bidirectional", [True, False])
def test_an_image_is_bidirectional_within_the_window(window, bidirectional):
    image = EmbeddingRows(3, None, range(16), True)
    chunk = Chunk(10, [0] * 30, None, [image], dict.fromkeys(CacheKind, ()), Readout())
    layout = attention_layout([chunk], window, bidirectional)
    query, key = np.arange(10, 40)[:, None], np.arange(40)
    in_image = (query >= 13) & (query < 29) & (key >= 13) & (key < 29)
    dense = ((key <= query) | in_image & bidirectional) & (query - key < (window or 99))
    seen = (np.array(layout.begins)[:, None] <= key) & (key < np.array(layout.ends)[:, None])
    np.testing.assert_array_equal(seen, dense)
