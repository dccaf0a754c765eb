# The file's name is the server's id, so its tools are called hello__<tool>.
command: ${PYTHON}
args: ["${AGENT_DIR}/server.py"]
# auto, prompt or deny, for each call. Starting the server asks first either way, until you run `ferrule trust`.
approval_policy: auto
