"""Reads one raw file, outside any config."""

from workflow_lib.formats.base import FORMATS
from workflow_lib.formats.detection import guess_format
from workflow_lib.formats.split_reader import open_raw_source


def read_path(path, format=None, **options):
    """The contents, the errors, and the reader."""
    settings = FORMATS.parse({"format": format or guess_format(path), "splits": {"train": str(path)}, **options})
    reader, _ = open_raw_source(settings, path)
    contents = [record.content for record in reader.iter_records()]
    return (
        contents,
        [str(error).removeprefix(f"{path.parent}/") for error in reader.findings.with_severity("error")],
        reader,
    )


def read(folder, name, content, format=None, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_path(folder / name, format, **options)
