"""Lists what programs can rely on, one fact a line: python -m support.interface MODEL

Each interface.txt under tests/released is what this printed for a release, with a tiny Qwen3-VL as
MODEL.
"""

import dataclasses
import functools
import inspect
import json
import re
import sys

import numpy as np

import glisk
from glisk.cli import arguments
from support.checkpoints.audio_models import audio_model
from support.media.audio import saved, tone
from support.media.visual import image_part, picture, user
from support.server.serving import serve

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
EXTRAS = {"max_tokens": 3, "return_token_ids": True, "return_metrics": True, "temperature": 0}
CHAT = {"messages": user(image_part(picture(40, 40)), "Hi"), "logprobs": True, "top_logprobs": 1}
CALLING = {"messages": user("Hi"), "tools": TOOLS, "structured_outputs": {"choice": [CALL]}}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
POSTS = [
    ("/v1/chat/completions", CHAT | EXTRAS),
    ("/v1/chat/completions", CHAT | EXTRAS | STREAM),
    ("/v1/chat/completions", CALLING),
    ("/v1/chat/completions", CALLING | STREAM),
    ("/v1/chat/completions", {"messages": []}),
    ("/v1/chat/completions", {"model": "other", "messages": user("Hi")}),
    ("/v1/completions", {"prompt": "Hi", "logprobs": 0} | EXTRAS),
    ("/v1/completions", {"prompt": "Hi", "logprobs": 0} | EXTRAS | STREAM),
    ("/tokenize", {"prompt": "Hi", "return_token_strs": True}),
    ("/detokenize", {"tokens": [1]}),
]
HI = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}
RESPONSE = {"model": "tiny", "input": "Hi", "max_output_tokens": 3, "temperature": 0}
MESSAGE = HI | {"max_tokens": 3, "temperature": 0}
OLLAMA = {"model": "tiny", "options": {"num_predict": 3, "temperature": 0}}
POSTS += [
    ("/v1/completions", {"prompt": "Hi", "prompt_logprobs": 0} | EXTRAS),
    ("/v1/responses/input_tokens", {"model": "tiny", "input": "Hi"}),
    ("/v1/messages/count_tokens", HI),
    ("/api/show", {"model": "tiny"}),
    *[(route, {"model": "other"}) for route in ("/v1/responses", "/v1/messages", "/api/chat")],
]
POSTS += [
    (route, body | {"stream": streams})
    for streams in (False, True)
    for route, body in [
        ("/v1/responses", RESPONSE),
        ("/v1/messages", MESSAGE),
        ("/api/chat", OLLAMA | HI),
        ("/api/generate", OLLAMA | {"prompt": "Hi"}),
    ]
]
GETS = ["/", "/health", "/version", "/v1/models", "/v1/models/tiny", "/page/chat.js", "/nowhere"]
GETS += ["/api/tags", "/api/ps", "/api/version", "/v1/responses/gone"]
POOLING_POSTS = [
    *[("/v1/embeddings", {"input": "Hi", "encoding_format": f}) for f in ("float", "base64")],
    *[(f"{v}/rerank", {"query": "a", "documents": ["b"]}) for v in ("", "/v1", "/v2")],
    *[(f"{v}/score", {"text_1": "a", "text_2": "b"}) for v in ("", "/v1")],
    ("/api/embed", {"model": "tiny", "input": "Hi"}),
    ("/api/embeddings", {"model": "tiny", "prompt": "Hi"}),
]
FORMS = [{"response_format": name} for name in ("json", "text", "srt", "vtt", "verbose_json")]
FORMS += [{"stream": "true"}, FORMS[-1] | {"timestamp_granularities[]": "word"}]
SPEECH = tone(1.5) * (np.arange(24_000) // 4000 % 2).astype(np.float32)  # Level hum is skipped.


def parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            where = "by name" if parameter.kind == parameter.KEYWORD_ONLY else f"at {place}"
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            yield f"{name}({parameter.name}{default}) {where}"


def options_in_refusal(call):
    try:
        call(no_such_option=1)
    except glisk.InputError as error:
        return str(error).partition("these exist: ")[2].split(", ")


def library(model):
    for name in glisk.__all__:
        value = getattr(glisk, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__)
            continue
        yield from parameters(name, value)
        for attribute, _ in inspect.getmembers(value, lambda member: isinstance(member, property)):
            yield f"{name}.{attribute}"
        for method, function in inspect.getmembers(value, inspect.isfunction):
            if not method.startswith("_") or method in ("__enter__", "__exit__"):
                yield from parameters(f"{name}.{method}", function)
    for option in options_in_refusal(lambda **options: glisk.LLM(model, **options)):
        yield f"LLM({option})"
    with glisk.LLM(model) as llm:
        calls = {name: [[]] for name in ("chat", "generate", "embed", "transcribe", "watch")}
        for name, given in (calls | {"score": [[], []]}).items():
            for option in options_in_refusal(functools.partial(getattr(llm, name), *given)):
                yield f"LLM.{name}({option})"
        result = llm.generate("Hi", glisk.SamplingParams(max_tokens=1, logprobs=0))[0]
    with glisk.LLM(model, runner="pooling") as llm:
        pooled = [llm.embed("a")[0].outputs, llm.score("a", "b")[0].outputs]
    with glisk.LLM(audio_model("whisper")) as llm:
        transcript = llm.transcribe((SPEECH, 16_000), timestamps="word")
    heard = transcript.segments[0], transcript.words[0]
    for value in (result.metrics, *result.outputs[0].logprobs[0].values(), *pooled, *heard):
        yield from (f"{type(value).__name__}.{field.name}" for field in dataclasses.fields(value))


def flags():
    for command, (_, define) in arguments.COMMANDS.items():
        parser = arguments.Parser()
        define(parser)
        yield f"glisk {command}"
        for action in parser._actions:
            for flag in action.option_strings or [action.metavar]:
                yield f"glisk {command} {flag} takes {action.nargs}, default {action.default!r}"
                yield from (f"glisk {command} {flag} {choice}" for choice in action.choices or ())


def fields(value, path=""):
    """Yields the path and type of each value in some JSON. Tokens that are keys are left out."""
    if isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            is_token = path.endswith((".logprobs.top_logprobs[]", ".prompt_logprobs[]"))
            yield from fields(item, f"{path}.{'TOKEN' if is_token else key}")
    elif value is not None:
        yield f"{path}: {type(value).__name__}"


def replies(method, route, response):
    kind = response.headers.get("content-type", "").partition(";")[0]
    head = f"{method} {route} {response.status_code} {kind}".strip()
    yield head
    yield from (f"{head} {name}" for name in re.findall("(?m)^event: .*$", response.text))
    is_stream = kind.endswith(("event-stream", "ndjson"))
    texts = re.findall(r"(?m)^(?:data: )?(\{.*)$", response.text) if is_stream else []
    for text in [response.text] if kind == "application/json" else texts:
        yield from (f"{head} {field}" for field in fields(json.loads(text)))


def request_fields(openapi):
    for route, methods in openapi["paths"].items():
        for method, operation in methods.items() if not route.startswith("/page/") else ():
            yield f"{method.upper()} {route}"
            for content in operation.get("requestBody", {"content": {}})["content"].values():
                body = openapi["components"]["schemas"][content["schema"]["$ref"].split("/")[-1]]
                yield from (f"{method.upper()} {route} takes {name}" for name in body["properties"])


def server(model):
    with serve(model, "--served-model-name", "tiny") as running:
        for route, body in POSTS:
            yield from replies("POST", route, running.http.post(route, json=body))
        for route in GETS:
            yield from replies("GET", route, running.http.get(route))
        yield from (f"metric {name}" for name in running.metrics() if ":" in name)
        yield from request_fields(running.http.get("/openapi.json").json())
    with serve(model, "--served-model-name", "tiny", "--runner", "pooling") as running:
        for route, body in POOLING_POSTS:
            yield from replies("POST", route, running.http.post(route, json=body))
    with serve(audio_model("whisper")) as running:
        upload = {"file": saved(SPEECH)}
        for route in ("/v1/audio/transcriptions", "/v1/audio/translations"):
            for form in FORMS:
                yield from replies("POST", route, running.http.post(route, data=form, files=upload))


def facts(model):
    return {*library(model), *flags(), *server(model)}


if __name__ == "__main__":
    print("\n".join(sorted(facts(sys.argv[1]))))
