"""Heads for multi-token prediction. Answers are right even if one is broken, so their own logits
are compared with those of transformers' `MtpLayer`.
"""

import numpy as np
import pytest
import torch
from support.checkpoints.oracle import greedy, oracle_for
from support.checkpoints.tiny import mtp_head
from support.engines import runtime_of
from support.media.visual import picture, user

from glisk import LLM, ModelError, SamplingParams
from glisk.engine.drafts import mtp as head_drafts
from glisk.engine.drafts.proposer import DraftBackoff
from glisk.models.mtp_head import MtpHead

FAMILIES = ["qwen3_5", "qwen3_5_moe", "glm_ocr"]
MTP = {"method": "mtp", "num_speculative_tokens": 2, "prompt_lookup_min": 60}


@pytest.fixture(autouse=True)
def _always_draft(monkeypatch):
    """Turns off the backoff, which would soon stop a random head from drafting."""
    monkeypatch.setattr(DraftBackoff, "plan", lambda self, length, limit, cost: limit)


@torch.no_grad()
def reference_logits(model, tokens, draft):
    """The head's logits after these tokens and its own earlier draft tokens."""
    decoder, head = model.get_decoder(), mtp_head(model)
    states = decoder(torch.tensor([tokens[:-1]])).last_hidden_state
    for depth in range(len(draft) + 1):
        embedded = decoder.embed_tokens(torch.tensor([tokens[1:] + draft[:depth]]))
        positions = torch.arange(1, 1 + embedded.shape[1])[None]
        rotation = decoder.rotary_emb(embedded, positions.expand(3, 1, -1))
        last = head(embedded, states, rotation, None, positions, None)[:, -1:]
        states = torch.cat([states, last], 1)
    return model.lm_head(last)[0, 0].numpy()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_drafts_logits(load, tiny, monkeypatch, family, device):
    asked, logits = [], []
    make_chunk, forward = head_drafts._chunk, MtpHead.forward

    def recording_chunk(state, *, drafts):
        if drafts:
            asked.append((state.sequence.tokens[: state.stop + 1], state.draft.copy()))
        return make_chunk(state, drafts=drafts)

    def recording_forward(self, chunks):
        output = forward(self, chunks)
        logits.extend(self.ops.numpy(output.logits).copy())
        return output

    monkeypatch.setattr(head_drafts, "_chunk", recording_chunk)
    monkeypatch.setattr(MtpHead, "forward", recording_forward)
    options = {"device": device, "dtype": "float32", "max_num_batched_tokens": 16}
    load(family, speculative_config=MTP, **options).chat(user("Why, and since when?"), greedy(6))
    assert {len(draft) for _, draft in asked} == {0, 1}
    for (tokens, draft), ours in zip(asked, logits, strict=True):
        expected = reference_logits(oracle_for(tiny(family)).model, tokens, draft)
        np.testing.assert_allclose(ours, expected, atol=0.002)


@pytest.mark.parametrize("family", FAMILIES)
def test_answers_are_unchanged(load, family, caplog):
    questions = [user(picture(90, 60), "What?"), user("Why?"), user("A longer question. " * 4)]
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, logprobs=2)
    expected = [
        output.outputs for output in load(family, speculation=False).chat(questions, params)
    ]
    llm = load(family, speculative_config=MTP, max_num_batched_tokens=13)
    for _ in ("cold", "cached"):
        assert [output.outputs for output in llm.chat(questions, params)] == expected
    assert runtime_of(llm).engine.stats.draft_tokens > 100
    assert "failed" not in caplog.text


def test_a_model_without_a_head_is_refused(tiny):
    with pytest.raises(ModelError, match="has no head for multi-token prediction"):
        LLM(tiny("qwen3_vl"), speculative_config=MTP)
