"""`glisk inspect`, which shows what a model is given, without running it."""

import argparse
import io
from pathlib import Path

from PIL import Image

from glisk.cli import common
from glisk.cli.arguments import settings_of
from glisk.debug.drawing import draw
from glisk.debug.inspection import inspect
from glisk.errors import InputError, one_line
from glisk.inputs.conversation import PromptOptions
from glisk.tasks.output.files import require_not_input
from glisk.tasks.output.guard import GuardedOutput, local_paths


def run(arguments: argparse.Namespace) -> None:
    output = _checked_output(arguments) if arguments.output else None
    keys = common.part_keys(arguments)
    parts = [common.file_part(name, keys) for name in arguments.files]
    message = common.user_message(parts, arguments.prompt)
    options = PromptOptions(media_io_kwargs=common.media_io_kwargs(arguments))
    report = inspect(settings_of(arguments), [message], options)
    for view in report.views:
        print(f"{view.name}: {view.summary}")
    print(report.summary)
    if output:
        content = io.BytesIO()
        try:
            draw(report).save(content, _format_of(output.path))
        except (OSError, ValueError) as error:
            raise InputError(f"cannot write {output.path}: {one_line(error)}") from error
        output.write(content.getvalue())


def _checked_output(arguments: argparse.Namespace) -> GuardedOutput:
    output = GuardedOutput(Path(arguments.output), arguments.overwrite, is_text=False)
    require_not_input([output.path], local_paths(arguments.files))
    _format_of(output.path)
    output.check()
    return output


def _format_of(path: Path) -> str:
    format = Image.registered_extensions().get(path.suffix.lower())
    if format is None or format not in Image.SAVE:
        raise InputError(f"cannot write {path}: the name must end as a picture's does, like .png")
    return format
