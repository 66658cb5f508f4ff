"""Prints what one image needs, from the pyproject.toml beside this file. The Dockerfile copies both into one folder."""

import re
import sys
from pathlib import Path

import tomllib

OPERATOR_ONLY = {"aiohttp", "kopf", "kubernetes", "pysocks"}
IN_BOTH = {"prometheus-client", "pyyaml"}
SPARES = {"cloudpickle", "fsspec", "prometheus-client", "safetensors", "tqdm"}  # Pure Python or abi3.

project = tomllib.loads(Path(__file__).with_name("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in project["dependencies"] + extras["examples"] + extras["finetune"] + extras["s3"]:
    name = re.split(r"[^\w.-]", requirement)[0].lower()
    wanted = {
        "operator": name in IN_BOTH | OPERATOR_ONLY,
        "runtime": name in SPARES,
        "s3": requirement in extras["s3"],
        "trainer": name not in OPERATOR_ONLY,
    }
    if wanted[sys.argv[1]]:
        print(requirement)
