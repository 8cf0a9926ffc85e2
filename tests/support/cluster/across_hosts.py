"""Every job and fault on one cluster, in order. scripts/cluster-check runs these."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.checkpoints import dual_encoders
from support.checkpoints.audio_models import audio_model
from support.cluster.manual import ADDRESS_FLAG, cluster_with
from support.media import pdfs
from support.media.audio import saved
from support.media.visual import image_part, picture, user
from support.media.voices import joined
from support.server.serving import PATH, START_SECONDS, Server, serve, until

ON_RAY = f"{ADDRESS_FLAG} --replicas 2"
SEEING = "--model /mnt/models/seeing --dtype float32"
ACTOR = "ray::WorkerActor"
LISTENING = "--host $HEAD --port 8000 --api-key secret"


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    matching = dual_encoders.write("siglip", tmp_path_factory.mktemp("siglip"))
    return {"seeing": tiny("smolvlm"), "hearing": audio_model("whisper"), "matching": matching}


@pytest.fixture(scope="module")
def cluster(models):
    with cluster_with(models) as built:
        built.first, built.second = built.join("first"), built.join("second")
        (photos := built.head.work / "photos").mkdir()
        for seed in range(12):
            picture(60, 40, seed).save(photos / f"{seed:02}.png")
        picture(1400, 1100).save(photos / "large.bmp")  # It takes several chunks.
        (photos / "bad.png").write_text("no picture")
        (photos / "gone.png").symlink_to("nowhere")
        yield built


def on_both(cluster, line, status=0):
    """Runs a job with Ray and without, and returns what it printed and wrote each time."""
    results = []
    for name, flags in (("spread", ON_RAY), ("alone", "")):
        before = [node.wire_bytes[0] for node in (cluster.first, cluster.second)]
        cluster.head.run(f"mkdir -p {name}; {line.format(out=name)} {flags} >{name}/stdout", status)
        folder = cluster.head.work / name
        results.append({path.name: path.read_bytes() for path in folder.glob("[!.]*.*")})
        results[-1]["stdout"] = (folder / "stdout").read_bytes()
        if flags:
            after = [node.wire_bytes[0] for node in (cluster.first, cluster.second)]
            assert all(late - early > 5000 for early, late in zip(before, after, strict=True))
    return results


def test_batch(cluster):
    assert "No such file" in cluster.first.run("ls photos", 2)
    asked = "--fields n:number,dog:boolean --confidence --max-tokens 4"
    line = f"glisk batch photos {asked} {SEEING} -o {{out}}/rows.csv"
    spread, alone = on_both(cluster, line, 3)
    assert spread["rows.csv"].splitlines() == alone["rows.csv"].splitlines()
    assert alone["rows.csv"].count(b"\n") >= 15


def test_convert_spreads_one_file_and_keeps_its_answers(cluster):
    pages = [
        pdfs.lines(72, 72, [f"This is line {n} of page {page}." for n in range(3)])
        for page in range(20)
    ]
    (cluster.head.work / "long.pdf").write_bytes(pdfs.pdf(*pages))
    line = f"glisk convert long.pdf photos/00.png {SEEING} --max-tokens 4 -o {{out}}/long.md"
    spread, alone = on_both(cluster, line, 3)  # A random model cannot read the picture.
    assert spread["long.md"] == alone["long.md"] and b"line 2 of page 19" in alone["long.md"]


def test_transcribe_spreads_one_recording(cluster):
    sound = joined(*["weather", 3, "station", 3] * 2)
    (cluster.head.work / "talk.wav").write_bytes(saved(sound))
    line = "glisk transcribe talk.wav --model /mnt/models/hearing --to json"
    spread, alone = on_both(cluster, line, None)
    assert spread["stdout"] == alone["stdout"] and json.loads(alone["stdout"])["duration"] > 20


def test_search(cluster):
    models = "--model /mnt/models/matching --text-model /mnt/models/matching"
    spread, alone = on_both(cluster, f"glisk search photos dog {models} --rebuild --json --top 20")
    assert spread["stdout"] == alone["stdout"] and alone["stdout"].count(b"\n") == 13


def test_a_node_says_which_model_it_lacks(cluster):
    shutil.copytree(cluster.head.folder / "models/seeing", cluster.head.folder / "models/rare")
    line = f"glisk batch photos -p What? --model /mnt/models/rare -o rare.csv {ON_RAY}"
    said = cluster.head.run(line, 1).splitlines()[-1]
    assert said.startswith(("glisk: on first (", "glisk: on second (")) and "models/rare" in said


def test_ray_needs_the_token(cluster):
    line = f"HOME=/mnt/tmp glisk batch photos -p What? {SEEING} -o refused.csv {ON_RAY}"
    assert "token" in cluster.head.run(line, 1).splitlines()[-1].lower()


def question(seed, **more):
    messages = user(image_part(picture(90, 70, seed)), "What is it?")
    return {"messages": messages, "temperature": 0, "max_tokens": 8} | more


def answers(server, bodies):
    with ThreadPoolExecutor(8) as threads:
        replies = threads.map(lambda body: server.http.post(PATH, json=body).json(), bodies)
        return [reply.get("choices", [reply])[0] for reply in replies]


@pytest.fixture(scope="module")
def expected(models):
    with serve(models["seeing"], "--dtype", "float32") as server:
        return answers(server, map(question, range(12)))


def stop(cluster, process):
    cluster.head.kill(process, signal.SIGTERM)
    assert process.returncode == 0


def test_ranks_on_two_nodes_listen_only_on_the_clusters_interface(cluster, expected):
    flags = f"{ADDRESS_FLAG} --replicas 1 -pp 2 --device torch-cpu {LISTENING}"
    with cluster.running(f"glisk serve {SEEING} {flags}") as (process, log):
        assert answers(Server(process, log, "secret"), [question(0)]) == expected[:1]
        for node in (cluster.first, cluster.second):
            (rank,) = node.processes("ray::Rank") or node.processes("ray::ServeReplica")
            assert node.listening(rank) == {node.address}
        stop(cluster, process)


def test_several_models(cluster, expected):
    line = (
        f"glisk serve /mnt/models/seeing /mnt/models/matching --dtype float32 {ON_RAY} {LISTENING}"
    )
    with cluster.running(line) as (process, log):
        server = Server(process, log, "secret")
        assert answers(server, map(question, range(12))) == expected
        assert server.http.post("/v1/embeddings", json={"input": "a"}).json()["data"]
        for number in range(4):  # So that both replicas keep some.
            asked = {"input": f"Question {number}", "max_output_tokens": 2}
            kept = server.http.post("/v1/responses", json=asked).json()["id"]
            assert server.http.get(f"/v1/responses/{kept}").is_success
        assert len(server.http.get("/api/ps").json()["models"]) == 2
        server.http.post("/api/generate", json={"model": "/mnt/models/seeing", "keep_alive": 0})
        until(lambda: len(server.http.get("/api/ps").json()["models"]) == 1)
        stop(cluster, process)


def test_a_job_outlives_a_cut_link_a_dead_node_and_its_own_death(cluster):
    head = cluster.head
    (head.work / "many").mkdir()
    for seed in range(600):
        picture(60, 40, seed).save(head.work / f"many/{seed:03}.png")
    line = f"glisk batch many -p What? {SEEING} --max-tokens 100 --max-num-seqs 2 -o"
    table = head.work / "many.jsonl"

    def rows():
        return table.read_text().count("\n") if table.exists() else 0

    def goes_on():
        before = rows()
        until(lambda: rows() > before + 50, START_SECONDS)  # That is more than was in flight.

    with cluster.running(f"{line} many.jsonl {ON_RAY}"):
        goes_on()
        cluster.first.set_link("down")
        goes_on()
        cluster.first.set_link("up")
        cluster.second.power_off()
        goes_on()
    until(lambda: not cluster.first.processes(ACTOR), 60)
    assert not list((cluster.first.folder / "tmp").glob("tmp*"))

    with cluster.running(f"{line} many.jsonl {ON_RAY} --threads 1") as (process, log):
        (replica,) = until(lambda: cluster.first.processes(ACTOR), START_SECONDS)
        before = rows()
        until(lambda: rows() > before, START_SECONDS)
        replica.suspend()  # It is as slow as can be, so the rest is the late node's to do.
        cluster.late = cluster.join("late", 2, GLISK_KERNELS="portable")
        assert process.wait(START_SECONDS) == 0, log.read_text()
        assert "600 rows" in log.read_text()
    cluster.head.run(f"{line} alone.jsonl")
    spread, alone = (each.read_text().splitlines() for each in (table, head.work / "alone.jsonl"))
    assert spread[:before] == alone[:before]
    assert [json.loads(row)["file"] for row in spread] == [json.loads(row)["file"] for row in alone]


def test_a_server_with_encoders_guards_its_routes_and_outlives_a_cut_link(cluster, expected):
    flags = f"{ON_RAY} --encoders 1 --threads 1 {LISTENING}"
    with cluster.running(f"glisk serve {SEEING} {flags}") as (process, log):
        server = Server(process, log, "secret")
        assert answers(server, map(question, range(6))) == expected[:6]
        stranger = httpx.Client(base_url=server.url, trust_env=False)
        opened = ["/", "/health", "/metrics", "/version", "/openapi.json"]
        assert all(stranger.get(path).is_success for path in opened)
        for path, methods in stranger.get("/openapi.json").json()["paths"].items():
            assert {stranger.request(method, path).status_code for method in methods} == {401}
        cluster.first.set_link("down")
        assert answers(server, map(question, range(6, 12))) == expected[6:]
        cluster.first.set_link("up")
        stop(cluster, process)


def test_nothing_turned_to_an_outside_address(cluster):
    running = [cluster.head, cluster.first, cluster.late]
    assert [host.attempts_outside for host in running] == [0, 0, 0]
