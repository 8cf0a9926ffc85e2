"""Makes a model say what a test wants, as far as the request's own constraints let it."""

from collections import deque
from dataclasses import replace

from glisk.outputs.bans import bitmask
from glisk.outputs.generation import Generation


class Script:
    """Each answer is the next that was given to `say`, or else "Fine."."""

    def __init__(self, monkeypatch):
        self.answers, self.prompts = deque(), []
        begin, rule = Generation.begin, Generation.rule

        def scripted_begin(generation, prompt):
            begin(generation, prompt)
            self.prompts.append(prompt)
            vocabulary = generation._vocabulary
            text = self.answers.popleft() if self.answers else "Fine."
            ids, _ = vocabulary.tokenizer.encode_marked(text, (), add_bos=False)
            generation.script = [*ids, min(vocabulary.end_ids)]

        def scripted_rule(generation):
            own = rule(generation)
            only = bitmask([generation.script[generation._length]], generation._vocabulary.size)
            return replace(
                own, allowed=only if own.allowed is None else only & own.allowed[: len(only)]
            )

        monkeypatch.setattr(Generation, "begin", scripted_begin)
        monkeypatch.setattr(Generation, "rule", scripted_rule)

    def say(self, *answers):
        self.answers.extend(answers)

    def assert_shown(self, *texts, pictures=0):
        """The latest prompt has these, in this order."""
        prompt = self.prompts[-1]
        rest = prompt.text
        for text in texts:
            assert text in rest, (text, prompt.text)
            rest = rest.partition(text)[2]
        assert len(prompt.image_sizes) == pictures
