"""Fields: their spelling, the questions made of them, and what the answers decide."""

import csv
import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.media import pdfs
from support.media.awkward import clip
from support.media.visual import picture

from glisk.cli import main
from glisk.errors import InputError
from glisk.inputs.media import Media
from glisk.inputs.processor import InputProcessor
from glisk.models.prompts import FieldPrompts
from glisk.outputs.results import CompletionOutput, Logprob, RequestMetrics
from glisk.tasks.extraction import questions
from glisk.tasks.extraction.asking import Asker
from glisk.tasks.extraction.extractor import Extractor
from glisk.tasks.extraction.fields import Field, Fields, Kind, schema_booleans
from glisk.tasks.extraction.frames import over_frames
from glisk.tasks.extraction.voting import Verdict

PROMPTS = FieldPrompts()


def said(text, probability=0.99):
    logprobs = [{0: Logprob(math.log(probability), 1, text)}, {1: Logprob(0, 1, "")}]
    return CompletionOutput(0, text, token_ids=[0, 1], logprobs=logprobs, finish_reason="stop")


def odds(yes):
    either = {0: Logprob(math.log(yes), 1, " Yes"), 1: Logprob(math.log(1 - yes), 2, "no")}
    return CompletionOutput(0, "Yes", token_ids=[0], logprobs=[either])


class Model:
    """An `Asker`. `yes` has the probability of yes for questions with a word, and else is 0.9."""

    prompts, sees, runtime = PROMPTS, True, SimpleNamespace(max_num_seqs=8)

    def __init__(self, *values, yes=None, blank=0.5, choices=None, layer=""):
        self.values, self.yes, self.blank = iter(values), yes or {}, blank
        self.choices, self.layer = choices, layer

    def text_layers(self, *_):
        return self.layer

    def answers(self, parts, context, asks, interrupt):
        is_blank = parts[0].where == "a blank picture"
        return {ask: self.answer(ask, is_blank) for ask in asks}, RequestMetrics()

    def answer(self, ask, is_blank):
        if ask.forced:
            return said(ask.forced, self.choices[ask.forced][is_blank])
        if ask.is_yes_or_no:
            own = next((p for word, p in self.yes.items() if word in ask.question.text), 0.9)
            return odds(self.blank if is_blank else own)
        value = next(self.values)
        return said(value) if isinstance(value, str) else value


def decided(field, *values, **behaviour):
    fields = Fields.parse(None, [field], "DMY")
    found = Extractor(Model(*values, **behaviour), fields).extract([Media("a", b"", "image")])
    (name,) = fields.names
    assert (name in found.flags) == (found.confidence[name] < 0.78)
    return found.values[name], found.flags.get(name)


def test_the_spelling_of_choices_and_descriptions():
    fields = Fields.parse("a, b:int", ["paid_by:cash/card=how, in the end, it was paid: a=b"])
    assert fields.each == [
        Field("a"),
        Field("b", Kind.INTEGER),
        Field("paid_by", Kind.CHOICE, ("cash", "card"), "how, in the end, it was paid: a=b"),
    ]
    with pytest.raises(InputError, match="different choices"):
        Fields.parse("a:red/Red")


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("person_visible", "Is there a person in the image?"),
        ("hasUmbrella", "Is there an umbrella in the image?"),
        ("gate_open", "Is the gate open?"),
        ("is_blurry", "Is it blurry?"),
    ],
)
def test_a_booleans_question_comes_from_its_name(name, opening):
    assert questions.for_boolean(Field(name, Kind.BOOLEAN), PROMPTS)[0].text.startswith(opening)


@pytest.mark.parametrize(
    ("field", "things"),
    [("people:int", "people"), ("car_count:int", "cars"), ("total:int", None), ("cars", None)],
)
def test_counts_are_told_from_printed_numbers(field, things):
    assert questions.counted(Field.parse(field)) == things


