"""What the server does for the page, without a browser."""

import hashlib
import json
import re

import pytest
from support.checkpoints import whisper
from support.engines import runtime_of
from support.media.visual import data_url, encoded, picture, text_pdf, user
from support.server.page_server import TABLE, scripted

from glisk.api.dialect import HttpRequest, ServedModel
from glisk.api.page.dialect import PAGE, describe
from glisk.server.routes import PAGE_FOLDER


@pytest.fixture(scope="module")
def server(tiny):
    with scripted(tiny, "--api-key", "k", "--media-limits.pages", 3, key="k") as running:
        yield running


def events(response):
    assert response.text.endswith("data: [DONE]\n\n")
    return [json.loads(text) for text in re.findall(r"^data: (\{.*)$", response.text, re.M)]


@pytest.mark.parametrize(
    ("family", "options", "modes"),
    [
        ("qwen3_vl", {}, ["chat", "documents"]),
        ("qwen3_vl", {"language_model_only": True}, ["chat"]),
        ("qwen3_vl", {"runner": "pooling"}, []),
        ("dots_ocr", {}, ["documents", "chat"]),
        ("whisper", {}, ["speech"]),
    ],
)
def test_the_modes_follow_the_model(load, tmp_path, family, options, modes):
    if family == "whisper":
        whisper.write(tmp_path)
    llm = load(tmp_path if family == "whisper" else family, **options)
    assert (
        describe(ServedModel(runtime_of(llm), ["a"]).catalog, HttpRequest("GET", ""))["modes"]
        == modes
    )


def test_the_routes_need_the_key_and_are_not_described(server):
    for method, path in PAGE.routes:
        assert server.http.request(method, path, headers={"Authorization": ""}).status_code == 401
    assert "/page" not in server.http.get("/openapi.json").text


def test_a_table_in_html_is_shown_as_markdown_and_saved_as_written(server):
    upload = {"file": encoded(picture(64, 64))}
    first, *_, last, whole = events(server.http.post("/page/api/convert", files=upload))
    assert first == {"numbers": [1]} and last["page"]["markdown"] == whole["joined"] == TABLE
    assert re.search(r"\| Name +\| +Size \|", last["page"]["shown"])


def test_a_text_layer_is_read_as_the_command_reads_it(server):
    upload = {"file": text_pdf(["It runs over the", "end of a page."])}
    _, first, second, whole = events(server.http.post("/page/api/convert", files=upload))
    assert [first["page"]["shown"], second["page"]["shown"]] == [
        "It runs over the",
        "end of a page.",
    ]
    assert whole["joined"] == "It runs over the end of a page." and first["page"]["picture"]


def test_only_the_chosen_pages_count_against_the_limit(server):
    def convert(pages):
        upload = {"files": {"file": text_pdf("abcde")}, "data": {"pages": pages}}
        return server.http.post("/page/api/convert", **upload)

    def answer(pages):
        part = {"type": "file", "file": {"file_data": data_url(text_pdf("abcde")), "pages": pages}}
        return server.http.post("/page/api/answer", json={"messages": user(part, "Well?")})

    for refused in (convert("2-"), answer("2-")):
        assert refused.status_code == 413 and "4 pages are over the limit of 3" in refused.text
    assert [each["page"]["number"] for each in events(convert("5,2")) if "page" in each] == [2, 5]
    assert len(answer("5,2").json()["image_sizes"]) == 2


def test_the_libraries_are_as_published_and_have_their_licences(server):
    folder = PAGE_FOLDER / "vendor"
    table = (folder / "README.md").read_text()
    rows = re.findall(r"^\| \w+ \| ([\d.]+) \|.*`(.*)` \| (\w{64}) \|$", table, re.M)
    assert len(rows) == len(list(folder.glob("*/LICENSE"))) == 2
    for version, name, digest in rows:
        content = server.http.get(f"/page/vendor/{name}").content
        assert hashlib.sha256(content).hexdigest() == digest and version.encode() in content[:100]
