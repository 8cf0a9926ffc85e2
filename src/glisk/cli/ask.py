"""glisk ask"""

import argparse
from pathlib import Path

from glisk.cli import answering
from glisk.errors import InputError


def run(arguments: argparse.Namespace) -> None:
    question = arguments.question
    if len(question) < 250 and Path(question).suffix and Path(question).is_file():
        raise InputError(f"{question} is a file; put a question after the files")
    keys = answering.part_keys(arguments)
    parts = [answering.file_part(name, keys) for name in arguments.files]
    params = answering.sampling_params(arguments)
    reading = answering.media_io_kwargs(arguments)
    with answering.loaded(arguments) as (llm, attach):
        messages = [*answering.opening(arguments), answering.user_message(attach(parts), question)]
        params = answering.keeping_markup(params, llm)
        stream = llm.stream_chat(messages, params, media_io_kwargs=reading)
        answering.print_answer(stream, quiet=arguments.quiet)
