"""glisk inspect"""

import argparse
from pathlib import Path

from glisk.cli import answering
from glisk.cli.arguments import settings_of
from glisk.errors import InputError, one_line
from glisk.inputs.conversation import PromptOptions
from glisk.inspection.drawing import draw
from glisk.inspection.report import inspect


def run(arguments: argparse.Namespace) -> None:
    output = arguments.output and Path(arguments.output)
    if output and any(output.resolve() == Path(name).resolve() for name in arguments.files):
        raise InputError("--output is one of the files to inspect")
    keys = answering.part_keys(arguments)
    parts = [answering.file_part(name, keys) for name in arguments.files]
    message = answering.user_message(parts, arguments.prompt)
    options = PromptOptions(media_io_kwargs=answering.media_io_kwargs(arguments))
    report = inspect(settings_of(arguments), [message], options)
    for view in report.views:
        print(f"{view.name}: {view.summary}")
    print(report.summary)
    if output:
        try:
            draw(report).save(output)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot write {output}: {one_line(error)}") from error
