import os
import shutil
import sysconfig

import pytest

import fixtures


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("NO_COLOR", "FORCE_COLOR", "MAKEFLAGS", "MAKELEVEL"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.fixture
def folder(empty_folder):
    """The current folder, with small programs: `mel.pt2` is complex, and `llama.pt2` has blocks and dead weights."""
    shutil.copy(fixtures.path("mmaudio_mel"), "mel.pt2")
    shutil.copy(fixtures.path("q_llama_static"), "llama.pt2")
    return empty_folder


@pytest.fixture
def on_path(monkeypatch):
    """A shell finds this environment's `lower-model` and `python`, even if it was not activated."""
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
