"""The APIs that the server speaks. Each is a thin translation, and knows no other."""

from relume.server.apis.anthropic.routes import ANTHROPIC
from relume.server.apis.ollama.routes import OLLAMA
from relume.server.apis.openai.routes import OPENAI
from relume.server.apis.responses.routes import RESPONSES
from relume.server.responses import Dialect

APIS = (OPENAI, RESPONSES, ANTHROPIC, OLLAMA)


def dialect_of(path: str) -> Dialect:
    """OpenAI's for a path that no API claims."""
    return next((api for api in APIS if path.startswith(api.paths)), OPENAI).dialect
