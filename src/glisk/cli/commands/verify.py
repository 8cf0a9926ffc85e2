"""`glisk verify`, which compares a model's answers with transformers'."""

import argparse

from glisk.cli.arguments import settings_of
from glisk.debug.comparison import verify


def run(arguments: argparse.Namespace) -> int:
    arguments.model = arguments.verified
    matches = verify(settings_of(arguments), arguments.files, arguments.reference, arguments.steps)
    return 0 if matches else 1
