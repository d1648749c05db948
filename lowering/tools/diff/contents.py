"""Whether two blobs hold the same bytes, read a chunk at a time."""

from __future__ import annotations

from collections.abc import Iterator

from lowering.archive.blobs import Blob


def same_bytes(first: Blob, second: Blob, spans: tuple[range, range] | None = None) -> bool:
    """Blobs that seem equal are read to their ends, so a damaged one raises. An equal CRC alone proves nothing."""
    spans = spans or (range(first.size), range(second.size))
    if len(spans[0]) != len(spans[1]):
        return False
    if first is second and spans[0] == spans[1]:
        return True
    ours, theirs = _pieces(first, spans[0]), _pieces(second, spans[1])
    pending = b""
    for piece in ours:
        while len(pending) < len(piece):
            pending += next(theirs)
        if not pending.startswith(piece):
            return False
        pending = pending[len(piece) :]
    return not any(theirs)


def _pieces(blob: Blob, span: range) -> Iterator[bytes]:
    done = 0
    for chunk in blob.chunks():
        yield bytes(chunk[max(span.start - done, 0) : max(span.stop - done, 0)])
        done += len(chunk)
