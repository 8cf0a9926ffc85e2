"""Lists what programs can rely on, one fact a line: python -m support.interface MODEL

tests/released/interface.txt is what this printed for the release, with a tiny Qwen3-VL as MODEL.
"""

import dataclasses
import inspect
import json
import re
import sys

import glisk
from glisk.cli import arguments
from support.media import image_part, picture, user
from support.serving import serve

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
GETS = ["/", "/health", "/version", "/v1/models", "/v1/models/tiny", "/page/chat.js", "/nowhere"]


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
        for method, function in inspect.getmembers(value, inspect.isfunction):
            if not method.startswith("_") or method in ("__enter__", "__exit__"):
                yield from parameters(f"{name}.{method}", function)
    for option in options_in_refusal(lambda **options: glisk.LLM(model, **options)):
        yield f"LLM({option})"
    with glisk.LLM(model) as llm:
        for method in (llm.chat, llm.generate):
            for option in options_in_refusal(
                lambda method=method, **options: method([], **options)
            ):
                yield f"LLM.{method.__name__}({option})"
        result = llm.generate("Hi", glisk.SamplingParams(max_tokens=1, logprobs=0))[0]
    for value in (result.metrics, *result.outputs[0].logprobs[0].values()):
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
            is_token = path.endswith(".logprobs.top_logprobs[]")
            yield from fields(item, f"{path}.{'TOKEN' if is_token else key}")
    elif value is not None:
        yield f"{path}: {type(value).__name__}"


def replies(method, route, response):
    kind = response.headers.get("content-type", "").partition(";")[0]
    head = f"{method} {route} {response.status_code} {kind}".strip()
    yield head
    texts = re.findall(r"^data: (\{.*)$", response.text, re.MULTILINE) if "event" in kind else []
    for text in [response.text] if kind == "application/json" else texts:
        yield from (f"{head} {field}" for field in fields(json.loads(text)))


def server(model):
    with serve(model, "--served-model-name", "tiny") as running:
        for route, body in POSTS:
            yield from replies("POST", route, running.http.post(route, json=body))
        for route in GETS:
            yield from replies("GET", route, running.http.get(route))
        yield from (f"metric {name}" for name in running.metrics() if ":" in name)


def facts(model):
    return {*library(model), *flags(), *server(model)}


if __name__ == "__main__":
    print("\n".join(sorted(facts(sys.argv[1]))))
