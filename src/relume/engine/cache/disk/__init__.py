"""The prompt cache: blocks of long prompts on disk, which outlast the process. `prompt_cache.py` is the way in."""
