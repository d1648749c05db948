import contextlib
import functools
import os
import shutil
import sys
import sysconfig
from collections import defaultdict
from random import Random

import pytest
from hypothesis import HealthCheck, settings

import fixtures

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")  # ranks stay on loopback

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slice", action="store_true", help="run a seeded third of the cases of each sweep")


def pytest_collection_modifyitems(config, items):
    sweeps = defaultdict(list)
    for item in items:
        if config.getoption("slice") and item.get_closest_marker("sweep"):
            sweeps[item.nodeid.partition("[")[0]].append(item)
    left_out = [item for name, cases in sweeps.items() for item in Random(name).sample(cases, len(cases) * 2 // 3)]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def unwrapped(monkeypatch):
    """Importing readline, as pytest does, sets COLUMNS for child processes behind the back of `os.environ`."""
    monkeypatch.delenv("COLUMNS", raising=False)
    os.unsetenv("COLUMNS")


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


@pytest.fixture(scope="session")
def start_once():
    from lowering.targets.backends import session

    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda backend, started=session.started: stack.enter_context(started(backend)))


@pytest.fixture
def shared_children(start_once, monkeypatch):
    """In this process, one child serves each back end. To import a back end takes longer than most tests."""
    started = "lowering.targets.backends.session.started"
    monkeypatch.setattr(started, lambda backend: contextlib.nullcontext(start_once(backend)))


@pytest.fixture(scope="session")
def smollm2():
    """The tokens of a sentence, and the eager model's logits."""
    import torch
    import transformers

    from fixtures.pretrained import TEXT, Logits

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        return ids, Logits(name).eval()(ids)
