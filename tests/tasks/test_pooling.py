"""Embeddings and scores: MiniLM's real weights, and tiny checkpoints of the other families."""

import asyncio
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import ollama
import openai
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.checkpoints import tiny as tiny_models
from support.checkpoints.adapters import add_adapter
from support.checkpoints.oracle import edit_json, oracle_for
from support.media.visual import image_part, movie, picture, text_pdf, user
from support.paths import ROOT
from support.server.serving import serve

from glisk import AsyncLLM, InputError, LoRARequest, ModelError, PoolingParams
from glisk.checkpoint.hub import cached_folder
from glisk.cli import main

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "When is the boiler serviced?"
TEXTS = [
    "The heating engineer comes every March to check the boiler.",
    "Café Zoë opens at nine, and serves crêpes until noon.",
    "",
    "A train to the coast leaves every hour. " * 20,
]
LONG = "Nobody reads to the end of this sentence. " * 80
real = pytest.mark.xdist_group("minilm")


def vectors(results):
    return np.array([result.outputs.embedding for result in results])


def scores(results):
    return [result.outputs.score for result in results]


def unit(rows):
    return torch.nn.functional.normalize(rows, dim=-1).numpy()


@torch.no_grad()
def bert_outputs(model, *texts, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    inputs = tokenizer(*texts, padding=True, return_tensors="pt", **options)
    output = model(**inputs)[0]
    mask = inputs.attention_mask[..., None]
    return output if output.ndim == 2 else (output * mask).sum(1) / mask.sum(1)


@real
def test_minilm_embeds_as_transformers_does(load, device, tmp_path):
    llm = load(EMBEDDER, dtype="float32", device=device, enable_lora=True)
    model = transformers.AutoModel.from_pretrained(cached_folder(EMBEDDER, None))
    np.testing.assert_allclose(
        vectors(llm.embed(TEXTS)), unit(bert_outputs(model, TEXTS)), atol=1e-5
    )
    cut = unit(bert_outputs(model, [LONG], truncation=True, max_length=256))
    np.testing.assert_allclose(vectors(llm.embed(LONG, truncate_prompt_tokens=-1)), cut, atol=1e-5)
    with pytest.raises(
        InputError, match=r"input 1: it has 722 tokens, of at most 256; .*truncation"
    ):
        llm.embed(["short", LONG])
    add_adapter(model, tmp_path, target_modules=["query", "value"])
    adapted = llm.embed(TEXTS, lora_request=LoRARequest("own", 1, tmp_path))
    np.testing.assert_allclose(vectors(adapted), unit(bert_outputs(model, TEXTS)), atol=1e-5)


@real
def test_the_default_precision_is_near_and_ignores_the_batch(load):
    llm = load(EMBEDDER)
    together = vectors(llm.embed(TEXTS[:3] * 180 + TEXTS))
    exact = vectors(load(EMBEDDER, dtype="float32").embed(TEXTS))
    assert np.delete((together[-4:] * exact).sum(1), TEXTS.index("")).min() >= 0.999
    assert np.array_equal(together[-4:], [vectors(llm.embed(text))[0] for text in TEXTS])
    assert scores(llm.score(TEXTS[0], TEXTS)) == pytest.approx(
        together[-4:] @ together[0], abs=1e-6
    )
    assert llm.embed("a [SEP] b")[0].prompt_token_ids.count(102) == 1
    for call, cause in [
        (lambda: llm.generate("Hello"), "only embeds or scores"),
        (lambda: llm.embed(picture(9, 9)), "only text"),
        (lambda: llm.embed("a", pooling_params=PoolingParams(dimensions=385)), "at most 384"),
        (lambda: llm.score(TEXTS[:2], TEXTS), "2 queries for 4 documents"),
        (lambda: load("llama").embed("a"), "--runner pooling"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()


@real
def test_minilm_reranks_as_transformers_does(load):
    llm = load(RERANKER, dtype="float32")
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(cached_folder(RERANKER, None))
    documents = list(filter(None, TEXTS))
    expected = bert_outputs(model, [QUERY] * 3, documents)[:, 0]
    assert scores(llm.score(QUERY, documents)) == pytest.approx(expected, abs=1e-3)
    for limit in (13, 40):
        cut = bert_outputs(model, [QUERY] * 3, documents, truncation=True, max_length=limit)[:, 0]
        found = llm.score(QUERY, documents, truncate_prompt_tokens=limit)
        assert scores(found) == pytest.approx(cut, abs=1e-3)
    with pytest.raises(InputError, match="is a reranker"):
        llm.embed(QUERY)


@real
def test_the_clients(load):
    expected = vectors(load(EMBEDDER).embed(TEXTS))
    with serve(EMBEDDER, "--runner", "pooling", "--device", "cpu") as server:
        embed = server.openai.embeddings.create
        reply = embed(model=EMBEDDER, input=TEXTS)  # The client asks for base64.
        assert np.array_equal([each.embedding for each in reply.data], expected)
        short = embed(model="", input=TEXTS[0], dimensions=8, encoding_format="float").data[0]
        assert short.embedding == pytest.approx(unit(torch.tensor(expected[0, :8])), abs=1e-6)
        assert embed(model="", input=[101, 102]).data[0].embedding == expected[2].tolist()
        with pytest.raises(openai.BadRequestError, match="truncation"):
            embed(model="", input=LONG)
        cut = embed(model="", input=LONG, extra_body={"truncate_prompt_tokens": 20})
        assert cut.usage.prompt_tokens == 20

        client = ollama.Client(server.url, trust_env=False)
        assert np.array_equal(client.embed(EMBEDDER, TEXTS).embeddings, expected)
        assert client.embeddings(EMBEDDER, TEXTS[0]).embedding == expected[0].tolist()
        assert client.embed(EMBEDDER, LONG).prompt_eval_count == 256
        assert client.show(EMBEDDER).capabilities == ["embedding"]
        with pytest.raises(ollama.ResponseError, match="truncation"):
            client.embed(EMBEDDER, LONG, truncate=False)

        documents = [TEXTS[1], {"text": TEXTS[0]}, TEXTS[3]]
        body = {"query": QUERY, "documents": documents, "top_n": 2}
        best, _ = server.http.post("/v1/rerank", json=body).json()["results"]
        assert (best["index"], best["document"]) == (1, {"text": TEXTS[0]})
        body = {"text_1": QUERY, "text_2": TEXTS[:2]}
        first, _ = server.http.post("/score", json=body).json()["data"]
        assert first["score"] == best["relevance_score"]
        for wrong in [[], [7], {"content": 3}]:
            assert server.http.post("/score", json=body | {"text_2": wrong}).status_code == 400


@real
def test_a_folder_is_embedded_and_searched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notes = Path("notes")
    notes.mkdir()
    (notes / "boiler.md").write_text(TEXTS[0])
    (notes / "cafe.txt").write_text(TEXTS[1], encoding="utf-8")
    (notes / "cafe16.txt").write_text(TEXTS[1], encoding="utf-16")
    (notes / "long.txt").write_text(LONG + TEXTS[3])
    command = ["batch", "notes", "--embed", "-o", "v.jsonl", "--device", "cpu"]
    assert main(command) == 0
    assert json.loads(Path("v.jsonl.job.json").read_text())["job"]["model"] == EMBEDDER
    _, cafe, saved_otherwise, long = map(json.loads, Path("v.jsonl").read_text().splitlines())
    assert cafe["embedding"] == saved_otherwise["embedding"]
    assert main([*command, "--truncate", "--overwrite"]) == 0
    cut = json.loads(Path("v.jsonl").read_text().splitlines()[-1])
    assert 0.5 < np.dot(long["embedding"], cut["embedding"]) < 0.99
    Path("a.pdf").write_bytes(text_pdf([TEXTS[0], ""]))
    assert main(["batch", "a.pdf", "--embed", "--per-page", "-m", EMBEDDER, "-o", "p.jsonl"]) == 3
    first, blank = map(json.loads, Path("p.jsonl").read_text().splitlines())
    boiler = json.loads(Path("v.jsonl").read_text().splitlines()[0])
    assert (
        np.dot(first["embedding"], boiler["embedding"]) > 0.9 and "no text layer" in blank["error"]
    )
    example = ROOT / "examples" / "search.py"
    found = subprocess.check_output([sys.executable, example, "v.jsonl", QUERY], text=True)
    assert found.split()[1] == "boiler.md"


def write_modules(folder, *modules):
    listed = []
    for index, (kind, config) in enumerate(modules, 1):
        (folder / f"{index}_{kind}").mkdir(exist_ok=True)
        (folder / f"{index}_{kind}" / "config.json").write_text(json.dumps(config))
        listed.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
    (folder / "modules.json").write_text(json.dumps(listed))


@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForSequenceClassification"])
def test_roberta(load, tiny, tmp_path, kind):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.XLMRobertaConfig(
        vocab_size=272, num_hidden_layers=2, num_labels=1, type_vocab_size=1, **sizes
    )
    model = getattr(transformers, kind).from_config(config).eval()
    tiny_models.randomize(model, seed=0)
    model.save_pretrained(tmp_path)
    shutil.copy(tiny("qwen3") / "tokenizer.json", tmp_path)
    if kind != "AutoModel":
        (result,) = load(tmp_path, dtype="float32").score("Hello", " there")
        expected = model(torch.tensor([result.prompt_token_ids])).logits.sigmoid().item()
        assert result.outputs.score == pytest.approx(expected, abs=1e-5)
        return
    dense = {"in_features": 32, "out_features": 5, "bias": True, "activation_function": "nn.Tanh"}
    write_modules(tmp_path, ("Pooling", {"pooling_mode": "max"}), ("Dense", dense))
    layer = torch.nn.Linear(32, 5)
    tensors = {f"linear.{name}": value for name, value in layer.state_dict().items()}
    save_file(tensors, tmp_path / "2_Dense" / "model.safetensors")
    (result,) = load(tmp_path, dtype="float32").embed("Hello there")
    expected = layer(model(torch.tensor([result.prompt_token_ids]))[0][0].amax(0)).tanh()
    assert result.outputs.embedding == pytest.approx(expected.tolist(), abs=1e-4)
    write_modules(tmp_path, ("LSTM", {}))
    with pytest.raises(ModelError, match="module LSTM"):
        load(tmp_path)


@torch.no_grad()
def last_states(oracle, inputs):
    return oracle.model.model(**inputs).last_hidden_state[0]


def test_qwen3_embedding_as_it_is_published(load, tiny, tmp_path, device):
    """It has no head, and its tensors have no prefix."""
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {k.removeprefix("model."): v for k, v in tensors.items()}, folder / "model.safetensors"
    )
    edit_json(folder / "config.json", lambda config: config.update(tie_word_embeddings=False))
    write_modules(folder, ("Pooling", {"pooling_mode_lasttoken": True}), ("Normalize", {}))
    oracle = oracle_for(tiny("qwen3"))
    states = last_states(oracle, oracle.processor(TEXTS[0], return_tensors="pt"))
    for chosen, expected in [({}, states[-1]), ({"pooling_type": "MEAN"}, states.mean(0))]:
        options = {"dtype": "float32", "device": device, "pooler_config": chosen}
        first, again = load(folder, max_num_batched_tokens=9, **options).embed([TEXTS[0]] * 2)
        np.testing.assert_allclose(vectors([first, again]), [unit(expected)] * 2, atol=1e-4)
        assert bool(again.num_cached_tokens) != bool(chosen)
        if device == "cpu":
            assert (
                load(folder, **options).embed(TEXTS[0])[0].outputs == first.outputs == again.outputs
            )


def qwen_inputs(oracle, system, parts):
    """What the models' own code gives: a system message, and images of 4 tokens or more."""
    own = oracle.processor.chat_template
    oracle.processor.chat_template = f"<|im_start|>system\n{system}<|im_end|>\n{own}"
    try:
        return oracle.inputs(parts)
    finally:
        oracle.processor.chat_template = own


def test_qwen3_vl_embeds_pictures_clips_and_text(load, tiny, device):
    options = {"runner": "pooling", "dtype": "float32", "device": device}
    llm = load("qwen3_vl", **options)
    oracle = oracle_for(tiny("qwen3_vl"))
    photo = picture(96, 64)
    for system, parts, given, instruction in [
        ("Represent the user's input.", [QUERY], QUERY, None),
        ("Find the photo.", [photo, "red"], [[photo, "red"]], " Find the photo"),
        ("Mine", [photo], [{"role": "system", "content": "Mine"}, *user(photo)], None),
    ]:
        inputs = qwen_inputs(oracle, system, parts)
        (result,) = llm.embed(given, pooling_params=PoolingParams(instruction=instruction))
        assert result.prompt_token_ids == inputs.input_ids[0].tolist()
        expected = unit(last_states(oracle, inputs)[-1])
        np.testing.assert_allclose(result.outputs.embedding, expected, atol=1e-4)
    templated = llm.get_tokenizer().decode(llm.embed(QUERY)[0].prompt_token_ids)
    assert llm.embed(templated)[0].prompt_token_ids == llm.embed(QUERY)[0].prompt_token_ids
    (cut,) = llm.embed([[movie(64, 64, 4, 2).content, LONG]], truncate_prompt_tokens=200)
    assert len(cut.prompt_token_ids) == 200
    assert llm.get_tokenizer().decode(cut.prompt_token_ids).endswith("<|im_start|>assistant\n")


def test_qwen3_vl_reranks(load, tiny):
    oracle = oracle_for(tiny("qwen3_vl"))
    photo = picture(96, 64)
    system = (
        "Judge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".'
    )
    inputs = qwen_inputs(
        oracle, system, [f"<Instruct>: Do<Query>:{QUERY}\n<Document>:", photo, "{}"]
    )
    with torch.no_grad():
        logits = oracle.model(**inputs).logits[0, -1]
    no, yes = oracle.processor.tokenizer.convert_tokens_to_ids(["n", "y"])
    overrides = {"classifier_from_token": ["n", "y"]}

    async def score():
        with AsyncLLM(
            tiny("qwen3_vl"), dtype="float32", device="cpu", hf_overrides=overrides
        ) as llm:
            document = {"content": [image_part(photo), {"type": "text", "text": "{}"}]}
            return await llm.score(QUERY, document, pooling_params=PoolingParams(instruction="Do"))

    (result,) = asyncio.run(score())
    assert result.prompt_token_ids == inputs.input_ids[0].tolist()
    assert result.outputs.score == pytest.approx(
        (logits[yes] - logits[no]).sigmoid().item(), abs=1e-4
    )


def test_the_server_embeds_messages(load, tiny):
    messages = user(image_part(picture(96, 64)), {"type": "text", "text": "red"})
    expected = load("qwen3_vl", runner="pooling").embed(messages)[0].outputs.embedding
    with serve(tiny("qwen3_vl"), "--runner", "pooling", "--device", "cpu") as server:
        reply = server.http.post("/v1/embeddings", json={"messages": messages}).json()
        assert reply["data"][0]["embedding"] == expected
        begun = {"messages": [*messages, {"role": "assistant", "content": ""}]}
        begun |= {"continue_final_message": True, "add_special_tokens": True}
        assert server.http.post("/v1/embeddings", json=begun).json()["data"] == reply["data"]
