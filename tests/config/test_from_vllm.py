"""Launch lines, fields and offline programs that were written for vLLM."""

import logging
import shlex
import shutil
import ssl
import subprocess

import httpx
import pytest
from support.checkpoints.oracle import edit_json, greedy
from support.engines import runtime_of
from support.media.visual import picture, user
from support.server.serving import PATH, serve

from glisk import LLM, InputError, SamplingParams
from glisk.cli import main
from glisk.cli.arguments import parse, settings_of


def settings(line):
    return settings_of(parse(["serve", *shlex.split(line)]))


def test_tuning_flags_are_accepted_with_one_line_in_the_log(caplog):
    flags = "--async-scheduling --mm-processor-cache-gb 0 --mm-encoder-tp-mode data -dp 1 -O3"
    flags += " --no-enable-chunked-prefill --compilation-config.mode 0 --kv-cache-dtype auto"
    with caplog.at_level(logging.INFO, "glisk"):
        assert settings(f"{flags} a/b") == settings("")
    (record,) = caplog.records
    assert "--async-scheduling" in record.message and "--data-parallel-size" in record.message


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("-dp 8", "--replicas"),
        ("--quantization fp8", "--dtype"),
        ("--rope-scaling {}", "--hf-overrides"),
        ("--download-dir x", "HF_HOME"),
        ("--config missing.yaml", "cannot read missing.yaml"),
    ],
)
def test_a_refused_flag_names_its_replacement(capsys, flags, advice):
    with pytest.raises(SystemExit):
        settings(flags)
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize(
    "given", ["image=4,audio=1", """'{"image": {"count": 4, "width": 9}, "audio": 1}'"""]
)
def test_other_forms_of_limits(given):
    assert settings(f"--limit-mm-per-prompt {given}").limit_mm_per_prompt == {
        "image": 4,
        "audio": 1,
    }


def test_a_config_file_lies_under_the_command_line(tmp_path):
    path = tmp_path / "serve.yaml"
    path.write_text(
        "model: a/b\nmax_model_len: auto\nmax-num-seqs: 4\nenable-prefix-caching: false\n"
        "enforce-eager: false\ntrust-remote-code: true\nserved-model-name: [x, y]\n"
        "hf-overrides:\n  rope_theta: 5\n"
    )
    arguments = parse(["serve", "--max-num-seqs", "2", "--config", str(path)])
    chosen = settings_of(arguments)
    assert (chosen.model, chosen.max_model_len, chosen.max_num_seqs) == ("a/b", -1, 2)
    assert (chosen.enable_prefix_caching, chosen.hf_overrides) == (False, {"rope_theta": 5})
    assert arguments.served_model_name == ["x", "y"]


def test_the_library_takes_what_the_command_takes(load):
    options = {"trust_remote_code": True, "tensor_parallel_size": 1, "served_model_name": "x"}
    assert (
        runtime_of(load("llama", max_model_len="1k", **options)).input_processor.max_length == 1000
    )
    with pytest.raises(InputError, match="--replicas"):
        LLM("never/loaded", tensor_parallel_size=2)


def test_an_engines_seed_repeats_a_whole_run(load):
    def run(seed):
        results = load("llama", seed=seed).generate(["a", "a"], SamplingParams(max_tokens=8))
        return [result.outputs[0].token_ids for result in results]

    first = run(0)
    assert first == run(0) != run(1) and first[0] != first[1]


def test_generation_configs(load, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    edit_json(
        folder / "generation_config.json", lambda config: config.update(top_k=3, max_new_tokens=2)
    )
    assert load(folder).get_default_sampling_params().top_k == 3
    assert load(folder, generation_config="vllm").get_default_sampling_params().top_k == 0
    llm = load("llama", generation_config=folder, override_generation_config={"temperature": 0})
    assert llm.get_default_sampling_params() == SamplingParams(top_k=3, temperature=0)
    assert len(llm.generate("a", greedy(9))[0].outputs[0].token_ids) == 2
    with pytest.raises(InputError, match="has no num_beams"):
        LLM(folder, override_generation_config={"num_beams": 2})


def test_default_template_variables_lie_under_a_requests(load):
    template = "{{ a }}{{ b }}{{ messages[0].content }}"
    llm = load("llama", chat_template=template, default_chat_template_kwargs={"a": 1, "b": 2})
    assert llm.chat(user("x"), greedy(1), chat_template_kwargs={"b": 3})[0].prompt == "13x"


def test_the_language_model_alone(load):
    llm = load("qwen3_vl", language_model_only=True)
    assert not runtime_of(llm).runner.encoders
    assert (
        llm.chat(user("Hi"), greedy(3))[0].outputs
        == load("qwen3_vl").chat(user("Hi"), greedy(3))[0].outputs
    )
    with pytest.raises(InputError, match="--language-model-only"):
        llm.chat(user(picture(32, 32)))


@pytest.mark.parametrize("nested", [False, True])
def test_overrides_equal_an_edited_config_and_auto_takes_what_fits(load, tiny, tmp_path, nested):
    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 4096}
    folder = shutil.copytree(tiny("qwen3_vl"), tmp_path / "model")
    edit_json(
        folder / "config.json", lambda config: config["text_config"]["rope_scaling"].update(yarn)
    )
    changes = {"text_config": {"rope_parameters": yarn}} if nested else {"rope_scaling": yarn}
    llm = load("qwen3_vl", hf_overrides=changes, max_model_len="auto")
    ours, edited, plain = (
        each.generate("Hello there", greedy(2))[0].outputs
        for each in (llm, load(folder), load("qwen3_vl"))
    )
    assert ours == edited != plain
    assert runtime_of(llm).input_processor.max_length == 65_536
    tight = load(folder, max_model_len=-1, kv_cache_memory_bytes=1 << 20)
    assert 100 < runtime_of(tight).input_processor.max_length < 4096


