"""Turn inputs and a destination into jobs, and find all that is wrong with them before any work."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from lowering.driver import pipeline
from lowering.driver.job import Job
from lowering.errors import BadInput, suggestion
from lowering.passes import options, registry


def expand(sources: Sequence[Path]) -> list[Path]:
    """A folder stands for the `.pt2` files directly in it, by name, but for hidden ones."""
    found = []
    for source in sources:
        if not os.path.isdir(source):
            found.append(source)
            continue
        try:
            paths = [path for path in source.iterdir() if path.suffix.lower() == ".pt2" and path.name[0] != "."]
        except OSError as error:
            raise BadInput(f"{source}: {error.strerror}") from error
        if not (files := [path for path in paths if not os.path.isdir(path)]):
            raise BadInput(f"{source} is a folder with no .pt2 file")
        found += sorted(files)
    return found


def into_folder(template: Job, sources: Sequence[Path], folder: Path | None) -> list[Job]:
    """A job for each input. An output keeps its input's name; one that is a folder drops the extension."""

    def name_output(source: Path) -> str:
        if template.format:
            return source.stem + template.format.suffix
        return source.stem if template.writes_folder else source.name

    return [replace(template, source=source, destination=folder and folder / name_output(source)) for source in sources]


def settings_files(job: Job) -> list[Path]:
    """What a job reads besides its input."""
    files = [file for step in job.passes for file in options.files_of(step)]
    files += job.target.files if job.target else ()
    return files + ([job.inputs] if job.verify and job.inputs else [])


def check(jobs: Sequence[Job], reads: Sequence[Path], writes: Sequence[Path]) -> None:
    """The jobs differ only in their paths. `reads` and `writes` are the run's other files: recipe, reports."""
    first = jobs[0]
    pipeline.check_order(first.passes)
    _check_dumps(first)
    _check_backend(first)
    for file in settings_files(first):
        if not os.path.exists(file):
            raise BadInput(f"{file}: No such file or directory")
    _check_clashes(jobs, [*reads, *settings_files(first)], writes)
    for path in writes:
        _check_writable(path, as_folder=False)
    if first.destination and not first.dry_run:
        # In a batch, an output that cannot be written costs only its own input.
        is_single = len(jobs) == 1
        place = first.destination if is_single else first.destination.parent
        _check_writable(
            place, as_folder=first.is_output_folder or not is_single, folder_hint="--out-dir takes a folder"
        )
        for path in (*first.dumps, *first.companions) if is_single else ():
            _check_writable(path, as_folder=False)
        if is_single and first.format:
            first.format.check_replaceable(first.destination)


def check_output(path: Path, reads: Iterable[Path]) -> None:
    """For a command that writes one file."""
    _check_writable(path, as_folder=False)
    if _resolve(path) in map(_resolve, reads):
        raise BadInput(f"will not replace {path}: this command reads it")


def _check_backend(job: Job) -> None:
    if job.format and job.target and job.target.backend != job.format.name:
        backend = job.format
        hint = f'leave the target out, or write a .pt2; a target of your own may say extends = "{backend.name}"'
        raise BadInput(f"a {backend.suffix} file is for {backend.name}, and the target is {job.target.name}", hint=hint)
    if job.format and job.writes_folder:
        hint = f"write the folder with --target {job.format.name}, and then convert its programs"
        raise BadInput(f"{job.passes[-1].name} writes a folder of programs, not a {job.format.suffix} file", hint=hint)
    if job.backend:
        job.backend.check_installed()


def _check_dumps(job: Job) -> None:
    passes = {step.name: step for step in job.passes}
    possible = [*passes, *registry.names()] if job.target else list(passes)  # a target chooses as the run goes
    for name in job.dump_after:
        if name not in possible:
            hint = suggestion(name, possible) or f"this run has {', '.join(passes) or 'no pass'}"
            raise BadInput(f"--dump-after: {name} is not among the passes", hint=hint)
        if name in passes and passes[name].writes_folder:
            raise BadInput(f"--dump-after: what {name} gives is the output itself")


def _resolve(path: Path) -> str:
    real = os.path.realpath(path)
    return real.casefold() if sys.platform == "darwin" else real


def _check_clashes(jobs: Sequence[Job], reads: Iterable[Path], writes: Iterable[Path]) -> None:
    """No path is written twice, and nothing that the run reads is replaced, but an input by its own output."""
    outputs: dict[str, Job] = {}
    for job in jobs:
        if job.destination and (other := outputs.setdefault(_resolve(job.destination), job)) is not job:
            hint = "rename one, or lower them in separate runs"
            raise BadInput(f"{other.source} and {job.source} would both be written to {job.destination}", hint=hint)
    settings = set(map(_resolve, reads))
    needed = settings | {_resolve(job.source) for job in jobs}
    for key, job in outputs.items():
        if key in settings or (key in needed and key != _resolve(job.source)):
            raise BadInput(f"will not replace {job.destination}: this run reads it")
    taken = set(outputs)
    for path in (*writes, *(path for job in jobs for path in (*job.dumps, *job.companions))):
        if (key := _resolve(path)) in needed:
            raise BadInput(f"will not replace {path}: this run reads it")
        if key in taken:
            raise BadInput(f"{path} would be written twice")
        if (job_above := outputs.get(os.path.dirname(key))) and job_above.writes_folder:
            raise BadInput(f"cannot write {path}: {job_above.destination} holds only programs and their manifest")
        if any(job.format and key.startswith(output + os.sep) for output, job in outputs.items()):
            raise BadInput(f"cannot write {path}: it lies inside an output")
        taken.add(key)


def _check_writable(path: Path, *, as_folder: bool, folder_hint: str = "") -> None:
    real = Path(os.path.realpath(path))
    try:
        real.stat()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):  # a name that is too long, or a loop of links
            raise BadInput(f"cannot write {path}: {error.strerror}") from error
    if os.path.exists(real) and not (real.is_dir() if as_folder else real.is_file()):
        kind = "not a folder" if as_folder else "a folder" if real.is_dir() else "not a regular file"
        raise BadInput(f"cannot write {path}: it is {kind}", hint=folder_hint if real.is_dir() else "")
    parent = next(filter(os.path.exists, (real, *real.parents) if as_folder else real.parents))
    if not parent.is_dir():
        raise BadInput(f"cannot write {path}: {parent} is not a folder")
    if not os.access(parent, os.W_OK | os.X_OK):
        raise BadInput(f"cannot write {path}: Permission denied")
