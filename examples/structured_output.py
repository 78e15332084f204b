"""Get an answer that is valid JSON by a schema. A Pydantic model can stand in for the dict."""

import argparse
import json

import relume

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-m", "--model", required=True, help="a GGUF file, a Hugging Face folder or a hub name")
arguments = parser.parse_args()

schema = {
    "type": "object",
    "properties": {"capital": {"type": "string", "maxLength": 20}, "in_europe": {"type": "boolean"}},
    "required": ["capital", "in_europe"],
    "additionalProperties": False,
}
answer = relume.LLMPipeline(arguments.model).generate(
    "What is the capital of France, and is it in Europe? Answer in JSON.",
    structured_output_config=relume.StructuredOutputConfig(json_schema=schema),
    max_new_tokens=500,
)
print(json.dumps(json.loads(str(answer)), indent=2))
