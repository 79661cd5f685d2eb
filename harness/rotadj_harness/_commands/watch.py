"""`rotadj check --watch`: waiting for a save."""

import time
from collections.abc import Iterable
from pathlib import Path

POLL_SECONDS = 0.03


def states(paths: Iterable[Path]) -> dict[Path, bytes | None]:
    """What each file holds. Its time would miss a save that follows another at once."""
    found: dict[Path, bytes | None] = {}
    for path in paths:
        try:
            found[path] = path.read_bytes()
        except OSError:
            found[path] = None
    return found


def wait_for_a_save(known: dict[Path, bytes | None]) -> None:
    """An editor may remove a file, or empty it, before it writes. So a change must stay."""
    before = known
    while (now := states(known)) == known or now != before:
        before = now
        time.sleep(POLL_SECONDS)
