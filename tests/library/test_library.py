"""`LLM` and `AsyncLLM`."""

import asyncio
import gc
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support.checkpoints.oracle import greedy
from support.engines import runtime_of
from support.media.visual import picture, user
from support.server.serving import until

import glisk
from glisk import LLM, AsyncLLM, EngineError, InputError, SamplingParams

PHOTO = picture(80, 60)
QUESTION = user(PHOTO, "What?")
ENDLESS = SamplingParams(ignore_eos=True)


def test_exports():
    assert all(getattr(glisk, name).__name__ == name for name in glisk.__all__)


def test_neither_torch_nor_transformers_is_imported(tiny):
    program = (
        f"import sys, glisk, glisk.server.app; glisk.LLM({str(tiny('llama'))!r});"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_streams_and_raw_prompts_agree_with_chat(load):
    llm = load("qwen2_vl")
    whole = llm.chat(QUESTION, greedy(9))[0]
    deltas = list(llm.stream_chat(QUESTION, greedy(9)))
    assert [delta.finished for delta in deltas] == [False] * 8 + [True]
    assert "".join(delta.outputs[0].text for delta in deltas) == whole.outputs[0].text
    text = (
        "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>"
        "What?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert (
        llm.generate({"prompt": text, "multi_modal_data": {"image": PHOTO}}, greedy(9))[0].outputs
        == whole.outputs
    )
    by_text = llm.generate("Once", greedy(3))[0]
    by_ids = llm.stream_generate({"prompt_token_ids": by_text.prompt_token_ids}, greedy(3))
    assert [delta.outputs[0].token_ids[0] for delta in by_ids] == by_text.outputs[0].token_ids


def test_threads_and_engines_side_by_side(load):
    engines = [load("qwen2_vl"), load("gemma3")]
    expected = [llm.chat(QUESTION, greedy(20))[0].outputs for llm in engines]
    with ThreadPoolExecutor(8) as pool:
        outputs = pool.map(lambda llm: llm.chat(QUESTION, greedy(20))[0].outputs, engines * 8)
    assert list(outputs) == expected * 8


def test_a_large_batch_keeps_its_order(load):
    llm, prompts = load("llama", max_num_seqs=2), [f"{i}" for i in range(30)]
    assert [
        runtime_of(llm).input_processor.detokenize(o.prompt_token_ids)
        for o in llm.generate(prompts, greedy(2))
    ] == prompts


def test_closing_a_stream_cancels_it_and_closing_the_engine_fails_it(load):
    llm = load("llama", max_num_seqs=1)
    engine = runtime_of(llm).engine
    first = llm.stream_chat(user("a"), SamplingParams(ignore_eos=True, n=50))
    next(first)
    first.close()
    until(lambda: not engine.sequences)
    assert engine.stats.generated_tokens < 50_000
    second = llm.stream_chat(user("a"), SamplingParams(ignore_eos=True, n=50))
    next(second)
    llm.close()
    with pytest.raises(EngineError, match="closed"):
        list(second)


def test_times_are_the_engines_and_not_the_readers(load):
    llm = load("llama")
    began = time.perf_counter()
    stream = llm.stream_generate("abc", greedy(3))
    next(stream)
    until(lambda: not runtime_of(llm).engine.sequences)
    done = time.perf_counter() - began
    time.sleep(0.1)
    metrics = list(stream)[-1].metrics
    assert 0 < metrics.first_token_seconds + metrics.generate_seconds <= done
    long, short = (r.metrics for r in llm.generate(["abc", "xyz"], [greedy(1500), greedy(3)]))
    assert short.generate_seconds < long.generate_seconds
    assert short.first_token_seconds < long.generate_seconds


def test_an_engine_that_is_dropped_stops(tiny):
    thread = LLM(tiny("llama"))._runtime._thread
    gc.collect()
    assert thread.stopped


def test_the_answer_ends_with_the_context(load):
    llm = load("llama", max_model_len=32)
    answer = llm.generate("x" * 30, ENDLESS)[0].outputs[0]
    assert (len(answer.token_ids), answer.finish_reason) == (2, "length")
    for length in (32, 10**7):
        with pytest.raises(InputError, match="maximum context length is 32"):
            llm.generate("x" * length)


def test_async(tiny, load):
    expected = load("qwen2_vl").chat(QUESTION, greedy(9))[0].outputs

    async def use(llm):
        endless = asyncio.create_task(llm.chat(user("a"), SamplingParams(ignore_eos=True, n=20)))
        results = await llm.chat([QUESTION] * 3, greedy(9))
        assert [result.outputs for result in results] == [expected] * 3
        tokens = [
            delta.outputs[0].token_ids[0] async for delta in llm.stream_chat(QUESTION, greedy(9))
        ]
        assert tokens == expected[0].token_ids
        assert len((await llm.generate("a", greedy(2)))[0].outputs[0].token_ids) == 2
        with pytest.raises(InputError, match="empty"):
            await anext(llm.stream_generate(""))
        assert endless.cancel()

    with AsyncLLM(tiny("qwen2_vl")) as llm:
        asyncio.run(use(llm))
        until(lambda: not runtime_of(llm).engine.sequences)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.chat([]), "one or more messages"),
        (lambda llm: llm.chat([{"role": "king", "content": ""}]), "role"),
        (lambda llm: llm.chat(user(3)), r"content\[0\]: a int"),
        (lambda llm: llm.chat(user("\ud800")), "surrogate"),
        (
            lambda llm: llm.chat(user({"type": "image", "image": "nowhere.png"})),
            "nowhere.png: cannot read",
        ),
        (lambda llm: llm.chat(user({"type": "input_audio"})), "input_audio"),
        (lambda llm: llm.chat(user("a"), colour=1), "no option colour"),
        (lambda llm: llm.chat(user("a"), SamplingParams(logit_bias={272: 1})), "logit_bias"),
        (lambda llm: llm.generate({"prompt_token_ids": [-1]}), "token id"),
        (
            lambda llm: llm.generate({"prompt": "a", "multi_modal_data": {"image": PHOTO}}),
            "1 images were given",
        ),
        (lambda llm: llm.generate(["a", "b"], [ENDLESS]), "1 SamplingParams"),
    ],
)
def test_bad_input_is_named(load, call, cause):
    with pytest.raises(InputError, match=cause):
        call(load("qwen2_vl"))


def test_an_allowed_folder_binds_every_form_of_part(load, tmp_path):
    (tmp_path / "allowed").mkdir()
    inside, outside = tmp_path / "allowed/a.png", tmp_path / "secret.png"
    for path in (inside, outside):
        PHOTO.save(path)
    (tmp_path / "allowed/link.png").symlink_to(outside)
    llm = load("qwen3_vl", allowed_local_media_path=tmp_path / "allowed")

    def calls(path):
        parts = [path, {"image": str(path)}, {"type": "image", "path": str(path)}]
        parts += [{"type": "video", "video": [str(path)] * 2}, {"image_url": path.as_uri()}]
        parts += [{"type": "image_url", "image_url": {"url": path}}]
        raw = {"prompt": "<|image_pad|>", "multi_modal_data": {"image": str(path)}}
        yield from (partial(llm.chat, user(part, "What?"), greedy(1)) for part in parts)
        yield partial(llm.generate, raw, greedy(1))

    assert all(call() for call in calls(inside))
    for path in (outside, tmp_path / "allowed/link.png", tmp_path / "allowed/../secret.png"):
        for call in calls(path):
            with pytest.raises(InputError, match="outside the folder"):
                call()
