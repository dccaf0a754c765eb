"""Lets the pytest-benchmark cases import the modules beside them, as the scripts do."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
