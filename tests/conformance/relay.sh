#!/usr/bin/env bash
# The suite's client command: hands one scenario to driver.py, and waits until it has been played.
exec 3<>"/dev/tcp/127.0.0.1/$DRIVER_PORT"
printf '%s\n' "$1" "$MCP_CONFORMANCE_SCENARIO" "${MCP_CONFORMANCE_CONTEXT:-}" >&3
cat <&3