def test_allowed_tokens_and_bad_words(load):
    llm = load("llama")
    letters = llm.get_tokenizer().encode("ab")
    params = SamplingParams(seed=1, max_tokens=60, allowed_token_ids=letters)
    assert set(text := llm.generate("x", params)[0].outputs[0].text) == {"a", "b"} and "aa" in text
    params.bad_words = ["aa", "bbb"]
    text = llm.generate("x", params)[0].outputs[0].text
    assert len(text) == 60 and "aa" not in text and "bbb" not in text
    params.top_p = 7
    with pytest.raises(InputError, match="top_p"):
        llm.generate("x", params)


def test_truncation_keeps_the_end_and_never_cuts_an_image(load):
    llm = load("qwen3_vl", max_model_len=200)

    def answer(prompt, keep):
        return llm.generate(
            prompt,
            SamplingParams(temperature=0, max_tokens=4, logprobs=1, truncate_prompt_tokens=keep),
        )[0]

    seen = {"prompt": "<|image_pad|>end", "multi_modal_data": {"image": picture(64, 64)}}
    longer = seen | {"prompt": "x" * 5000 + seen["prompt"]}
    assert answer(longer, 7).outputs == answer(seen, None).outputs
    assert len(answer(longer, -1).prompt_token_ids) == 196
    assert answer({"prompt_token_ids": list(range(250))}, 2).prompt_token_ids == [248, 249]
    with pytest.raises(InputError, match="would cut a picture"):
        answer(longer, 6)


def test_an_offline_example(load):
    llm = load("qwen3_vl", limit_mm_per_prompt={"image": 1}, seed=0)
    tokenizer = llm.get_tokenizer()
    content = [{"type": "image"}, {"type": "text", "text": "What?"}]
    messages = [{"role": "user", "content": content}]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    prompt = {"prompt": text, "multi_modal_data": {"image": picture(256, 256)}}
    small = prompt | {"mm_processor_kwargs": {"max_pixels": 4096}}
    params = SamplingParams(
        max_tokens=2, stop_token_ids=[tokenizer.convert_tokens_to_ids("<|im_end|>")]
    )
    outputs = llm.generate(
        [prompt, small], sampling_params=params, use_tqdm=True, lora_request=None
    )
    assert [output.prompt for output in outputs] == [text, text]
    assert [output.image_sizes for output in outputs] == [[(256, 256)], [(64, 64)]]
    (chat,) = llm.chat(user("Hi"), params, use_tqdm=False)
    assert chat.prompt_token_ids == tokenizer.apply_chat_template(
        user("Hi"), add_generation_prompt=True
    )
    assert (
        tokenizer.decode(chat.prompt_token_ids, skip_special_tokens=True) == "user\nHi\nassistant\n"
    )


def test_fields_and_a_root_path(tiny):
    with serve(tiny("llama"), "--root-path", "/llm") as server:

        def ask(**fields):
            return server.http.post(
                "/llm" + PATH, json={"messages": user("Hi"), "max_tokens": 20} | fields
            )

        guides = {"choice": ["7"], "regex": "7", "json": {"const": 7}, "grammar": 'root ::= "7"'}
        for kind, guide in guides.items():
            reply = ask(
                timings_per_token=True,
                cache_prompt=True,
                keep_alive="5m",
                **{f"guided_{kind}": guide},
            )
            assert reply.json()["choices"][0]["message"]["content"] == "7"
        assert server.log.read_text().count("'timings_per_token' has no effect") == 1
        assert "use max_tokens" in ask(n_predict=5).text
        assert server.http.get("/llm").headers["location"] == "/llm/"
        assert all(
            server.http.get(path).is_success for path in ("/health", "/llm/", "/llm/v1/models")
        )


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_https(tiny, tmp_path, capsys):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    making = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*making.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    with serve(tiny("llama"), "--ssl-keyfile", key, "--ssl-certfile", certificate) as server:
        trust = ssl.create_default_context(cafile=certificate)
        reply = httpx.post(
            server.url + PATH,
            json={"messages": user("Hi"), "max_tokens": 1},
            verify=trust,
            trust_env=False,
        )
        assert server.url.startswith("https://") and reply.is_success
    assert main(["serve", "never/loaded", "--ssl-certfile", str(key)]) == 1
    assert "--ssl flags cannot be used" in capsys.readouterr().err
