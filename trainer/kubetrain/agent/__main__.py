"""`python3 -m kubetrain.agent FOLDER`, where FOLDER holds the assignment and the membership."""

import sys
from pathlib import Path

from kubetrain.agent.agent import Agent
from kubetrain.api.assignment import read_assignment
from kubetrain.api.printing import drop_what_cannot_be_printed

drop_what_cannot_be_printed()
folder = Path(sys.argv[1])
sys.exit(Agent(folder, read_assignment(folder)).run())
