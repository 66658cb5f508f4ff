"""The patterns of a .gitignore file.

As in git, a pattern speaks of one file or folder, and whoever walks the tree prunes it. (pathspec's patterns also
match all that is below a folder, which gives other answers where `!` is used.)
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_TOKEN = re.compile(r"(?<![^/])\*\*(?:/|$)|\*+|\?|\[[!^]?\]?[^]]*]|\\.|.")
_WILDCARDS = {"**/": "(?:.*/)?", "?": "[^/]"}


class IgnoreRules:
    def __init__(self, base: Path, lines: Iterable[str]) -> None:
        self._base = base
        self._patterns = [pattern for line in lines if (pattern := _compiled(line))]

    @staticmethod
    def read(base: Path, file: Path) -> "IgnoreRules":
        text = file.read_text(encoding="utf-8-sig", errors="surrogateescape") if file.is_file() else ""
        return IgnoreRules(base, text.split("\n"))

    def verdict(self, path: Path, is_folder: bool) -> bool | None:
        """True to leave the path out, False for a `!` pattern, None where no pattern speaks of it."""
        name = path.relative_to(self._base).as_posix() if self._patterns else ""
        for expression, ignores, only_folders in reversed(self._patterns):
            if (is_folder or not only_folders) and expression.fullmatch(name):
                return ignores
        return None


def verdict_of(rules: Sequence[IgnoreRules], path: Path) -> bool | None:
    """The last rules that speak of the path decide."""
    is_folder = path.is_dir()
    return next((found for each in reversed(rules) if (found := each.verdict(path, is_folder)) is not None), None)


def _compiled(line: str) -> tuple[re.Pattern[str], bool, bool] | None:
    line = re.sub(r"(?<!\\) +$", "", line)
    glob = line.removeprefix("!").removesuffix("/")
    if not glob or line.startswith("#"):
        return None
    anchored = glob.removeprefix("/") if "/" in glob else f"**/{glob}"
    expression = "".join(_translated(token) for token in _TOKEN.finditer(anchored))
    try:
        return re.compile(expression, re.DOTALL), not line.startswith("!"), line.endswith("/")
    except re.error:
        return None  # As git does with a pattern that makes no sense.


def _translated(token: re.Match[str]) -> str:
    text = token[0]
    if text == "**" and token.end() == len(token.string) and f"/{token.string}".endswith("/**"):
        return ".+"
    if text in _WILDCARDS:
        return _WILDCARDS[text]
    if text.startswith("*"):
        return "[^/]*"
    if text.startswith("[") and len(text) > 2:
        members = re.sub(r"[\[&~|]", r"\\\g<0>", text[1:-1])
        return f"(?!/)[{re.sub('^!', '^', members)}]"
    return re.escape(text[-1])
