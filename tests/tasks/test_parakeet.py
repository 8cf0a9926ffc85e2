"""Parakeet's model, on tiny random checkpoints."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from support.checkpoints import parakeet
from support.checkpoints.audio_families import RATE, audio
from support.engines import runtime_of
from support.media.visual import user

from glisk import InputError
from glisk.models.audio.features import nemo_mel
from glisk.tasks.speech.parakeet import ParakeetRecogniser
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.windows import AudioWindow
from glisk.utils.interrupts import never_interrupt

AS_V3 = {"attention_bias": False, "convolution_bias": False, "scale_input": False}
SOUNDS = [audio(seconds, seed).samples for seed, seconds in enumerate([3.3, 0.2, 1.41, 5])]


def emissions(llm, samples):
    recogniser = ParakeetRecogniser(runtime_of(llm))
    return list(recogniser.emissions(AudioWindow(0, samples), SpeechOptions(), never_interrupt))


def test_features_are_transformers_own():
    extractor = transformers.ParakeetFeatureExtractor(feature_size=parakeet.BANDS)
    expected = extractor(SOUNDS[2], sampling_rate=RATE)
    seen = expected.input_features[0][expected.attention_mask[0].bool()]
    np.testing.assert_allclose(nemo_mel(SOUNDS[2], parakeet.BANDS), seen, atol=2e-3)


@pytest.mark.parametrize("encoder", [{}, AS_V3], ids=["with biases", "as v3"])
def test_tokens_and_their_times_match_transformers(load, device, tmp_path, encoder):
    model = parakeet.write(tmp_path, **encoder)
    llm = load(tmp_path, dtype="float32", device=device)
    for samples in SOUNDS:
        features = torch.tensor(nemo_mel(samples, parakeet.BANDS)[None])
        mask = torch.ones(features.shape[:2], dtype=torch.long)
        output = model.generate(features, attention_mask=mask, max_new_tokens=1000)
        durations = output.durations[0]
        steps = zip(output.sequences[0].tolist(), durations.cumsum(0) - durations, strict=True)
        expected = [(token, int(frame)) for token, frame in steps if token != parakeet.BLANK]
        assert [each[:2] for each in emissions(llm, samples)] == expected
    assert len({token for token, _ in expected}) > 3


def test_a_batch_changes_no_bit(load, tmp_path):
    parakeet.write(tmp_path)
    alone = load(tmp_path, max_num_seqs=1, max_num_batched_tokens=16)
    expected = [emissions(alone, samples) for samples in SOUNDS]
    llm = load(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda samples: emissions(llm, samples), SOUNDS * 2)) == expected * 2


def test_a_model_that_was_named_refuses_what_it_cannot_do(load, tmp_path):
    parakeet.write(tmp_path)
    llm = load(tmp_path)
    for options, cause in [
        ({"language": "ja"}, "does not know Japanese"),
        ({"translate": True}, "cannot translate"),
        ({"prompt": "Glisk"}, "takes no prompt"),
    ]:
        with pytest.raises(InputError, match=cause):
            llm.transcribe((SOUNDS[0], RATE), **options)
    with pytest.raises(InputError, match="transcri"):
        llm.chat(user("Hello"))
