"""The formats that a document can be written in, and their files' suffixes."""

# By format. The first is the one that is written.
SUFFIXES = {
    "markdown": (".md", ".markdown"),
    "html": (".html", ".htm"),
    "json": (".json",),
    "text": (".txt",),
    "doctags": (".doctags",),
}
FORMATS = {suffix: name for name, suffixes in SUFFIXES.items() for suffix in suffixes}
# What every file of a format starts with.
OPENINGS = {"html": "<!DOCTYPE html>", "json": '{"schema_name": ', "doctags": "<doctag>"}
