"""`glisk rm`, which deletes models from the hub's cache, with their packed weights."""

import argparse
import contextlib
import sys
from dataclasses import replace

from huggingface_hub import scan_cache_dir
from huggingface_hub.errors import CacheNotFound
from rich.filesize import decimal

from glisk.backends.cpu.packed import packed_from
from glisk.errors import InputError


def run(arguments: argparse.Namespace) -> int:
    try:
        cache = scan_cache_dir()
    except CacheNotFound:
        raise InputError("no model has been downloaded") from None
    known = {each.repo_id: each for each in cache.repos if each.repo_type == "model"}
    if missing := [name for name in arguments.names if name not in known]:
        raise InputError(f"{missing[0]} is not in the hub's cache; see `glisk list`")
    repositories = [known[name] for name in dict.fromkeys(arguments.names)]
    packed = {each: packed_from(each.repo_path) for each in repositories}
    for each, paths in packed.items():
        size = sum(path.stat().st_size for path in paths)
        print(
            f"{each.repo_id}: {decimal(each.size_on_disk)}, and {decimal(size)} of packed weights"
        )
    if not (arguments.yes or _is_confirmed()):
        return 1
    for each, paths in packed.items():
        # A commit's hash may also be that of another repository, such as a fork.
        alone = replace(cache, repos=frozenset([each]))
        alone.delete_revisions(*(revision.commit_hash for revision in each.revisions)).execute()
        for path in paths:
            path.unlink(missing_ok=True)
    return 0


def _is_confirmed() -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError("other programs may use these files too; give --yes to delete them")
    with contextlib.suppress(EOFError):
        return input(
            "Other programs may use these files too. Delete them? [y/N] "
        ).strip().lower() in ("y", "yes")
    return False