@pytest.mark.parametrize(
    ("field", "answers", "value", "flag"),
    [
        ("shop", ["The shop is Ink Pot.", "Ink Pot", '"Ink Pot"'], "Ink Pot", None),
        ("total:number", ["$8.20", "8.20.", "8.2"], 8.2, None),
        ("total:number", ["9.50", "8.20", "8.20"], 8.2, "also read as 9.50"),
        ("total:number", [said("8.20", 0.6)] * 3, 8.2, "unsure"),
        ("total:number", [said("8.20", 0.1)] * 3, "", "not found"),
        ("total:number", ["1,234"] * 3, "1,234", "the , may mark thousands; give --decimal-mark"),
        ("total:integer", ["118331000066840640640"] * 3, 118331000066840640640, "implausibly long"),
        ("date:date", ["It is 03/04/2018 8:13 PM"] * 3, "2018-04-03", None),
        ("date:date", ["03/04/2718"] * 3, "2718-04-03", "an unlikely year"),
        ("code", ["AB-1234", "AB-1284", "AB-1234"], "AB-1234", "also read as AB-1284"),
        ("phone", ["Not available.", "None", "N/A"], "", "not found"),
        ("people:integer", ["There are two people.", "2", "Two."], 2, None),
        ("people:integer", ["No one.", "0", "None"], 0, None),
    ],
)  # fmt: skip
def test_answers_vote(field, answers, value, flag):
    assert decided(field, *answers) == (value, flag)


def test_a_value_that_the_model_says_is_not_there_is_not_invented():
    absent = {"yes": {"phone": 0.1}}
    assert decided("phone", *[said("555", 0.8)] * 3, **absent) == ("", "not found")
    assert decided("phone", *["555"] * 3, **absent) == ("555", "may not be there")


def test_a_boolean_is_corrected_for_the_models_lean():
    assert decided("dog:bool", yes={"dog": 0.7}) == (True, None)
    assert decided("dog:bool", yes={"dog": 0.7}, blank=0.9) == (False, None)
    assert decided("dog:bool", yes={"dog": 0.55}) == (True, "unsure")


def test_a_gate_that_is_not_there_is_not_open():
    assert decided("gate_open:bool") == (True, None)
    assert decided("gate_open:bool", yes={"open": 0.9, "gate": 0.1}) == (False, "no gate seen")
    assert decided("gate_open:bool", yes={"open": 0.55, "gate": 0.55}) == (False, "no gate seen")


def test_only_a_sure_count_stands_against_a_denial():
    denied = {"yes": {"cars": 0.1}}
    assert decided("cars:int", *[said("1", 0.5)] * 3, **denied) == (0, "no cars seen")
    assert decided("cars:int", *["1"] * 3, **denied) == (1, "may not be there")


def test_an_unsure_yes_needs_half_of_a_clips_frames():
    field = Fields.parse("dog:bool").each[0]
    no, unsure, sure = Verdict(False, 0.9), Verdict(True, 0.6, "unsure"), Verdict(True, 0.9)
    assert over_frames(field, [no, unsure, no]) == (False, 0.5, "unsure")
    assert over_frames(field, [unsure, no]) == unsure
    assert over_frames(field, [no, no, no, unsure, sure]) == sure


def test_a_choice_is_corrected_for_the_models_lean():
    leaning = {"red": (0.5, 0.9), "green": (0.5, 0.1)}
    assert decided("light:red/green", choices=leaning) == ("green", None)
    even = {"red": (0.6, 0.5), "green": (0.4, 0.5)}
    assert decided("light:red/green", choices=even) == ("red", "may be green")


LAYER = "Northwind Traders Ltd, invoice 88213 of 12 March 2026. Total due: 1,480.50"


@pytest.mark.parametrize(
    ("field", "answer", "value", "flag"),
    [
        ("seller", "Nortwind Traders", "Northwind Traders", None),
        ("seller", "Contoso", "Contoso", "not in the file's text"),
        ("total:number", "1430.50", 1480.5, None),
        ("total:number", "99.00", 99, "not in the file's text"),
        ("date:date", "12/03/2028", "2026-03-12", None),
    ],
)
def test_a_value_is_checked_against_the_text_layer(field, answer, value, flag):
    assert decided(field, *[answer] * 3, layer=LAYER) == (value, flag)


