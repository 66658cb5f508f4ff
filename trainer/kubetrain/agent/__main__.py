"""`python3 -m kubetrain.agent FOLDER`, where FOLDER holds the assignment and the membership."""

import sys
from pathlib import Path

from kubetrain.agent.agent import Agent

sys.exit(Agent(Path(sys.argv[1])).run())
