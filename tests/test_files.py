import os
import stat
from pathlib import Path

import pytest

from shardsim.files import read_object, write_whole


def test_a_file_keeps_its_mode_and_its_links(tmp_path, monkeypatch):
    (real := tmp_path / "real.json").write_text("old")
    real.chmod(0o600)
    (link := tmp_path / "link.json").symlink_to(real)
    monkeypatch.setenv("HOME", str(tmp_path))
    write_whole("~/link.json", '{"new": 1}')
    assert read_object("~/real.json", "it") == {"new": 1}
    assert link.is_symlink() and stat.S_IMODE(real.stat().st_mode) == 0o600


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_whole(pipe, "rows")
        assert reader.read() == "rows"


def test_an_interrupted_write_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def interrupted(path, content):
        path.write_text("half")
        raise KeyboardInterrupt

    (page := tmp_path / "page.html").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_whole(page, "new")
    assert (list(tmp_path.iterdir()), page.read_text()) == ([page], "old")
