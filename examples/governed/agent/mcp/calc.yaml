# The file's name is the server's id, so its tools are calc__add, calc__multiply and calc__divide.
transport: stdio
command: ${PYTHON}
args:
  - ${AGENT_DIR}/../calc/server.py
risk: low
approval_policy: prompt
timeout_seconds: 10