def test_only_a_flat_schemas_free_booleans_are_asked_for():
    properties = {
        "a": {"type": "boolean", "description": "it rains"},
        "b": {"type": "boolean", "const": True},
        "c": {"type": "string"},
    }
    found = schema_booleans({"type": "object", "properties": properties})
    assert found.each == [Field("a", Kind.BOOLEAN, description="it rains")]
    assert schema_booleans({"properties": properties, "if": {}}) is None


@pytest.fixture
def batch(tiny, tmp_path, monkeypatch):
    """Runs the command on a tiny model, whose answers are those of `model`."""
    monkeypatch.chdir(tmp_path)
    picture(60, 40).save("a.png")

    def run(model, *words):
        monkeypatch.setattr(Asker, "answers", staticmethod(model.answers))
        assert main(["batch", *words, "-m", str(tiny("qwen3_vl"))]) == 0
        text = Path(words[words.index("-o") + 1]).read_text()
        return json.loads(text) if text[0] == "{" else next(csv.DictReader(text.splitlines()))

    return run


def test_an_amount_keeps_its_decimals_in_a_csv_and_is_a_number_in_json(batch):
    words = "a.png", "--fields", "total:number", "-o"
    assert batch(Model(*["8.20"] * 3), *words, "out.csv")["total"] == "8.20"
    assert batch(Model(*["8.20"] * 3), *words, "out.jsonl")["answer"] == {"total": 8.2}


def test_an_unclear_value_stays_as_printed_and_text_stays_text(batch):
    model = Model(*["=A"] * 3, *["03/04/2018"] * 3, *[""] * 3)
    row = batch(model, "a.png", "--fields", "shop,date:date,error", "-o", "out.csv")
    assert [row[name] for name in ("shop", "date", "answer.error")] == ["'=A", "03/04/2018", ""]
    assert row["flags"].endswith("give --date-order; error: not found") and not row["error"]


def test_a_pdfs_own_text_corrects_a_value(batch):
    Path("a.pdf").write_bytes(pdfs.pdf(pdfs.text(72, 72, LAYER)))
    row = batch(Model(*["1430.50"] * 3), "a.pdf", "--fields", "total:number", "-o", "out.csv")
    assert (row["total"], row["flags"]) == ("1480.50", "")


def test_a_schemas_boolean_comes_from_the_odds(batch, script):
    properties = {"dog": {"type": "boolean"}, "name": {"type": "string"}}
    Path("s.json").write_text(json.dumps({"properties": properties, "required": [*properties]}))
    script.say('{"dog": true, "name": "Rex"}')
    words = "a.png", "-p", "What?", "--schema", "s.json", "-o", "out.jsonl"
    assert batch(Model(yes={"dog": 0.1}), *words)["answer"] == {"dog": False, "name": "Rex"}


def test_a_model_for_stills_counts_a_clip_frame_by_frame(batch, monkeypatch):
    monkeypatch.setattr(InputProcessor, "media_kinds", ("image",))
    Path("a.mov").write_bytes(clip([picture(64, 64, seed) for seed in range(3)], rate=1))
    model = Model(*"111", *"333", *"222")
    row = batch(model, "a.mov", "--fields", "cars:integer", "-o", "out.csv")
    assert row["cars"] == "3"


def test_the_library_gives_each_input_what_it_would_get_alone(load):
    llm, fields = load("qwen3_vl"), ["paid:boolean", "light:red/green=the signal, if lit", "shop"]
    inputs = [picture(60, 40, seed) for seed in range(2)]
    together, alone = llm.extract(inputs, fields), llm.extract(inputs[1], fields)[0]
    assert (together[1].values, together[1].confidence) == (alone.values, alone.confidence)
    assert isinstance(alone.values["paid"], bool) and alone.values["light"] in ("red", "green")
    with pytest.raises(InputError, match="twice"):
        llm.extract(inputs, "a,a")
