"""One `glisk serve` with several tiny models, each of which gets a process when it is asked for."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from support.checkpoints import hub_cache, whisper
from support.cluster import isolated
from support.media.audio import saved, tone
from support.media.visual import image_part, picture, text_pdf, user
from support.paths import ROOT, TESTS
from support.server.serving import ENDLESS, PATH, ask, serve, until, website

from glisk import SamplingParams
from glisk.cli import main

pytestmark = pytest.mark.xdist_group("several")
OLLAMA = shutil.which("ollama", path=f"{ROOT}/build/ollama/bin:{os.environ['PATH']}")


@pytest.fixture(scope="module")
def config(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    whisper.write(folder / "whisper")
    shutil.copytree(tiny("llama"), folder / "broken")
    (folder / "broken" / "model.safetensors").write_bytes(b"junk")
    short = {"override-generation-config": {"max_new_tokens": 8}}
    models = [
        {"model": str(tiny("llama")), "served-model-name": "writing", "aliases": ["scribe"]},
        {"model": str(tiny("qwen3_vl")), "served-model-name": "seeing", **short},
        {"model": str(tiny("llama")), "served-model-name": "embedding", "runner": "pooling"},
        {"model": str(folder / "whisper"), "served-model-name": "hearing"},
        {"model": str(folder / "broken"), "served-model-name": "broken"},
    ]
    content = {"device": "cpu", "threads": 1, "kv-cache-memory-bytes": "8M", "models": models}
    (folder / "models.yaml").write_text(yaml.safe_dump(content))
    return folder / "models.yaml"


def served(config, *flags, **options):
    return serve(f"--config={config}", *flags, **options)


@pytest.fixture(scope="module")
def server(config):
    with served(config, "--api-key", "secret", key="secret") as running:
        yield running


def loaded(server):
    return {each["name"] for each in server.http.get("/api/ps").json()["models"]}


def unload_all(server):
    for name in loaded(server):
        reply = server.http.post("/api/generate", json={"model": name, "keep_alive": 0})
        assert reply.json()["done_reason"] == "unload"
    until(lambda: not psutil.Process(server.process.pid).children())


def text_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def test_each_route_gets_the_model_for_its_job(server, load):
    unload_all(server)
    assert server.http.get("/health").status_code == 200
    cards = {each["id"]: each for each in server.http.get("/v1/models").json()["data"]}
    assert list(cards) == ["writing", "scribe", "seeing", "embedding", "hearing", "broken"]
    assert not any(card["loaded"] for card in cards.values())
    assert cards["seeing"]["architecture"]["input_modalities"] == ["text", "image", "video"]
    assert cards["hearing"]["jobs"] == ["speech"]
    expected = load("llama").chat(user("Hi"), SamplingParams(max_tokens=3, temperature=0))
    for name in (None, "writing", "scribe", "writing:latest", "gpt-4o"):
        assert text_of(ask(server, "Hi", model=name)) == expected[0].outputs[0].text
    assert loaded(server) == {"writing"}
    vector = server.openai.embeddings.create(model="text-embedding-3-small", input="Hi")
    assert vector.model == "embedding"
    assert isinstance(
        server.openai.audio.transcriptions.create(model="whisper-1", file=saved(tone(1))).text, str
    )
    assert ask(server, image_part(picture(40, 40)), model="seeing").json()["model"] == "seeing"
    assert loaded(server) == {"writing", "embedding", "hearing", "seeing"}
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    successes = {
        sample.labels["model_name"]: sample.value
        for family in families
        for sample in family.samples
        if sample.name == "vllm:request_success_total" and sample.value
    }
    assert successes == {"writing": 5, "embedding": 1, "hearing": 1, "seeing": 1}


def test_keys_and_unknown_names(server, tiny):
    assert "secret" not in server.log.read_text()
    keyless = {"Authorization": ""}
    assert server.http.post(PATH, json=ENDLESS, headers=keyless).status_code == 401
    for name in ("other", str(tiny("llama")), "../llama", "owner/model"):
        refusal = ask(server, "Hi", model=name)
        assert refusal.status_code == 404 and "writing" in refusal.text
    assert ask(server, "Hi", keep_alive="soon").status_code == 400


def test_keep_alive_is_honoured_and_stored_responses_outlive_it(server):
    first = server.openai.responses.create(model="seeing", input="Hi", max_output_tokens=2)
    unload_all(server)
    assert server.openai.responses.retrieve(first.id).output_text == first.output_text
    body = {"model": "seeing", "prompt": "Hi", "stream": False, "keep_alive": "100ms"}
    assert server.http.post("/api/generate", json=body).json()["done"]
    until(lambda: not loaded(server))


def test_a_model_that_fails_or_dies_affects_only_its_own_requests(server):
    unload_all(server)
    failure = ask(server, "Hi", model="broken")
    assert failure.status_code >= 400 and "broken cannot be loaded" in failure.text
    before = text_of(ask(server, "Hi", model="writing"))
    (process,) = psutil.Process(server.process.pid).children()
    text_of(ask(server, "Hi", model="seeing"))
    with server.http.stream("POST", PATH, json=ENDLESS | {"stream": True, "n": 8}) as stream:
        lines = stream.iter_lines()
        next(lines)
        process.kill()
        assert "writing has died" in "".join(lines)
    text_of(ask(server, "Hi", model="seeing"))
    assert text_of(ask(server, "Hi", model="writing")) == before
    assert server.http.get("/health").status_code == 200


def test_documents_are_converted_in_docling_serves_shape(server):
    def convert(content, headers=None, **fields):
        files = {"files": ("note.pdf", content, "application/pdf")}
        return server.http.post("/v1/convert/file", files=files, data=fields, headers=headers)

    pdf = text_pdf(["The rent is due.", "The keys are here."])
    webui = {"image_export_mode": "placeholder", "md_page_break_placeholder": "\f"}
    reply = convert(pdf, {"Authorization": "", "X-Api-Key": "secret"}, **webui).json()
    assert reply["status"] == "success" and reply["document"]["filename"] == "note.pdf"
    pages = [page.strip() for page in reply["document"]["md_content"].split("\f")]
    assert pages == ["The rent is due.", "The keys are here."]
    second = convert(pdf, to_formats=["text", "json"], page_range=[2, 9999]).json()["document"]
    assert second["text_content"].strip() == "The keys are here." and not second["md_content"]
    assert second["json_content"]["schema_name"] == "DoclingDocument"
    refusal = convert(b"plain words")
    assert refusal.status_code == 400 and "no PDF or picture" in refusal.json()["detail"]


def test_models_take_turns_under_a_budget_and_leave_with_the_server(config, server):
    text_of(ask(server, "Hi", model="seeing"))
    running = server.http.get("/api/ps").json()["models"]
    size = next(each["size"] for each in running if each["name"] == "seeing")
    names = ["writing", "seeing"] * 6
    expected = {name: text_of(ask(server, "Hi", model=name)) for name in names[:2]}
    with served(config, "--max-memory", size + 1000) as tight, ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda name: text_of(ask(tight, "Hi", model=name)), names)
        assert list(answers) == [expected[name] for name in names]
        assert len(loaded(tight)) == 1
        children = psutil.Process(tight.process.pid).children()
    assert not psutil.wait_procs(children, 30)[1]


@pytest.fixture
def cache(tiny, tmp_path, monkeypatch):
    """The hub's cache has two models and something else. The hub itself has nothing."""
    hub_cache.add(tmp_path, "owner/writer", tiny("llama"))
    hub_cache.add(tmp_path, "owner/viewer", tiny("qwen3_vl"))
    other = hub_cache.add(tmp_path, "owner/other", tiny("llama"))
    next(other.glob("snapshots/*/config.json")).write_text('{"model_type": "resnet"}')
    with website({}) as hub:
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield hub


