"""Brings a job's `source` into the working folder, where it is writable: its ConfigMap, archive or checkout.

Git's credentials are in no argument and no URL, and are gone when this ends.
"""

import base64
import gzip
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tarfile
import tempfile
import zlib
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.parse import quote, urlsplit

from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.folders import CLAIMS_FOLDER
from kubetrain.api.location import is_in_object_store, resolve
from kubetrain.api.names import SOURCE_ARCHIVE
from kubetrain.api.spec.workload import MAX_SOURCE_BYTES, Git, StoredArchive
from kubetrain.boot.refusal import Setback, without_credentials

_KEYS = ("username", "password", "token", "ssh-privatekey", "known_hosts", "ca.crt")
_NO_ACCESS = re.compile(r"could not read Username|Authentication failed|Permission denied|returned error: 40[13]")
_BAD_ARCHIVE = (tarfile.TarError, EOFError, zlib.error, NotADirectoryError, IsADirectoryError, FileExistsError)
_MAX_TAR_BYTES = 2 * MAX_SOURCE_BYTES  # With room for the headers.


def check_out(source: Git, pinned: str | None, secret_folder: Path, work: Path) -> str:
    """Returns the commit."""
    secret = {key: (secret_folder / key).read_text() for key in _KEYS if (secret_folder / key).is_file()}
    wanted = pinned or source.ref or "HEAD"
    with tempfile.TemporaryDirectory() as private:
        variables, hidden = _access(source, secret, Path(private))

        def git(*arguments: str) -> str:
            done = subprocess.run(
                ["git", *arguments], cwd=work, env=variables, stdin=subprocess.DEVNULL, capture_output=True
            )
            if done.returncode:
                said = without_credentials(done.stderr.decode(errors="replace"), hidden).strip()[-1000:]
                advice = "Check the Secret" if source.secret_name else "For a private repository, name a Secret"
                advice = f"\n{advice} in source.git.secretName." if _NO_ACCESS.search(said) else ""
                raise Setback(f"cannot check out {wanted} of {source.url}: {said}{advice}")
            return done.stdout.decode().strip()

        git("init", "--quiet")
        git("config", "remote.origin.url", source.url)
        try:
            git("fetch", "--quiet", "--depth=1", "origin", wanted)
            found = "FETCH_HEAD"
        except Setback:
            if not re.fullmatch("[0-9a-f]{7,64}", wanted):
                raise
            # Not every server hands out a commit by its hash.
            git("fetch", "--quiet", "--tags", "origin", "+refs/heads/*:refs/remotes/origin/*")
            found = f"{wanted}^{{commit}}"
        git("checkout", "--quiet", "--force", "--detach", found)
        if (work / ".gitmodules").exists():
            git("submodule", "--quiet", "update", "--init", "--recursive")
        commit = git("rev-parse", "HEAD")
    print(f"kubetrain: checked out {commit} of {source.url}")
    return commit


def _access(source: Git, secret: dict[str, str], private: Path) -> tuple[dict[str, str], list[str]]:
    """The variables that let git in, and the texts that must not be shown."""
    settings = {"safe.directory": "*"}  # The folder is the kubelet's, and so root's.
    variables = {"GIT_TERMINAL_PROMPT": "0", "GIT_ALLOW_PROTOCOL": "http:https:ssh:git", "LC_ALL": "C"}
    hidden = []

    def keep(name: str, text: str) -> str:
        (private / name).touch(0o600)
        (private / name).write_text(text.strip() + "\n")  # ssh takes no key without the last newline.
        return str(private / name)

    if "ca.crt" in secret:
        variables["GIT_SSL_CAINFO"] = keep("ca.crt", secret["ca.crt"])
    if not source.url.startswith(("http://", "https://", "git://")):
        _require(source, secret, "ssh-privatekey", "known_hosts")
        key, hosts = keep("key", secret["ssh-privatekey"]), keep("known_hosts", secret["known_hosts"])
        options = ("BatchMode=yes", "IdentitiesOnly=yes", "StrictHostKeyChecking=yes", f"UserKnownHostsFile={hosts}")
        variables["GIT_SSH_COMMAND"] = shlex.join(["ssh", "-i", key, *(f"-o{option}" for option in options)])
    elif source.secret_name and (secret.keys() != {"ca.crt"}):
        _require(source, secret, "token" if "token" in secret else "password")
        user, password = secret.get("username", "git").strip(), (secret.get("token") or secret["password"]).strip()
        hidden = [password, quote(password, safe=""), base64.b64encode(f"{user}:{password}".encode()).decode()]
        url = urlsplit(source.url)
        # Git's own store gives it to this host alone, and not to one that a redirect or a submodule names.
        store = keep("store", f"{url.scheme}://{quote(user, safe='')}:{hidden[1]}@{url.netloc}")
        settings["credential.helper"] = f"store --file={shlex.quote(store)}"
    # In a file, as git reads safe.directory from nowhere else.
    lines = (f'[{key.partition(".")[0]}]\n{key.partition(".")[2]} = "{value}"' for key, value in settings.items())
    variables["GIT_CONFIG_GLOBAL"] = keep("config", "\n".join(lines))
    return {**os.environ, **variables}, hidden


