"""Fuzzing and conformance, which CI doesn't run. They need the `fuzz` extra.

python -m tests.fuzz.parsers TARGET -max_total_time=60   # atheris
python -m tests.fuzz.rest                                # schemathesis
python -m tests.fuzz.conformance                         # the MCP suite, through npx
"""
