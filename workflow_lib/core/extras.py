"""Tells the user how to install an optional dependency."""

import re
import shlex
from importlib import metadata


def missing_extra_message(package: str, extra: str) -> str:
    """Returns a message that `package` is missing, with the pip command for the packages of Shardline's `extra`.

    The command does not name `shardline[extra]`, since Shardline is on no package index. In a checkout that was never
    installed, there is no metadata to read, and the command installs the extra from the checkout.
    """
    lines = (line for installed in metadata.distributions(name="shardline") for line in installed.requires or ())
    wanted = [line for line in lines if re.search(f"extra == .{extra}.$", line)] or [f".[{extra}]"]
    bounds = (
        re.sub(r"(<[\w.]+),(>=[\w.]+)", r"\2,\1", line.partition(";")[0].strip()) for line in wanted
    )  # the lower first
    return f"{package} is not installed. Run `pip install {shlex.join(dict.fromkeys(bounds))}`"
