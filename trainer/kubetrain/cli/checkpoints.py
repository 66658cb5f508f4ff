"""`kubetrain checkpoints`"""

from kubetrain.api.errors import MisconfigurationException
from kubetrain.cli.table import print_table
from kubetrain.state.checkpoints import Checkpoints, frozen_stores_of
from kubetrain.state.manifest import Damaged
from kubetrain.state.storage import open_storage


def chosen_checkpoints(output: str, iteration: int | None) -> tuple[Checkpoints, list[int]]:
    checkpoints = Checkpoints(open_storage(output))
    present = checkpoints.iterations()
    if not present:
        raise MisconfigurationException(f"There are no checkpoints in {output}.")
    if iteration is not None and iteration not in present:
        raise MisconfigurationException(f"{output} has no checkpoint at iteration {iteration}. It has: {present}.")
    return checkpoints, present if iteration is None else [iteration]


def list_checkpoints(output: str, iteration: int | None, *, check: bool) -> int:
    checkpoints, iterations = chosen_checkpoints(output, iteration)
    rows, is_any_damaged = [("ITERATION", "SAVED", "SIZE", "STATE")], False
    verified: set[str] = set()
    for each in reversed(iterations):
        saved = size = ""
        try:
            state = "incomplete: no manifest"
            if manifest := checkpoints.at(each).manifest():
                saved, size = manifest.time, f"{manifest.size / 2**20:.1f} MiB"
                if check:
                    checkpoints.at(each).verify(manifest)
                    for name in frozen_stores_of(manifest) - verified:
                        checkpoints.frozen(name).verify(checkpoints.frozen_manifest(name))
                        verified.add(name)
                ending = "" if checkpoints.ending(each) is None else ", end of the run"
                state = ("good" if check else "complete") + ending
        except Damaged as damage:
            state, is_any_damaged = f"damaged: {damage}", True
        rows.append((str(each), saved, size, state))
    print_table(rows)
    return int(is_any_damaged)