def test_a_plain_server_offers_the_cache_and_downloads_nothing_else(cache, tiny):
    with serve("--device=cpu") as plain:
        names = [each["id"] for each in plain.http.get("/v1/models").json()["data"]]
        assert len(names) == 7 and names[-2:] == ["owner/viewer", "owner/writer"]
        text_of(ask(plain, "Hi", model="owner/writer"))
        for name in ("owner/absent", "owner/other", str(tiny("llama"))):
            assert ask(plain, "Hi", model=name).status_code == 404
        assert plain.http.post("/api/pull", json={"model": "owner/absent"}).status_code == 404
        assert not cache.visits


def test_pulls_are_of_hub_names_only(cache, tiny):
    with serve("--device=cpu", "--allow-pulls") as open_server:
        assert ask(open_server, "Hi", model=str(tiny("llama"))).status_code == 404
        refusal = ask(open_server, "Hi", model="owner/absent")
        assert "cannot download owner/absent" in refusal.text
        assert "owner/absent" not in open_server.http.get("/v1/models").text


def glisk(*words):
    command = [sys.executable, "-m", "glisk", *words]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def test_list_pull_and_rm(cache, tmp_path):
    def listed():
        return [line.split()[0] for line in glisk("list").stdout.splitlines()[1:]]

    assert listed() == ["owner/viewer", "owner/writer"]
    pulled = glisk("pull", "owner/writer", "owner/absent")
    assert pulled.returncode == 3 and "owner/writer: " in pulled.stderr
    unconfirmed = glisk("rm", "owner/writer")
    assert unconfirmed.returncode == 1 and "--yes" in unconfirmed.stderr
    assert "kB" in unconfirmed.stdout or "MB" in unconfirmed.stdout
    assert glisk("rm", "owner/writer", "owner/absent", "--yes").returncode == 1
    assert (tmp_path / "models--owner--writer").exists()
    assert glisk("rm", "owner/writer", "--yes").returncode == 0
    assert listed() == ["owner/viewer"]


def test_mistakes_in_the_flags_are_named(tiny, capsys):
    model = str(tiny("llama"))
    for words, cause in [
        ([model, model], "two models would be called"),
        ([model, "--keep-alive", "5m"], "are for several models"),
    ]:
        assert main(["serve", *words, "--port", "0"]) == 1
        assert cause in capsys.readouterr().err


@pytest.mark.skipif(not OLLAMA, reason="the ollama command is not installed")
def test_the_ollama_command(config, tmp_path):
    if obstacle := isolated.obstacle():
        pytest.skip(f"no network namespace: {obstacle}")
    picture(40, 40).save(tmp_path / "photo.png")
    session = ["-m", "support.server.ollama_session", OLLAMA, config, tmp_path / "photo.png"]
    command = [sys.executable, isolated.__file__, sys.executable, *session]
    environment = os.environ | {"HOME": str(tmp_path), "PYTHONPATH": str(TESTS)}
    outputs = json.loads(subprocess.check_output(command, env=environment))
    unknown = outputs.pop("unknown")
    assert unknown["status"] and "nothing is not served" in unknown["err"]
    assert not any(each["status"] for each in outputs.values()), outputs
    assert "hearing" in outputs["list"]["out"] and "vision" in outputs["show"]["out"]
    assert outputs["run"]["out"].strip() and "Added image" in outputs["run"]["err"]
    assert "seeing" in outputs["ps"]["out"] and "seeing" not in outputs["later"]["out"]
