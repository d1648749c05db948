import shutil

import pytest

import fixtures


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, with small programs: `mel.pt2` is complex, and `llama.pt2` has blocks and dead weights."""
    monkeypatch.chdir(tmp_path)
    for name in ("NO_COLOR", "FORCE_COLOR", "MAKEFLAGS", "MAKELEVEL"):
        monkeypatch.delenv(name, raising=False)
    shutil.copy(fixtures.path("mmaudio_mel"), "mel.pt2")
    shutil.copy(fixtures.path("q_llama_static"), "llama.pt2")
    return tmp_path
