"""Options are checked by their types, and the command line leaves their values alone."""

import pickle
from dataclasses import fields, replace

import numpy as np
import pytest
from support.checkpoints.oracle import greedy
from support.media.visual import picture, user

from glisk import InputError, PoolingParams, SamplingParams, StructuredOutputsParams
from glisk.config.settings import Effect, Settings, effect_of


def test_none_is_each_options_default():
    nothing = {option.name: None for option in fields(Settings) if option.name != "model"}
    assert Settings.of("a/b", nothing) == Settings(model="a/b")
    assert SamplingParams(**dict.fromkeys(SamplingParams.__annotations__)) == SamplingParams()


def test_vllms_defaults_leave_the_prefix_cache_on(load):
    llm = load("llama", enable_prefix_caching=None, max_num_seqs=None, encoder_cache_bytes=None)
    cached = [llm.generate("a" * 40, greedy(1))[0].num_cached_tokens for _ in range(2)]
    assert cached == [0, 32]


def test_none_leaves_the_generation_prompt_on(load):
    llm = load("llama")
    usual, unsaid = (
        llm.chat(user("Hi"), greedy(1), **options)[0].prompt
        for options in ({}, {"add_generation_prompt": None})
    )
    assert unsaid == usual


def test_a_chat_template_may_be_a_path(load, tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text("Q: {{ messages[0].content }}")
    assert load("llama", chat_template=path).chat(user("x"), greedy(1))[0].prompt == "Q: x"


def test_structured_outputs_may_be_a_dictionary(load):
    params = SamplingParams(structured_outputs={"choice": ["yes"]})
    assert params.structured_outputs == StructuredOutputsParams(choice=["yes"])
    assert load("llama").generate("x", params)[0].outputs[0].text == "yes"


def test_numpy_numbers_are_numbers(load):
    llm = load("qwen3_vl", max_num_seqs=np.int32(2))
    ids = np.array([1, 2, 3])
    params = SamplingParams(
        max_tokens=np.int64(3),
        temperature=np.float32(0),
        allowed_token_ids=ids,
        logit_bias={np.int64(2): np.float32(100)},
    )
    assert llm.generate({"prompt_token_ids": ids}, params)[0].outputs[0].token_ids == [2, 2, 2]
    assert llm.get_tokenizer().decode(ids) == llm.get_tokenizer().decode([1, 2, 3])
    sizing = {"max_pixels": np.int64(16384)}
    (result,) = llm.chat(user(picture(256, 256)), greedy(1), mm_processor_kwargs=sizing)
    assert result.image_sizes == [(128, 128)]
    assert SamplingParams(seed=np.uint64(2**64 - 1)).seed == 2**64 - 1


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (Settings, {"threads": 0}, "threads must be greater than or equal to 1, not 0"),
        (Settings, {"threads": 2000}, "threads must be less than or equal to 1024, not 2000"),
        (Settings, {"max_num_seqs": "many"}, "max_num_seqs must be a valid integer, not 'many'"),
        (Settings, {"max_model_len": 0}, "max_model_len must be at least 1, or auto, not 0"),
        (Settings, {"enforce_eager": "perhaps"}, "enforce_eager must be a valid boolean"),
        (Settings, {"chat_template": 5}, "chat_template must be a valid string, not 5"),
        (Settings, {"hf_overrides": "x"}, "hf_overrides must be a mapping, not 'x'"),
        (Settings, {"allowed_media_domains": "a.org"}, "allowed_media_domains"),
        (Settings, {"limit_mm_per_prompt": {"image": -1}}, "limit_mm_per_prompt.image must be"),
        (SamplingParams, {"max_tokens": True}, "max_tokens must be a valid integer, not True"),
        (SamplingParams, {"stop": [1]}, "stop must be a valid string"),
        (SamplingParams, {"bad_words": "word"}, "bad_words"),
        (SamplingParams, {"structured_outputs": {}}, "structured_outputs takes just one of"),
        (SamplingParams, {"structured_outputs": "x"}, "structured_outputs must be"),
        (SamplingParams, {"best_of": 2}, "there is no option best_of"),
        (PoolingParams, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens must be at least"),
    ],
)
def test_a_wrong_value_is_named_in_one_line(kind, options, message):
    with pytest.raises(InputError) as caught:
        kind(**options)
    assert str(caught.value).startswith(message) and "\n" not in str(caught.value)


def test_options_survive_pickling():
    settings = Settings(media_limits={"pages": 3}, max_model_len="2k")
    copy = pickle.loads(pickle.dumps(settings))
    assert (copy, copy.limits.pages, copy.max_model_len) == (settings, 3, 2000)


def test_every_setting_says_whether_it_changes_results():
    assert {effect_of(option.name) for option in fields(Settings)} == set(Effect)


def test_the_result_key_has_what_decides_a_result_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "template").write_text("one")
    settings = Settings(model="model", chat_template="template", dtype="int4", threads=1)
    key = {"model": str(tmp_path.resolve() / "model"), "chat_template": "one", "dtype": "int4"}
    assert settings.result_key() == settings.for_single_pass().result_key() == key
    (tmp_path / "template").write_text("two")
    assert settings.result_key() == key | {"chat_template": "two"}


def test_a_single_pass_keeps_the_caches_that_were_chosen():
    lean = Settings().for_single_pass()
    assert (lean.enable_prefix_caching, lean.encoder_cache_bytes) == (False, 4 << 20)
    chosen = replace(lean, enable_prefix_caching=True, encoder_cache_bytes=9)
    assert chosen.for_single_pass() == chosen
