"""CLIP and SigLIP beside transformers: tiny random ones, and SigLIP 2's real weights."""

import numpy as np
import pytest
import skimage.data
from PIL import Image
from support.checkpoints import dual_encoders
from support.engines import runtime_of
from support.media.visual import encoded, image_part, movie, picture, text_pdf, user
from support.server.in_process import InProcess

from glisk import InputError
from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.hub import cached_folder
from glisk.config.defaults import EMBEDDING_MODEL
from glisk.media import files
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits
from glisk.prompt.tokenizer import Tokenizer
from glisk.utils.interrupts import never_interrupt

TEXTS = ["a cat", "A cup of coffee, on a saucer.", ""]
PICTURES = [picture(50, 50), picture(131, 40, 1), picture(33, 97, 2)]
real = pytest.mark.xdist_group("minilm")


def vectors(llm, inputs, **options):
    return np.array([each.outputs.embedding for each in llm.embed(inputs, **options)])


@pytest.mark.parametrize("kind", dual_encoders.KINDS)
def test_each_kind_embeds_as_transformers_does(load, device, tmp_path, kind):
    folder = dual_encoders.write(kind, tmp_path)
    found = vectors(load(folder, dtype="float32", device=device), [*TEXTS, *PICTURES])
    expected = dual_encoders.reference(folder, TEXTS, PICTURES)
    np.testing.assert_allclose(found, expected, atol=2e-3 if kind == "clip" else 1e-4)


@pytest.mark.parametrize("kind", ["clip", "siglip2"])
def test_a_batch_changes_no_bit(load, tmp_path, kind):
    folder = dual_encoders.write(kind, tmp_path)
    mixed = [each for seed in range(12) for each in (picture(40 + seed, 60, seed), f"text {seed}")]
    alone = load(folder)
    assert np.array_equal(vectors(load(folder), mixed), [vectors(alone, each)[0] for each in mixed])


def test_documents_clips_routes_and_refusals(load, tmp_path):
    llm = load(dual_encoders.write("siglip", tmp_path))
    pdf = text_pdf(["One.", "Two."])
    pages = [files.open_page(Blob(pdf), page, (255,) * 3, MediaLimits()) for page in (0, 1)]
    whole, clip, *each = vectors(llm, [pdf, movie(64, 48, 12, 4).content, *pages])
    assert whole @ sum(each) / np.linalg.norm(sum(each)) > 0.999 > whole @ clip
    server = InProcess(llm)
    part = image_part(PICTURES[0])
    expected, text = vectors(llm, [PICTURES[0], "a cat"])
    reply = server.post("/v1/embeddings", json={"messages": user(part)}).json()
    assert reply["data"][0]["embedding"] == pytest.approx(expected, abs=1e-6)
    scored = server.post("/score", json={"text_1": "a cat", "text_2": {"content": [part]}}).json()
    assert scored["data"][0]["score"] == pytest.approx(text @ expected, abs=1e-5)
    assert (
        len(llm.embed("a" * 99, truncate_prompt_tokens=9)[0].prompt_token_ids)
        == dual_encoders.LENGTH
    )
    for given, cause in [("a" * 99, "of at most 40"), ([[PICTURES[0], "a cat"]], "not both")]:
        with pytest.raises(InputError, match=cause):
            llm.embed(given)


def test_a_large_jpeg_is_decoded_smaller_and_still_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    blob = Blob(encoded(picture(2000, 1000), "JPEG", exif=exif))
    stored = files.StoredImage(blob, 0, MediaLimits(), never_interrupt, enough_side=200)
    assert stored.decode((255,) * 3).size == (250, 500)


@real
def test_the_real_weights(load):
    photos = [Image.fromarray(each()) for each in (skimage.data.chelsea, skimage.data.coffee)]
    large = photos[0].resize((2706, 1800), Image.Resampling.LANCZOS)
    inputs = [*TEXTS[:2], *photos, encoded(large, "JPEG", quality=98)]
    exact, default = (
        vectors(load(EMBEDDING_MODEL, dtype=each), inputs) for each in ("float32", "auto")
    )
    shown = files.open_page(Blob(inputs[-1]), 0, (255,) * 3, MediaLimits())
    expected = dual_encoders.reference(
        cached_folder(EMBEDDING_MODEL, None), TEXTS[:2], [*photos, shown]
    )
    assert (exact * expected).sum(1).min() > 0.9999
    assert (default * expected).sum(1).min() > 0.995


@real
def test_a_vocabulary_that_is_cut_down_gives_the_same_tokens(load, tmp_path, monkeypatch):
    whole = runtime_of(load(EMBEDDING_MODEL)).input_processor.tokenizer
    texts = [
        "Zoë's   café №5",
        "浜辺の犬 🐕\U000e0041",
        "<eos> a<b>\n\n\tc",
        "antidisestablishmentarianism",
    ]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for text in texts:
        checkpoint = Checkpoint(cached_folder(EMBEDDING_MODEL, None))
        checkpoint.limit_vocabulary([text])
        assert len(checkpoint.tokenizer_json()) < 200_000
        small = Tokenizer(checkpoint.tokenizer_json())
        assert small.encode_typed(small.escape(text)) == whole.encode_typed(whole.escape(text))
