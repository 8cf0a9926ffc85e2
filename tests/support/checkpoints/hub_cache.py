"""A cache of the hub's that holds tiny models."""

import hashlib
import json
import shutil


def add(cache, name, source):
    """Puts a folder's files into the cache, as if Glisk had downloaded them."""
    repository = cache / f"models--{name.replace('/', '--')}"
    commit = hashlib.sha1(name.encode()).hexdigest()
    shutil.copytree(source, repository / "snapshots" / commit)
    for folder in ("refs", "glisk"):
        (repository / folder).mkdir()
    (repository / "refs" / "main").write_text(commit)
    listed = {"version": 1, "files": [path.name for path in source.iterdir()]}
    (repository / "glisk" / f"{commit}.json").write_text(json.dumps(listed))
    return repository
