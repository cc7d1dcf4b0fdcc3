"""Rewrites the generated parts of the docs from the package's own records."""

import re
from dataclasses import MISSING
from pathlib import Path

import gqa_convert
from gqa_convert.api import COMMANDS
from gqa_convert.validation import choices, flag

DOCS = Path(__file__).parents[1] / "docs"


def families():
    rows = [" | ".join(vars(one).values()) for one in gqa_convert.list_families().families]
    header = "| Type | Output type | KV heads | llama.cpp | Wider heads |\n"
    header += "|---" * 5 + "|\n"
    return header + "".join(f"| {row} |\n" for row in rows)


def option(item):
    text = item.metadata["help"]
    if choices(item):
        text += f" One of {', '.join(choices(item))}."
    default = (
        "required"
        if item.default is MISSING
        else ""
        if item.default is False or item.default in (None, ())
        else ",".join(item.default)
        if isinstance(item.default, tuple) and choices(item)
        else item.default
    )
    return f"| `{flag(item.name) if item.kw_only else item.name.upper()}` | {default} | {text} |\n"


def reference():
    sections = []
    for name, command in COMMANDS.items():
        rows = "".join(map(option, command.fields))
        table = f"\n| Argument | Default | Meaning |\n|---|---|---|\n{rows}" if rows else ""
        sections.append(f"## {name}\n\n{command.call.__doc__}\n{table}")
    return "\n".join(sections)


def updated_pages():
    for name, text in (("families.md", families()), ("reference.md", reference())):
        before, after = re.split(
            r"(?s)(?<=<!-- generated -->\n).*(?=<!-- end -->)", (DOCS / name).read_text("utf-8")
        )
        yield DOCS / name, before + text + after


if __name__ == "__main__":
    for path, page in updated_pages():
        path.write_text(page, "utf-8")
