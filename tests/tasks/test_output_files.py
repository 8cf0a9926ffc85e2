"""How every command's outputs get to disk."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from glisk.errors import InputError
from glisk.tasks.output.files import atomic_output, is_folder, output_lock, require_not_input


def write(path, content):
    with output_lock(path), atomic_output(path) as file:
        file.write(content)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_an_output_is_private_until_whole_and_then_has_the_users_mode(tmp_path):
    path = tmp_path / ("n" * 250 + ".md")
    previous = os.umask(0o027)
    try:
        with output_lock(path), atomic_output(path) as file:
            file.write(b"new")
            (partial,) = tmp_path.glob(".*.partial")
            assert mode(partial) == 0o600 and not path.exists()
    finally:
        os.umask(previous)
    assert mode(path) == 0o640
    path.chmod(0o604)
    write(path, b"newer")
    assert mode(path) == 0o604 and list(tmp_path.iterdir()) == [path]


def test_a_failed_write_leaves_the_output_and_names_it(tmp_path):
    path = tmp_path / "a.txt"
    write(path, b"whole")
    with (
        pytest.raises(InputError, match=f"cannot write {path}: No space"),
        atomic_output(path) as file,
    ):
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert path.read_bytes() == b"whole" and list(tmp_path.iterdir()) == [path]


def test_links_and_streams_are_written_through(tmp_path):
    link = tmp_path / "link.txt"
    link.symlink_to("target.txt")
    write(link, b"through")
    assert link.is_symlink() and (tmp_path / "target.txt").read_bytes() == b"through"
    with (tmp_path / "target.txt").open("ab") as log:  # As `--output /dev/stdout >> log` has it.
        write(Path(f"/dev/fd/{log.fileno()}"), b" and on")
    assert link.read_bytes() == b"through and on"
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    with ThreadPoolExecutor() as pool:
        received = pool.submit(fifo.read_bytes)
        write(fifo, b"piped")
    assert received.result() == b"piped" and fifo.is_fifo()


def test_one_writer_has_an_output_under_any_name(tmp_path):
    (tmp_path / "link").symlink_to("a.md")
    with (
        output_lock(tmp_path / "a.md"),
        pytest.raises(InputError, match="another command is writing"),
    ):
        write(tmp_path / "link", b"second")
    write(tmp_path / "link", b"later")
    assert (tmp_path / "a.md").read_bytes() == b"later"


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_an_input_is_known_under_any_name(tmp_path, link):
    source = tmp_path / "a.wav"
    source.write_bytes(b"audio")
    link(tmp_path / "a.txt", source)
    require_not_input([tmp_path / "new.txt"], [source, tmp_path / "missing.wav"])
    with pytest.raises(InputError, match=r"a\.txt is an input, .*a\.wav"):
        require_not_input([tmp_path / "new.txt", tmp_path / "a.txt"], [source])


def test_which_outputs_are_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("v1.0").mkdir()
    Path("notes").touch()
    names = ["texts", "new.d/", "v1.0", "a.txt", "notes", "/dev/null"]
    assert [name for name in names if is_folder(name)] == names[:3]
