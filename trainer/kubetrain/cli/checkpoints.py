"""`kubetrain checkpoints`"""

import sys

from kubetrain.api.errors import MisconfigurationException
from kubetrain.cli.table import print_table
from kubetrain.state import tree
from kubetrain.state.checkpoints import Checkpoints
from kubetrain.state.manifest import Damaged
from kubetrain.state.model_file import folder_and_name, write_split_model
from kubetrain.state.storage import open_storage
from kubetrain.state.tensor_forms import cannot_cut_anew


def _chosen(output: str, iteration: int | None) -> tuple[Checkpoints, list[int]]:
    checkpoints = Checkpoints(open_storage(output))
    present = checkpoints.iterations()
    if not present:
        raise MisconfigurationException(f"There are no checkpoints in {output}.")
    if iteration is not None and iteration not in present:
        raise MisconfigurationException(f"{output} has no checkpoint at iteration {iteration}. It has: {present}.")
    return checkpoints, present if iteration is None else [iteration]


def list_checkpoints(output: str, iteration: int | None, *, check: bool) -> int:
    checkpoints, iterations = _chosen(output, iteration)
    rows, is_any_damaged = [("ITERATION", "SAVED", "SIZE", "STATE")], False
    for each in reversed(iterations):
        saved = size = ""
        try:
            state = "incomplete: no manifest"
            if manifest := checkpoints.at(each).manifest():
                saved, size = manifest.time, f"{manifest.size / 2**20:.1f} MiB"
                if check:
                    checkpoints.at(each).verify(manifest)
                ending = "" if checkpoints.ending(each) is None else ", end of the run"
                state = ("good" if check else "complete") + ending
        except Damaged as damage:
            state, is_any_damaged = f"damaged: {damage}", True
        rows.append((str(each), saved, size, state))
    print_table(rows)
    return int(is_any_damaged)


def export_checkpoint(output: str, iteration: int | None, file: str) -> int:
    checkpoints, iterations = _chosen(output, iteration)
    for each in iterations:
        try:
            if manifest := checkpoints.at(each).manifest():
                model = [manifest.state["weights"], manifest.state.get("versions")]
                if in_shards := next((node["$shards"] for node in tree.nodes_in(model) if "$shards" in node), None):
                    raise cannot_cut_anew(in_shards["value"], in_shards["count"])
                tensors = checkpoints.at(each).read_whole(manifest, {one.key for one in tree.references(model)})
                folder, file_name = folder_and_name(file)
                write_split_model(open_storage(folder), manifest.state, tensors, file_name)
                print(f"Wrote the weights of iteration {each} to {file}.")
                return 0
        except Damaged as damage:
            print(f"The checkpoint at iteration {each} is damaged: {damage}.", file=sys.stderr)
    print(f"There is no good checkpoint to export in {output}.", file=sys.stderr)
    return 1
