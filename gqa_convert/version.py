"""The version of this package, and those of the libraries that it runs on."""

from functools import cache
lazy from importlib.metadata import version  # too slow an import for `--help`

__version__ = "0.2.0"


def versions(*libraries: str) -> dict[str, str]:
    # A checkout may run without being installed, or beside another version that is.
    return {"gqa-convert": __version__} | {name: _installed(name) for name in libraries}


@cache
def _installed(library: str) -> str:
    """Each lookup parses the library's whole description."""
    return version(library)
