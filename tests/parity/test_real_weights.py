"""The published checkpoints, downloaded from the hub, against transformers."""

import numpy as np
import pytest
from support.checkpoints.oracle import Oracle, assert_matches, greedy
from support.checkpoints.outliers import with_outliers
from support.engines import runtime_of
from support.media.visual import movie, picture, text_pdf, user

import glisk
from glisk import SamplingParams
from glisk.backends.ops import Approximation
from glisk.cli import main
from glisk.cli.commands.sample import draw_ticket
from glisk.debug.verification import answer_along, divergences
from glisk.media import files
from glisk.media.appearance import WHITE
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SMOLVLM2_500M = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
DOCLING = "ibm-granite/granite-docling-258M"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("model", [SMOLVLM, SMOLVLM2, SMOLVLM2_500M, DOCLING])
def test_images_and_text(load, model, request):
    small = not request.config.getoption("--full-size")
    ticket, colours = draw_ticket(4217), picture(300, 420)
    tiled, whole = {"size": {"longest_edge": 1024}}, {"do_image_splitting": False}
    cases = [
        ([ticket, "Describe this picture."], tiled if model == SMOLVLM else whole),
        (
            ["Compare ", ticket, " with ", colours, "\nHow do they differ?"],
            whole,
        ),
        (["Why is the sky blue?"], {}),
    ]
    llm, oracle = load(model, dtype="float32"), Oracle(model)
    for parts, smaller in cases:
        options = smaller if small else {}
        output = llm.chat(user(*parts), greedy(32), mm_processor_kwargs=options)[0]
        assert_matches(output, oracle.answer(parts, 32, **options), 0.01)


@pytest.mark.parametrize("model", [SMOLVLM, SMOLVLM2, SMOLVLM2_500M, DOCLING])
def test_measured_towers_get_8_bit_attention(load, model):
    llm = load(model, max_image_tokens=64)
    (choices,) = runtime_of(llm).runner.ops.approximate.choices
    assert sum(int(block) & Approximation.INT8_ATTENTION for block in choices) >= 11
    question = "Convert this page to docling." if model == DOCLING else "What is the ticket number?"
    answer = llm.chat(user(draw_ticket(9035), question), greedy(64))[0].outputs[0]
    assert "9035" in answer.text


def test_each_precision_stays_near_float32(load, tmp_path):
    rough = with_outliers(SMOLLM, tmp_path / "outliers")
    exact, plain, outliers = load(SMOLLM, dtype="float32"), load(SMOLLM), load(rough)
    six, five = load(SMOLLM, dtype="int6"), load(SMOLLM, dtype="int4")
    kl = {plain: [], outliers: [], six: [], five: []}
    for question in ("Why is the sky blue?", "Write a poem about rain.", "How is bread made?"):
        p = answer_along(runtime_of(exact), [question], 48).logprobs
        for llm, each in kl.items():
            q = answer_along(runtime_of(llm), [question], len(p), p.argmax(1)).logprobs
            each += divergences(p, q)
    assert np.mean(kl[plain]) < 0.005
    assert np.mean(kl[outliers]) < 0.01
    assert np.mean(kl[six]) < 0.03  # These two are 1.5 times what was measured.
    assert np.mean(kl[five]) < 0.14


def test_video(load):
    parts = [movie(512, 512, 8, 4), "What happens?"]
    output = load(SMOLVLM2, dtype="float32").chat(user(*parts), greedy(16))[0]
    assert_matches(output, Oracle(SMOLVLM2).answer(parts, 16, do_resize=False), 0.01)


def test_text_model(load):
    question = "Name three rivers: 夢 🙂."
    output = load(SMOLLM, dtype="float32").chat(user(question), greedy(32))[0]
    assert_matches(output, Oracle(SMOLLM).answer([question], 32), 0.01)


def test_the_default_path_reads_a_number_and_encodes_only_what_changed(load):
    llm, params = load(SMOLVLM), SamplingParams(temperature=0, max_tokens=16)
    options = {"mm_processor_kwargs": {"size": {"longest_edge": 1024}}}
    ticket = draw_ticket(9035).resize((1024, 512))
    first = llm.chat(user(ticket, "What is the ticket number?"), params, **options)[0]
    assert "9035" in first.outputs[0].text
    pixels = np.array(ticket)
    pixels[-20:, -20:] = 255
    ticket.frombytes(pixels.tobytes())
    second = llm.chat(user(ticket, "What is the ticket number?"), params, **options)[0]
    assert (first.metrics.pieces_encoded, second.metrics.pieces_encoded) == (3, 2)


def test_a_page_becomes_markdown_with_and_without_its_text_layer(load, tmp_path, capsys):
    sentence = "The ferry leaves the north harbour at seven, and returns before dark."
    pdf, scan = tmp_path / "page.pdf", tmp_path / "scan.png"
    pdf.write_bytes(text_pdf([sentence], (440, 110)))
    files.open_page(Blob(pdf), 0, WHITE, MediaLimits()).save(scan)
    small = {"mm_processor_kwargs": {"size": {"longest_edge": 1024}}}
    drafted = glisk.convert(pdf, text_layer="never", **small)
    plain = glisk.convert(scan, speculation=False, **small)
    assert sentence in drafted.text and drafted == plain

    question = "Convert this page to docling."
    flags = ["-m", DOCLING, "--max-image-tokens", "64", "--max-tokens", "4"]
    assert main(["ask", str(pdf), question, *flags]) == 0
    assert main(["batch", str(pdf), "-p", question, "-o", str(tmp_path / "out.jsonl"), *flags]) == 0
    assert "<doctag>" in capsys.readouterr().out
    assert "<doctag>" in (tmp_path / "out.jsonl").read_text()
    params = glisk.SamplingParams(temperature=0, max_tokens=4, skip_special_tokens=True)
    (result,) = load(DOCLING, max_image_tokens=64).chat(user(pdf, question), params)
    assert result.outputs[0].text.startswith("<doctag>")
