"""Chooses the files of a folder that `submit` ships."""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from kubetrain.client.ignore_rules import IgnoreRules, verdict_of

IGNORE_FILE = ".kubetrainignore"

_CLUTTER_NAMES = """
    .git .hg .svn __pycache__/ *.pyc *.egg-info/ .*_cache/ .ipynb_checkpoints/ .tox/ .nox/ node_modules/ .idea/
    .vscode/ .DS_Store /runs/ /mlruns/ /lightning_logs/ /wandb/
"""
_SECRET_NAMES = """
    .env .env[-_.]* *.env !.env[-_.]example .envrc .netrc .pypirc .npmrc .pgpass .git-credentials .ssh/ .aws/ .azure/
    .kube/ .s3cfg .boto .passwd-s3fs rclone.conf .dockercfg .vault-token _netrc
    .docker/ .gnupg/ *.key *.p12 *.pfx kubeconfig *.kubeconfig credentials.json kaggle.json secrets.toml secrets.y*ml
    secrets.json *.tfstate
"""
# A private key, also inside JSON; a Kubernetes Secret; a kubeconfig's key.
_HOLDS_A_SECRET = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY-----(\s|\\[rn])+[\w+/:, -]{20}|^kind: Secret\s*$|^ +client-key-data: \S", re.M
)
# The last two in a List, in flow style or in JSON. In Python, the same text is code that handles one.
_HOLDS_A_NESTED_SECRET = re.compile(
    rb"""\bkind["']?\s*:\s*["']?Secret(List)?["']?\s*($|[,}#])|"client-key-data"\s*:\s*"\w""", re.M
)
_SNIFFED_BYTES = 2**21  # kubectl writes a Secret's kind after its data, which can take 1 MiB before base64.


class Folder:
    """Reads .gitignore files by itself, since the folder need not be a repository, nor git be installed."""

    def __init__(self, root: Path, left_out: Sequence[Path] = (), results: Sequence[Path] = ()) -> None:
        self._root = root.resolve()
        self._left_out = {path.resolve() for path in left_out}
        self._results = {path.resolve() for path in results}
        self._own = [IgnoreRules.read(self._root, self._root / IGNORE_FILE)]
        self._clutter = [IgnoreRules(self._root, _CLUTTER_NAMES.split())]
        self._secrets = [IgnoreRules(self._root, _SECRET_NAMES.split())]
        self._tracked = {each for name in self._git("ls-files", "-z") for each in (Path(name), *Path(name).parents)}
        self.withheld: dict[str, str] = {}
        """What a user may miss in the pods, with the reason. Complete once `files` has been read to its end."""

    def files(self) -> Iterator[tuple[str, Path]]:
        """Each file with its relative name, in a fixed order."""
        return self._walk(self._root, self._outer_rules(), is_ignored=False, above=())

    def _walk(
        self, folder: Path, rules: list[IgnoreRules], *, is_ignored: bool, above: tuple[Path, ...]
    ) -> Iterator[tuple[str, Path]]:
        rules, above = [*rules, IgnoreRules.read(folder, folder / ".gitignore")], (*above, folder.resolve())
        for path in sorted(folder.iterdir()):
            relative = path.relative_to(self._root)
            ignores = is_ignored or bool(verdict_of(rules, path))
            own = verdict_of(self._own, path)
            if own or path.name == IGNORE_FILE or Path(os.path.realpath(path)) in self._left_out:
                continue
            if own is None and ((ignores and relative not in self._tracked) or self._is_clutter(path)):
                continue
            if why := self._objection(path, above, is_wanted=own is False):
                self.withheld[relative.as_posix()] = why
            elif path.is_dir():
                yield from self._walk(path, rules, is_ignored=ignores and own is None, above=above)
            elif path.is_file():
                yield relative.as_posix(), path

    def _is_clutter(self, path: Path) -> bool:
        is_environment = path.is_dir() and any(os.path.lexists(path / mark) for mark in ("pyvenv.cfg", "conda-meta"))
        is_package = path.is_dir() and os.path.lexists(path / "__init__.py")  # The user's own `runs` or `wandb`.
        return is_environment or (not is_package and bool(verdict_of(self._clutter, path)))

    def _objection(self, path: Path, above: tuple[Path, ...], *, is_wanted: bool) -> str | None:
        target = Path(os.path.realpath(path))
        if not target.exists() or target in above:
            return "its link leads nowhere"
        if is_wanted:
            return None
        if target in self._results:
            return "it is the output of a run on this machine"
        if path.is_symlink() and not target.is_relative_to(self._root):
            return "it is a link to outside this folder"
        linked = [each for each in (target, *target.parents) if self._root in each.parents and path.is_symlink()]
        if any(verdict_of(self._secrets, each) for each in (path, *linked)) or _holds_a_secret(path):
            return "it may hold a secret"
        return None

    def _outer_rules(self) -> list[IgnoreRules]:
        """The rules of the repository around the folder, weakest first."""
        folders = (self._root, *self._root.parents)
        top = next((each for each in folders if os.path.lexists(each / ".git")), self._root)
        usual = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git/ignore")
        personal = next(iter(self._git("config", "-z", "--path", "core.excludesFile")), usual)
        return [
            *(IgnoreRules.read(top, file) for file in (Path(personal), top / ".git/info/exclude")),
            *(IgnoreRules.read(each, each / ".gitignore") for each in reversed(folders[1 : folders.index(top) + 1])),
        ]

    def _git(self, *arguments: str) -> list[str]:
        try:
            command = ["git", "-c", "core.fsmonitor=false", *arguments]
            printed = subprocess.run(command, cwd=self._root, capture_output=True).stdout
        except OSError:
            return []
        return [os.fsdecode(each) for each in printed.split(b"\0") if each]


def _holds_a_secret(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        text = file.read(_SNIFFED_BYTES)
    return bool(_HOLDS_A_SECRET.search(text) or (path.suffix != ".py" and _HOLDS_A_NESTED_SECRET.search(text)))
