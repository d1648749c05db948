"""Run `lower-model` or a script as a process of its own, forked from one that has torch imported already."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["torch", "torch._dynamo", "torch._export.serde.serialize", "torch.export.pt2_archive"])


def _child(words, folder, environment, streams):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    for number, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY), number)
    if words[0] == "python":
        sys.argv = words[1:]
        sys.path.insert(0, os.path.dirname(os.path.abspath(words[1])))
        runpy.run_path(words[1], run_name="__main__")
        return
    from lower_model_cli.main import main

    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv = words
    main()


def run(words, cwd=".", env=None):
    """`words` is ["lower-model", ...] or ["python", "SCRIPT.py", ...]. `env` adds to the environment."""
    with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as err:
        environment = {key: value for key, value in os.environ.items() if key != "COLUMNS"} | (env or {})
        arguments = (list(map(str, words)), os.path.abspath(cwd), environment, [out.name, err.name])
        child = _SERVER.Process(target=_child, args=arguments)
        child.start()
        child.join()
        return CompletedProcess(words, child.exitcode, Path(out.name).read_text(), Path(err.name).read_text())


def command(*args, status=0, **options):
    """Like `tests.programs.command`, but forked even with `cwd` or `env`."""
    result = run(["lower-model", *args], **options)
    assert result.returncode == status, f"status {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result
