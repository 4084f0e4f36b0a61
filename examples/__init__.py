"""Each example runs as `python -m examples.NAME`, and `--help` lists its flags."""
