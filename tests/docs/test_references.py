"""The links and the flags that the manual shows exist."""

import functools
import re

import pytest

from tests.docs.pages import FENCED, PAGES, ROOT, name_of
from tests.support.jobs import shardmill

COMMANDS = (
    *("convert", "watch", "inspect", "verify", "preprocess", "merge", "analyze", "serve"),
    *(f"jobs {verb}" for verb in ("list", "show", "wait", "cancel", "retry", "delete")),
    *("ds_to_universal", "zero_to_fp32"),
)
OF_OTHER_PROGRAMS = {"--save", "--load", "--finetune", "--data-path"}  # Megatron's
_FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
_CALL = re.compile(rf"\bshardmill ({'|'.join(COMMANDS)})\b([^\n]*?)(?= \| |$)", re.M)

each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\(([^)]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@each_page
def test_links_resolve(page):
    broken = [
        (file, anchor)
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in links(ROOT / "README.md")}


@functools.cache
def listed(command):
    return set(_FLAG.findall(shardmill(*command.split(), "--help").stdout))


def exists(command, flag):
    """Megatron's spellings are not listed, so `preprocess` is asked about the rest."""
    if flag in listed(command):
        return True
    return command == "preprocess" and shardmill(command, flag, "1", "--help").returncode == 0


def unknown_flags(text):
    """A call's flags must be its command's. A flag that stands alone must be some command's."""
    spans = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", FENCED.sub("", text))]
    code = [block.replace("\\\n", " ") for _, block in FENCED.findall(text)]
    unknown = {
        flag
        for command, rest in _CALL.findall("\n".join(code + spans))
        for flag in _FLAG.findall(rest)
        if not exists(command, flag)
    }
    alone = {flag for span in spans if span.startswith("--") for flag in _FLAG.findall(span)}
    return unknown | {
        flag
        for flag in alone - OF_OTHER_PROGRAMS
        if not any(flag in listed(command) for command in COMMANDS)
        and not exists("preprocess", flag)
    }


@each_page
def test_flags_exist(page):
    assert not unknown_flags(page.read_text())


def test_a_wrong_flag_is_noticed():
    text = "`--gone`, `--dp 2`\n```sh\nshardmill verify a \\\n  --bundle --json | jq --tab\n```"
    assert unknown_flags(text) == {"--gone", "--bundle"}
