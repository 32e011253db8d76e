"""The optional packages."""


def missing_extra_message(package: str, extra: str) -> str:
    """pip finds the extra in the installed Shardline, whether that came from a clone, a wheel or a git URL."""
    return f"{package} is not installed. Run `pip install 'shardline[{extra}]'`"
