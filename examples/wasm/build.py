"""Builds tools/text.wasm from text.wat."""

from pathlib import Path

from wasmtime import wat2wasm

here = Path(__file__).parent
(here / "tools" / "text.wasm").write_bytes(wat2wasm((here / "text.wat").read_text()))
