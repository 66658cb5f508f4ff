"""Prints what one image needs, from the pyproject.toml beside this file. The Dockerfile copies both into one folder."""

import re
import sys
from pathlib import Path

import tomllib

OPERATOR_ONLY = {"aiohttp", "kopf", "kubernetes"}
IN_BOTH = {"prometheus-client", "pyyaml"}

project = tomllib.loads(Path(__file__).with_name("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in project["dependencies"] + extras["examples"] + extras["s3"]:
    name = re.split(r"[^\w.-]", requirement)[0].lower()
    if name in IN_BOTH or (name in OPERATOR_ONLY) == (sys.argv[1] == "operator"):
        print(requirement)
