"""Results kept in .cache/survey/, each in a file named by all that it depends on. Processes can share the folder."""

import hashlib
import json
import os
from pathlib import Path

FOLDER = Path(os.environ.get("LOWER_MODEL_SURVEY", Path(__file__).parent.parent / ".cache" / "survey"))


def digest(*parts):
    """Of texts, and of the contents of paths."""
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(part.read_bytes() if isinstance(part, Path) else part.encode()).digest())
    return total.hexdigest()[:24]


def draft_of(path):
    """A name beside `path` that is this process's alone, to be renamed to `path` when it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{os.getpid()}.{path.name}")


def _file(key):
    return FOLDER / "results" / f"{key}.json"


def read(key):
    return json.loads(_file(key).read_text()) if _file(key).exists() else None


def write(key, result):
    draft = draft_of(_file(key))
    draft.write_text(json.dumps(result))
    draft.replace(_file(key))
