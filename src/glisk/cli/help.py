"""Each command's --help: examples, and then the flags that matter most. --help=all has the rest."""

import argparse
from collections.abc import Sequence
from typing import Any, NamedTuple

WIDTH = 80
MAIN_COMMANDS = ("ask", "convert", "transcribe", "search", "serve")


class Brief(NamedTuple):
    examples: Sequence[str]  # What follows the command's name.
    flags: str = ""  # Without their dashes.


BRIEFS = {
    "ask": Brief(
        [
            'photo.jpg "What is on the table?"',
            'lease.pdf "When does it end?"',
            'lecture.mp4 "What is on the board?" --start 41:30 --end 41:40',
        ],
        "model quiet pages start end transcribe ocr system max-tokens temperature max-image-tokens",
    ),
    "chat": Brief(
        ["", "photo.jpg", 'report.pdf --pages 2-3 --system "Answer briefly."'],
        "model quiet pages start end transcribe system max-tokens temperature max-image-tokens",
    ),
    "convert": Brief(
        [
            "report.pdf --output report.md",
            "scans/ --output texts/",
            "report.pdf --pages 2-5 --to html",
        ],
        "output to pages text-layer password overwrite reread model replicas",
    ),
    "transcribe": Brief(
        ["call.m4a", "talk.mp4 --output talk.srt", "--live mic"],
        "output to live track language translate prompt word-times max-line-width overwrite "
        "model replicas",
    ),
    "search": Brief(
        [
            'photos/ "a dog on a beach" --output sheet.html',
            'papers/ "invoice 88213" --ocr --json',
            "photos/ --like cat.jpg",
        ],
        "like top json output speech ocr rebuild replicas",
    ),
    "batch": Brief(
        [
            "receipts/ --fields shop,date:date,total:number -o receipts.csv",
            'photos/ --prompt "What is on the table?" --limit 5 -o answers.jsonl',
            "yard.mp4 --every 10 --fields people:integer -o yard.csv",
        ],
        "output prompt fields field date-order decimal-mark schema confidence embed limit "
        "per-page every overwrite model max-image-tokens replicas",
    ),
    "watch": Brief(
        [
            'door.mp4 --prompt "Is anyone at the door?"',
            "/dev/video0 --fields person_visible:boolean",
        ],
        "prompt fields field window threshold settle fps detail start end model",
    ),
    "inspect": Brief(
        ["photo.jpg --output view.png", "clip.mp4 --fps 1"],
        "output prompt pages fps start end model max-image-tokens overwrite",
    ),
    "serve": Brief(
        ["", "HuggingFaceTB/SmolVLM-256M-Instruct --port 8080", "--host 0.0.0.0 --api-key KEY"],
        "host port api-key allowed-origins config served-model-name keep-alive max-memory "
        "allow-pulls max-model-len max-image-tokens dtype threads cache-dir replicas",
    ),
    "node": Brief(["10.0.0.1 --cores 0", "10.0.0.2 --join 10.0.0.1"], "join cores"),
    "list": Brief([""]),
    "pull": Brief(["nvidia/parakeet-tdt-0.6b-v3"], "dtype"),
    "rm": Brief(["openai/whisper-small"], "yes"),
    "verify": Brief(
        ["HuggingFaceTB/SmolVLM-256M-Instruct photo.jpg"], "reference steps dtype device"
    ),
    "sample": Brief(["ticket.png"], "overwrite"),
    "info": Brief([""]),
    "completion": Brief(
        [
            "bash > ~/.local/share/bash-completion/completions/glisk",
            "zsh > ~/.zfunc/_glisk    # a folder in $fpath",
            "fish > ~/.config/fish/completions/glisk.fish",
        ]
    ),
}


def brief_help(parser: argparse.ArgumentParser, name: str) -> str:
    brief = BRIEFS[name]
    actions = parser._actions
    by_flag = {flag: action for action in actions for flag in action.option_strings}
    positionals = [action for action in actions if not action.option_strings]
    shown = [*positionals, *(by_flag[f"--{flag}"] for flag in brief.flags.split())]
    formatter = argparse.HelpFormatter(parser.prog, max_help_position=28, width=WIDTH)
    names = [str(action.metavar or action.dest).upper() for action in positionals]
    formatter.add_text(
        " ".join(["Usage:", parser.prog, *names, *["[FLAG ...]"] * bool(brief.flags)])
    )
    formatter.start_section("Arguments")
    formatter.add_arguments(shown)
    formatter.end_section()
    if len(shown) + 1 < len(actions):
        formatter.add_text(f"{parser.prog} --help=all shows every flag.")
    about = str(parser.description)
    return f"{examples(parser.prog)}\n{about[0].upper()}{about[1:]}.\n\n{formatter.format_help()}"


def examples(prog: str) -> str:
    """Returns those of a command, or for glisk itself the first of each main one."""
    name = prog.removeprefix("glisk").strip()
    lines = [f"{each} {BRIEFS[each].examples[0]}" for each in MAIN_COMMANDS]
    if name:
        lines = [f"{name} {each}" for each in BRIEFS[name].examples]
    return "Examples:\n" + "".join(f"  glisk {line.rstrip()}\n" for line in lines)


class HelpAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, _: Any, value: Any, *rest: Any) -> None:
        name = parser.prog.split()[-1]
        print(parser.format_help() if value == "all" else brief_help(parser, name), end="")
        parser.exit()
