"""Asks a model about the views of one page, unless its answers were kept."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from PIL import Image

from glisk.config.params import SamplingParams
from glisk.errors import one_line
from glisk.inputs.conversation import Conversation, PromptOptions
from glisk.inputs.media import Media
from glisk.inputs.messages import Turn
from glisk.media import ink
from glisk.media.boxes import Box
from glisk.models.prompts import Markup, OcrPrompt
from glisk.outputs.results import RequestOutput
from glisk.runtime.request import Request, RequestProgress
from glisk.runtime.runtime import Runtime
from glisk.tasks.documents.blocks import Block, Kind, passages_of, plain
from glisk.tasks.documents.model import doctags, markdown
from glisk.tasks.documents.model.answers import LOOP_DETECTION, Answer
from glisk.tasks.documents.model.views import View
from glisk.tasks.documents.page import Page
from glisk.utils.interrupts import Interrupt

MARKUP_TOKENS = 200  # That a part's answer may have, beyond what its ink can account for.
MADE_UP = "the model wrote more than there is to read"


class AnswerStore(Protocol):
    """Keeps the answers about each page, by the names of their questions."""

    def answers(self, page: Page) -> Mapping[str, Answer]: ...

    def put(self, page: Page, answers: Mapping[str, Answer]) -> None: ...


class DocumentModel(NamedTuple):
    runtime: Runtime
    store: AnswerStore
    max_tokens: int
    on_result: Callable[[RequestOutput], None] = lambda _: None


class Question(NamedTuple):
    view: View
    prompt: str
    draft: str = ""  # What it will probably say.


@dataclass
class Reading:
    """An answer as blocks, whose boxes are in its view's pixels."""

    blocks: list[Block]
    confidence: float = 1
    problem: str | None = None

    @property
    def has_text(self) -> bool:
        return any(block.text or block.cells for block in self.blocks)

    @property
    def letters(self) -> int:
        texts = (each.text for each in passages_of(self.blocks))
        return sum(character.isalnum() for text in texts for character in text)

    def move(self, x: float, y: float) -> None:
        for block in self.blocks:
            block.box = block.box and block.box.moved(x, y)


@dataclass
class Asker:
    model: DocumentModel
    page: Page
    interrupt: Interrupt
    on_progress: Callable[[RequestProgress], None] | None = None
    _answers: dict[str, Answer] = field(default_factory=dict)

    @cached_property
    def _kept(self) -> Mapping[str, Answer]:
        return self.model.store.answers(self.page)

    @property
    def prompts(self) -> OcrPrompt:
        return self.model.runtime.input_processor.ocr_prompt

    def read(self, view: View, prompt: str | None = None, draft: str = "") -> Reading:
        """Asks for a view's text, by default as for a page."""
        prompt = prompt or self.prompts.prompt
        is_as_page = prompt == self.prompts.prompt
        picture, covered = view.image, view.box
        if view.page_side and self._has_tiles:
            picture, covered = view.on_page() if is_as_page else view.on_tiles()
        name = view.name if is_as_page else f"{view.name} {prompt}"
        answer = self._kept.get(name) or self._ask(Question(view, prompt, draft), picture)
        self._answers[name] = answer
        reading = self._reading(answer, covered)
        if view.page_side and reading.letters > ink.most_letters(view.grey):
            return Reading([], 0, MADE_UP)
        return reading

    @property
    def _has_tiles(self) -> bool:
        return "longest_edge" in self.model.runtime.input_processor.processor.size_keys.values()

    def keep_answers(self) -> None:
        """Stores the answers, now that they have made the page whole."""
        if self._answers.keys() - self._kept.keys():
            self.model.store.put(self.page, {**self._kept, **self._answers})

    def _ask(self, question: Question, picture: Image.Image) -> Answer:
        runtime = self.model.runtime
        media = Media("the page", picture, "image", needs_boxes=False)
        turns = [Turn("user", [media, question.prompt])]
        keeps_size = self._has_tiles and question.view.page_side
        size = {"size": {"longest_edge": max(picture.size)}}
        options = PromptOptions(mm_processor_kwargs=size if keeps_size else None)
        room = self.model.max_tokens
        if question.view.page_side:
            room = min(room, MARKUP_TOKENS + ink.most_letters(question.view.grey) // 2)
        params = SamplingParams(
            temperature=0,
            max_tokens=room,
            skip_special_tokens=self.prompts.markup is Markup.MARKDOWN,
            repetition_detection=LOOP_DETECTION,
            logprobs=0,
            prediction=question.draft or None,
        )
        with runtime.submit(
            Request(Conversation(turns, options), params), self.interrupt
        ) as handle:
            result = handle.result(self.on_progress)
        self.model.on_result(result)
        return Answer.of(result.outputs[0], self.prompts)

    def _reading(self, answer: Answer, covered: Box) -> Reading:
        parse = markdown.parse if self.prompts.markup is Markup.MARKDOWN else doctags.parse
        try:
            blocks = parse(answer.text)
        except Exception as error:  # A model can write anything, and other libraries read it.
            problem = f"its layout could not be read ({one_line(error)})"
            return Reading([plain(Kind.PARAGRAPH, answer.text)], answer.confidence, problem)
        for block in blocks:
            block.box = block.box and covered.part(block.box)
        return Reading(blocks, answer.confidence, answer.problem)
