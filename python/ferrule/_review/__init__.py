"""Git revisions of an agent. The layers below are handed only a folder, and what it stands for."""
