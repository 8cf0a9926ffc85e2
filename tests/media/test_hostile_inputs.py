"""No file or grammar can crash, stall or exhaust the process that holds the model."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image
from support.checkpoints.oracle import greedy
from support.media import awkward
from support.media.visual import encoded, movie, picture, shown, text_pdf, user
from support.paths import TESTS
from support.server.serving import until

from glisk import InputError, SamplingParams, StructuredOutputsParams
from glisk.errors import LimitError
from glisk.inputs import lazy_data
from glisk.inputs.lazy_data import DataBudget
from glisk.media import files
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits
from glisk.utils.interrupts import never_interrupt
from glisk.utils.workers.pool import JobLimits, WorkerPool


def job_limits(interrupt=never_interrupt):
    return JobLimits("the input", 60, 1 << 30, interrupt)


def test_a_worker_is_kept_until_it_crashes_or_is_abandoned():
    workers = WorkerPool(1)
    first = workers.call(job_limits(), os.getpid)
    with pytest.raises(InputError, match="the input is damaged: invalid literal"):
        workers.call(job_limits(), int, "x")
    assert workers.call(job_limits(), os.getpid) == first != os.getpid()
    with pytest.raises(InputError, match="its reader crashed"):
        workers.call(job_limits(), signal.raise_signal, signal.SIGSEGV)
    second = workers.call(job_limits(), os.getpid)
    with pytest.raises(ZeroDivisionError):
        workers.call(job_limits(lambda: 1 / 0), time.sleep, 1000)
    assert second != first and not psutil.pid_exists(second)


@pytest.mark.parametrize(
    ("make", "limits", "cause"),
    [
        (awkward.slow_pdf, {"page_seconds": 1}, "the PDF is over the limit of 1 s"),
        (awkward.slow_pdf, {"decode_seconds": 1}, "the PDF is over the limit of 1 s"),
        (awkward.slow_jpeg, {"page_seconds": 1}, "JPEG image is over the limit of 1 s"),
        (awkward.greedy_pdf, {"decoder_bytes": 50 << 20}, "bytes of memory"),
    ],
)
def test_time_and_memory_are_bounded(make, limits, cause):
    with pytest.raises(LimitError, match=cause):
        shown(make(), **limits)
    assert shown(text_pdf(["Still here."])).min() == 0


def test_a_documents_pages_are_rendered_side_by_side(load, monkeypatch):
    together, decode = threading.Barrier(2, timeout=60), files.StoredImage.decode

    def in_company(*arguments):
        together.wait()
        return decode(*arguments)

    monkeypatch.setattr(files.StoredImage, "decode", in_company)
    result = load("qwen3_vl").chat(user(text_pdf(list("abcd"))), greedy(1))[0]
    assert result.metrics.pieces == 4


def test_reservations_wait_for_room_and_small_ones_pass():
    budget, order = DataBudget(100), []

    def decode(size):
        with budget.reserved(size, never_interrupt):
            order.append((size, budget.reserved_bytes))

    with ThreadPoolExecutor(1) as pool, budget.reserved(60, never_interrupt):
        large = pool.submit(decode, 70)
        until(lambda: budget._waiting)
        decode(30)
        with pytest.raises(ZeroDivisionError), budget.reserved(50, lambda: 1 / 0):
            pass
    large.result()
    assert order == [(30, 90), (70, 70)] and budget.reserved_bytes == 0


def test_threads_keep_no_memory_of_the_large_images_that_they_decoded():
    content = encoded(Image.new("RGB", (6000, 6000)), "JPEG")
    all_decoded = threading.Barrier(4)

    def decode(_):
        small = files.open_page(Blob(content), 0, (0, 0, 0), MediaLimits()).resize((300, 300))
        all_decoded.wait()
        return small

    before = psutil.Process().memory_info().rss
    with ThreadPoolExecutor(4) as pool:
        kept = list(pool.map(decode, range(4)))
        assert psutil.Process().memory_info().rss - before < 200e6  # Each image has 144 MB.
    assert len(kept) == 4


def test_all_requests_share_one_budget(load, monkeypatch):
    size, peaks, drop = 17_000_000, [], DataBudget._drop_excess

    def watched(budget):
        drop(budget)
        kept = sum(source.size for source in budget.holders if source.is_decoded)
        peaks.append(budget.reserved_bytes + kept)

    monkeypatch.setattr(DataBudget, "_drop_excess", watched)
    asked = [user(encoded(picture(600, 600, seed))) for seed in range(8)]
    llm = load("qwen3_vl", media_limits={"pixel_bytes": size}, max_image_tokens=64)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda messages: llm.chat(messages, greedy(1))[0], asked))
    assert size / 2 < max(peaks) <= size
    expected = load("qwen3_vl", max_image_tokens=64).chat(asked, greedy(1))
    assert [result.outputs for result in results] == [result.outputs for result in expected]
    for never_fits in (
        encoded(Image.new("RGB", (600, 600)), "WEBP"),
        encoded(Image.new("1", (1500, 1500))),
        movie(800, 600, 2, 1),
    ):
        with pytest.raises(LimitError, match="pixel_bytes"):
            llm.chat(user(never_fits), greedy(1))


def test_a_request_cannot_ask_for_more_pixels_than_there_is_room_for(load):
    llm = load("qwen3_vl", max_image_tokens=10**9)
    with pytest.raises(LimitError, match="pixel_bytes"):
        huge = {"min_pixels": 10**11, "max_pixels": 10**11}
        llm.chat(user(picture(9, 9)), greedy(1), mm_processor_kwargs=huge)


def test_videos_that_wait_to_be_pruned_stay_within_the_bound(load, monkeypatch):
    clip_bytes, held, hold = 8 * 64 * 64 * 3, [], lazy_data.LazyData._hold

    def watched(source, data):
        held.append(source._budget.held_bytes + source.size)
        return hold(source, data)

    monkeypatch.setattr(lazy_data, "MAX_HELD_BYTES", 2 * clip_bytes)
    monkeypatch.setattr(lazy_data.LazyData, "_hold", watched)
    llm = load("qwen2_5_vl", video_pruning_rate=0.5, max_num_seqs=1, max_image_tokens=4)
    llm.chat([user(movie(64, 64, 8, 2, seed)) for seed in range(12)], greedy(200))
    assert len(held) >= 12 and max(held) <= 2 * clip_bytes


def constrained(llm, **wanted):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**wanted), max_tokens=30)
    return llm.chat(user("a"), params)[0].outputs[0].text


def test_a_chain_of_references_works_or_is_refused(load):
    llm = load("qwen3_vl")
    assert constrained(llm, json=awkward.chained_schema(1500)).startswith("[")
    assert constrained(llm, grammar=awkward.chained_grammar(2000)) == "a" * 30
    for wanted in (
        {"json": awkward.chained_schema(15_000)},
        {"grammar": awkward.chained_grammar(40_000)},
        {"grammar": awkward.chained_grammar(40_000, "T")},
    ):
        with pytest.raises(InputError, match="schema or grammar"):
            constrained(llm, **wanted)
    with pytest.raises(InputError, match="only refers to itself"):
        constrained(llm, json={"$ref": "#"})


def test_many_choices_and_many_optional_properties(load):
    llm, labels = load("qwen3_vl"), [f"é {number}" for number in range(20_000)]
    assert constrained(llm, choice=labels) in labels
    assert constrained(llm, choice=["", "a"]) in ("", "a")
    properties = {f"p{number}": {"type": "boolean"} for number in range(1000)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    assert constrained(llm, json=schema).startswith("{")


def test_a_model_that_is_used_after_a_fork_says_so(tiny):
    """In a process of its own, since whether a fork is allowed depends on all that one has done."""
    command = [sys.executable, "-m", "support.media.forking", tiny("qwen3_vl")]
    done = subprocess.run(command, cwd=TESTS, timeout=120)
    assert done.returncode == 0
