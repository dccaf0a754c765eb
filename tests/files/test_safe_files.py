import errno
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ferrule._support import safe_files
from support import write

pytestmark = pytest.mark.skipif(os.name != "posix", reason="for another OS")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_replaced_file_keeps_its_mode_and_its_symlink(tmp_path):
    real = write(tmp_path / "elsewhere" / ("long" * 63), "old")
    real.chmod(0o664)
    (link := tmp_path / "link").symlink_to(real)
    safe_files.replace(link, [b"ne", b"w"])
    assert (link.is_symlink(), real.read_text(), mode(real)) == (True, "new", 0o664)
    safe_files.replace(link, b"secret", private=True)
    assert (mode(real), os.listdir(real.parent)) == (0o600, [real.name])


def test_a_failure_half_way_changes_nothing_and_names_the_file(tmp_path):
    def content():
        yield b"half"
        raise OSError(errno.ENOSPC, "No space left on device")

    path = write(tmp_path / "file", "old")
    with pytest.raises(OSError, match="No space") as caught:
        safe_files.replace(path, content())
    assert (caught.value.filename, path.read_text(), os.listdir(tmp_path)) == (str(path), "old", ["file"])


def test_a_read_only_file_and_a_pipe_are_not_replaced(tmp_path):
    write(tmp_path / "file", "old").chmod(0o444)
    os.mkfifo(tmp_path / "pipe")
    for name, reason in (("file", "read-only"), ("pipe", "not a regular file")):
        with pytest.raises(OSError, match=reason):
            safe_files.replace(tmp_path / name, b"new")
    assert (tmp_path / "file").read_text() == "old" and (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("has_links", [True, False])
def test_creating_never_overwrites(tmp_path, monkeypatch, has_links):
    def refuse(*paths):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    safe_files.create(tmp_path / "file", b"first")
    (tmp_path / "dangling").symlink_to("nowhere")
    for name in ("file", "dangling"):
        with pytest.raises(FileExistsError):
            safe_files.create(tmp_path / name, b"second")
    assert ((tmp_path / "file").read_text(), sorted(os.listdir(tmp_path))) == ("first", ["dangling", "file"])


def test_files_written_together_go_back_together(tmp_path):
    edited, taken = write(tmp_path / "edited", "old"), write(tmp_path / "taken", "theirs")
    with pytest.raises(FileExistsError):
        safe_files.write_together(replacing={edited: b"new"}, creating={tmp_path / "a/b/new": b"", taken: b"ours"})
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"edited": "old", "taken": "theirs"}


def test_a_lock_lets_one_writer_in_at_a_time_and_leaves_nothing(tmp_path):
    counter = write(tmp_path / "counter", "0")

    def add_one(_):
        with safe_files.locked(tmp_path, tmp_path / "."):
            safe_files.replace(counter, b"%d" % (int(counter.read_text()) + 1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_one, range(40)))
    assert (counter.read_text(), os.listdir(tmp_path)) == ("40", ["counter"])


def test_a_forked_child_does_not_keep_a_lock(tmp_path):
    code = """from ferrule._support.safe_files import *
from ferrule.batch._guarded_file import GuardedFile
with locked(Path()):
    output = GuardedFile(Path("out"), print)
    output.append(b"row")
    if not os.fork():
        sys.stdin.read()
        os._exit(0)
output.close()
print(try_lock(os.open(".", os.O_RDONLY)), try_lock(os.open("out", os.O_RDONLY)), flush=True)"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, **pipes) as parent:
        assert parent.stdout.readline() == b"True True\n"


def test_the_wait_for_a_lock_ends_and_a_killed_writer_frees_it(tmp_path, monkeypatch):
    monkeypatch.setattr(safe_files, "_LOCK_SECONDS", 0.05)
    code = """from ferrule._support.safe_files import *
with locked(Path()), drafted(Path("file"), b"new"): print(flush=True); input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(TimeoutError, match="keeps it locked"), safe_files.locked(tmp_path):
            pass
        holder.kill()
    with safe_files.locked(tmp_path):
        assert len(os.listdir(tmp_path)) == 1
        safe_files.remove_drafts(tmp_path / "file")
    assert os.listdir(tmp_path) == []
