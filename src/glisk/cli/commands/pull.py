"""`glisk pull`, which downloads models and packs their weights, so that they start at once."""

import argparse
import sys
from dataclasses import replace

from rich.filesize import decimal

from glisk.cli.arguments import settings_of
from glisk.config.defaults import SOME_FAILED
from glisk.errors import ModelError
from glisk.loading.load import load


def run(arguments: argparse.Namespace) -> int:
    settings = settings_of(arguments)
    failures = 0
    for name in arguments.names:
        try:
            size = load(replace(settings, model=name)).tensors.file_bytes
            print(f"{name}: {decimal(size)}, ready", file=sys.stderr)
        except ModelError as error:
            print(f"glisk: {error}", file=sys.stderr)
            failures += 1
    return 0 if not failures else 1 if failures == len(arguments.names) else SOME_FAILED
