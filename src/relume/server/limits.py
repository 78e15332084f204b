"""The most that one request may bring."""

BODY_BYTES = 32 * 2**20
TEXT_CHARACTERS = 2**21  # of all prompts or messages: about half a million tokens
MESSAGES = 4096
SAMPLES = 128  # `n`
SEQUENCES = 256  # `n` times the number of prompts
TOP_LOGPROBS = 20
STOP_STRINGS = 64
STOP_CHARACTERS = 256  # of each
TOOLS = 128
SCHEMA_CHARACTERS = 2**18  # of the response format, and of all tools together
PICTURES = 16
