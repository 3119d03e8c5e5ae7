"""From IDAT files to betas and quality control. Start at `pipeline.py`."""
