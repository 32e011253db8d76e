"""Tests the event lines that nodes and ranks send to the supervisor."""

import pytest

from workflow_lib.core.errors import ShardlineError
from workflow_lib.training import events


@pytest.mark.parametrize("character", ["a", "语", "\x01"], ids=["ASCII", "three bytes", "escaped"])
def test_a_long_message_is_cut_to_fit_one_atomic_write(tmp_path, monkeypatch, character):
    with (tmp_path / "output").open("wb") as output:
        monkeypatch.setattr(events, "_event_fd", output.fileno())
        events.send_failure("Rank 0", ShardlineError(character * 5000))
    line = (tmp_path / "output").read_bytes()
    assert len(line) <= 4096
    assert events.parse(line.decode())["message"].startswith(f"Rank 0: {character * 500}")