def _require(source: Git, secret: dict[str, str], *keys: str) -> None:
    if missing := [key for key in keys if not secret.get(key, "").strip()]:
        lack = f"the Secret {source.secret_name} lacks" if source.secret_name else "source.git.secretName must give"
        raise Setback(f"cannot check out {source.url}: {lack} the key {' and '.join(missing)}.")


def copy_config_map(mounted: Path, work: Path) -> None:
    if (mounted / SOURCE_ARCHIVE).is_file():
        try:
            with tarfile.open(mounted / SOURCE_ARCHIVE, "r:gz") as members:
                _unpack(members, work)
        except _BAD_ARCHIVE as error:
            raise MisconfigurationException(f"spec.source: cannot unpack {SOURCE_ARCHIVE}: {error}.") from None
    for file in mounted.iterdir():
        if file.is_file() and file.name != SOURCE_ARCHIVE:
            shutil.copy(file, work)


def fetch_archive(source: StoredArchive, work: Path, claims: str = CLAIMS_FOLDER) -> None:
    """The checksum is that of a copy in this pod, so what is unpacked is what was checked."""
    with tempfile.TemporaryFile(dir=work) as copy:
        try:
            with _open(source.location, claims) as stored:
                checksum = _decompress(stored, copy)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            checksum = None
        except Exception as error:  # Each store's client has errors of its own.
            advice = " Submit the job again to restore it." if isinstance(error, FileNotFoundError) else ""
            said = without_credentials(f"{type(error).__name__}: {error}", ())
            raise Setback(f"cannot fetch the code from {source.location}: {said}.{advice}") from None
        if checksum != source.sha256:
            raise MisconfigurationException(
                f"spec.source.archive: {source.location} does not have the checksum {source.sha256}, so it was "
                "damaged or replaced. Submit the job again to restore it."
            )
        copy.seek(0)
        try:
            with tarfile.open(fileobj=copy, mode="r:") as members:
                _unpack(members, work)
        except _BAD_ARCHIVE as error:
            raise MisconfigurationException(f"spec.source.archive: cannot unpack {source.location}: {error}.") from None


def _open(location: str, claims: str) -> IO[bytes]:
    if not is_in_object_store(location):
        return Path(resolve(location, claims)).open("rb")
    import fsspec

    file: IO[bytes] = fsspec.filesystem(location.partition("://")[0]).open(location, "rb")
    return file


def _decompress(stored: IO[bytes], copy: IO[bytes]) -> str:
    """Returns the checksum. It stops at a size that `submit` never sends, before the node's disk is full."""
    checksum = hashlib.sha256()
    with gzip.GzipFile(fileobj=stored, mode="rb") as plain:
        while copy.tell() <= _MAX_TAR_BYTES and (chunk := plain.read(2**20)):
            checksum.update(chunk)
            copy.write(chunk)
    return checksum.hexdigest()


def _unpack(members: tarfile.TarFile, work: Path) -> None:
    """Only files and folders, and only below `work`. Python 3.10's `extractall` would take anything."""
    for member in members:
        name = PurePosixPath(member.name)
        if name.is_absolute() or ".." in name.parts:
            raise tarfile.TarError(f"{member.name!r} is outside the working folder")
        if member.isdir():
            (work / name).mkdir(parents=True, exist_ok=True)
        elif member.isfile() and (content := members.extractfile(member)):
            (work / name).parent.mkdir(parents=True, exist_ok=True)
            with (work / name).open("wb") as file:
                shutil.copyfileobj(content, file)
            (work / name).chmod(0o755 if member.mode & 0o100 else 0o644)
        else:
            raise tarfile.TarError(f"{member.name!r} is a link or a device. Pack the file itself")
