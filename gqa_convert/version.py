"""The version of this package, and those of the libraries that it runs on."""

lazy from importlib.metadata import version  # too slow an import for `--help`

__version__ = "0.2.0"


def versions(*libraries: str) -> dict[str, str]:
    # A checkout may run without being installed, or beside another version that is.
    return {"gqa-convert": __version__} | {name: version(name) for name in libraries}
