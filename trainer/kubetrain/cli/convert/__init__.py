"""`kubetrain convert`: a Kubeflow PyTorchJob or TrainJob as a TrainingJob."""

import re
import sys
from pathlib import Path
from typing import Any

import yaml

from kubetrain.api.codec import decode
from kubetrain.api.errors import FieldError, MisconfigurationException
from kubetrain.api.names import API_VERSION, KIND
from kubetrain.api.spec import Spec
from kubetrain.cli.convert.fields import Fields, without_blanks, without_nulls
from kubetrain.cli.convert.pytorch_job import convert_pytorch_job
from kubetrain.cli.convert.train_job import convert_train_job
from kubetrain.cli.yaml_file import Document, read_documents

_CONVERTERS = {"PyTorchJob": convert_pytorch_job, "TrainJob": convert_train_job}
_SET_BY_THE_CLUSTER = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields")
_RESTRICTED = (
    "Pods run as user 65532 with a read-only root. If the image needs more, set securityContext in podTemplate."
)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        # Kubernetes would read a bare 2e-5, or a bare y, as something other than text.
        is_ambiguous = re.fullmatch(r"[-+.0-9][-+.0-9a-fA-F_xXoO]*|[yYnN]", text)
        return self.represent_scalar(
            "tag:yaml.org,2002:str", text, "|" if "\n" in text else '"' if is_ambiguous else None
        )


_Dumper.add_representer(str, _Dumper.represent_text)


def convert(file: Path) -> int:
    documents = [each for each in read_documents(file) if isinstance(each.value, dict)]
    jobs = [each for each in documents if str(each.value.get("kind")) in _CONVERTERS]
    if not jobs:
        kinds = ", ".join(str(each.value.get("kind")) for each in documents) or "nothing"
        raise MisconfigurationException(
            f"{file}: there is no PyTorchJob or TrainJob at the top, only: {kinds}. MPI jobs cannot be converted. "
            "If one is nested in another object, copy it to a file of its own, and fill in its placeholders."
        )
    converted = [_convert_job(each) if each in jobs else (each.value, []) for each in documents]
    for note in (note for _, notes in converted for note in notes):
        print(note, file=sys.stderr)
    values = [value for value, _ in converted]
    yaml.dump_all(values, sys.stdout, _Dumper, sort_keys=False, width=120, allow_unicode=True)
    return 0


def _convert_job(document: Document) -> tuple[dict[str, Any], list[str]]:
    notes: list[FieldError] = []
    try:
        job = Fields(without_nulls(document.value), (), notes)
        job.drop("apiVersion", "status")
        converter, metadata = _CONVERTERS[job.take("kind", str, "")], job.part("metadata")
        metadata.drop(*_SET_BY_THE_CLUSTER)
        kept = metadata.take_all(name=str, generateName=str, namespace=str, labels=dict, annotations=dict)
        kept.get("annotations", {}).pop("kubectl.kubernetes.io/last-applied-configuration", None)
        spec = without_blanks(converter(job.part("spec")), levels=3)
        job.note_the_rest()
        decode(Spec, spec, ("spec",))
    except FieldError as error:
        raise MisconfigurationException(f"{document.where(error.path)}: {error}") from None
    job_value = {"apiVersion": API_VERSION, "kind": KIND, "metadata": without_blanks(kept, levels=1), "spec": spec}
    return job_value, [*(f"{document.where(note.path)}: {note}" for note in notes), f"{document.file}: {_RESTRICTED}"]
