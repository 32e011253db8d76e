"""Turns batches of plain text into a shard's bytes and back, with Arrow and NumPy.

The bytes are those that tars.py writes for the same records one by one: a header, the record's canonical JSON, and
zeros up to the next block.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tarfile import BLOCKSIZE, RECORDSIZE

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from workflow_lib.core.arrays import Array
from workflow_lib.core.arrow import STRING, get_bytes, join_strings, parse_json_objects
from workflow_lib.core.content import PlainText
from workflow_lib.core.records import KEY_DIGITS
from workflow_lib.core.text_batch import TextBatch
from workflow_lib.shards.tar_headers import build_end, build_headers, parse_headers

BATCH_BYTES = 4_000_000
"""A batch that is read ends with the first record that passes this many bytes of the shard."""
_SUFFIX = ".json"
_MEMBER_NAME = r"^(?:[^.]*-)?(?P<number>\d+)\.json$"
_SOURCE = pa.struct({"file": pa.int64(), "line": pa.int64()})
_STORED_FIELDS = pa.schema({"document": STRING, "kind": STRING, "source": _SOURCE, "text": STRING})


def format_members(batch: TextBatch, key_prefix: str) -> tuple[Array, Array]:
    """Returns the bytes of the batch's members in a tar, and how many of them each record takes."""
    numbers, files, lines = (pa.array(column).cast(STRING) for column in batch.origins.T)
    document = join_strings('"document":"', _escape(batch.documents), '",').fill_null("")
    source = ('"source":{"file":', files, ',"line":', lines, "},")
    payloads = join_strings(
        "{", document, f'"kind":"{PlainText.kind}",', *source, '"text":"', _escape(batch.texts), '"}'
    )
    sizes = pc.binary_length(payloads).to_numpy()
    names = join_strings(key_prefix, pc.ascii_lpad(numbers, KEY_DIGITS, "0"), _SUFFIX)
    headers = build_headers(np.array(names.to_pylist(), dtype=bytes), sizes)
    header_strings = _split_bytes(headers, np.arange(len(batch) + 1) * BLOCKSIZE)
    padding = pc.binary_repeat(pa.scalar("\0", STRING), -sizes % BLOCKSIZE)
    members = join_strings(header_strings, payloads, padding)
    return get_bytes(members), pc.binary_length(members).to_numpy()


def read_text_batches(tar: Path, index: Path) -> Iterator[TextBatch]:
    """Yields a shard's records, for as long as they are valid plain text and the tar and its index are intact.

    The caller reads the rest, if there is any, record by record. That also says what is wrong with it.
    """
    with suppress(OSError, ValueError, EOFError, pa.ArrowException), tar.open("rb") as file:
        starts, first, last_number = np.load(index), 0, -1
        while first < len(starts) and starts[first] == file.tell():
            stop = max(first + 1, int(starts.searchsorted(starts[first] + BATCH_BYTES)))
            is_last = stop == len(starts)
            data = np.frombuffer(file.read(-1 if is_last else starts[stop] - starts[first]), np.uint8)
            batch, end = _parse_members(data, starts[first:stop] - starts[first])
            ending = build_end(int(starts[first]) + end) if is_last else b""
            is_ascending = (np.diff(batch.origins[:, 0], prepend=last_number) > 0).all()
            if data[end : end + 2 * RECORDSIZE].tobytes() != ending or not is_ascending:
                return
            yield batch
            first, last_number = stop, batch.origins[-1, 0]


def concat_batches(batches: Sequence[TextBatch]) -> TextBatch:
    """Joins one or more batches."""
    texts, documents = (pa.concat_arrays([getattr(each, name) for each in batches]) for name in ("texts", "documents"))
    return TextBatch(np.concatenate([each.origins for each in batches]), texts, documents)


def _parse_members(data: Array, starts: Array) -> tuple[TextBatch, int]:
    """Returns the records whose headers begin at `starts`, and where the last ends. Raises ValueError at any doubt."""
    blocks = data.reshape(-1, BLOCKSIZE)
    names, sizes = parse_headers(headers := blocks.take(starts // BLOCKSIZE, axis=0, mode="clip"))
    ends = starts + BLOCKSIZE + sizes + -sizes % BLOCKSIZE
    is_intact = np.array_equal(headers, build_headers(names, sizes)) and np.array_equal(ends[:-1], starts[1:])
    if not is_intact or ends[-1] > len(data):
        raise ValueError("the members are not where the index says")
    bounds = np.column_stack([starts + BLOCKSIZE, starts + BLOCKSIZE + sizes]).ravel()
    fields = parse_json_objects(_split_bytes(data, bounds)[::2], _STORED_FIELDS, allows_others=False)
    numbers = pc.extract_regex(pa.array(names).cast(STRING), _MEMBER_NAME)
    columns = [pc.struct_field(numbers, "number").cast(pa.int64()), *fields["source"].flatten()]
    is_text = pc.and_(pc.equal(fields["kind"], PlainText.kind), pc.not_equal(fields["text"], ""))
    if is_text.true_count < len(starts) or any(column.null_count for column in columns):
        raise ValueError("a record is not valid plain text")
    return TextBatch(np.column_stack(columns), fields["text"], fields["document"]), int(ends[-1])


def _split_bytes(data: Array, bounds: Array) -> pa.Array:
    """Returns the strings between consecutive bounds, without copying or checking them."""
    return pa.Array.from_buffers(STRING, len(bounds) - 1, [None, pa.py_buffer(bounds), pa.py_buffer(data)])


def _escape(texts: pa.Array) -> pa.Array:
    """Escapes the texts as `json.dumps` does with `ensure_ascii=False`, and adds no quotes."""
    data = get_bytes(texts)
    controls = map(chr, np.flatnonzero(np.bincount(data[data < ord(" ")])))
    for character in ("\\", '"', *controls):
        texts = pc.replace_substring(texts, character, json.dumps(character)[1:-1])
    return texts
