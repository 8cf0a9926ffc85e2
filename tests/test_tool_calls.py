"""Tool calls are found in an answer however it is cut into tokens."""

import pytest

from glisk.api.openai.tool_calls import Listed, Tagged

CALL = '{"name": "f", "arguments": {"x": "}é"}}'
ELEMENTS = (
    "<function=f>\n<parameter=x>\n7\n</parameter>\n<parameter=y>\na\nb\n</parameter>\n</function>"
)
SCHEMAS = {"f": {"properties": {"x": {"type": "string"}}}}
FOUND = ("f", '{"x": "}é"}')


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("kind", "answer", "text", "calls"),
    [
        (Tagged, "a < b <tool \n", "a < b <tool \n", []),
        (
            Tagged,
            f"Sure.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>\n",
            "Sure.",
            [FOUND] * 2,
        ),
        (Tagged, f"<tool_call>{CALL}", "", [FOUND]),
        (Tagged, f"<tool_call>{CALL}</tool_call> Done.", " Done.", [FOUND]),
        (Tagged, "<tool_call>{oops}</tool_call> b", "<tool_call>{oops}</tool_call> b", []),
        (Tagged, 'a <tool_call>{"name": "f", "ar', 'a <tool_call>{"name": "f", "ar', []),
        (Tagged, f"<tool_call>\n{ELEMENTS}\n</tool_call>", "", [("f", '{"x": 7, "y": "a\\nb"}')]),
        (
            lambda: Tagged(SCHEMAS),
            f"<tool_call>{ELEMENTS}",
            "",
            [("f", '{"x": "7", "y": "a\\nb"}')],
        ),
        (Listed, f"[{CALL}, {CALL}]", "", [FOUND] * 2),
        (Listed, f'[{CALL}, {{"name": "g', '{"name": "g', [FOUND]),
    ],
)
def test_splitting(kind, answer, text, calls, size):
    splitter = kind()
    steps = [
        splitter.push(answer[at : at + size], at + size >= len(answer))
        for at in range(0, len(answer), size)
    ]
    parts = [part for _, found in steps for part in found]
    assert "".join(shown for shown, _ in steps) == text
    assert [(part.name, part.arguments) for part in parts] == calls
    assert [part.index for part in parts] == list(range(len(calls)))
