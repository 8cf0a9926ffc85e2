"""`glisk completion`, which prints a shell's script. Completing then starts no Python."""

import argparse

import shtab

from glisk.cli.arguments import build_parser

FILE_METAVARS = {"FILE", "INPUT", "PATH", "FOLDER", "SOURCE", "PICTURE", "DIR"}


def run(arguments: argparse.Namespace) -> None:
    parser, commands = build_parser(lambda _: True)
    for command in commands.values():
        for action in command._actions:
            if action.metavar in FILE_METAVARS:
                vars(action)["complete"] = shtab.FILE
    print(shtab.complete(parser, arguments.shell))
