"""WASM components as tools. `tool` and `pool` run in the host; `worker`, `values` and `network` in a worker."""
