"""Hold an answer to one call of a tool with structural tags, and read the call with a parser."""

import argparse

import relume
from relume import StructuredOutputConfig as Structure

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-m", "--model", required=True, help="a GGUF file, a Hugging Face folder or a hub name")
arguments = parser.parse_args()

city, days = Structure.Regex('"[A-Z][a-z]{1,15}"'), Structure.JSONSchema({"enum": [1, 2, 3, 4, 5]})
forecast = Structure.Tag("[forecast(city=", city + Structure.ConstString(", days=") + days, ")]")
clock = Structure.Tag("[clock(city=", city, ")]")

chat = [
    {"role": "system", "content": "Answer with [forecast(city=..., days=...)] or with [clock(city=...)]."},
    {"role": "user", "content": "What is the forecast for Oslo for 3 days?"},
]
result = relume.LLMPipeline(arguments.model).generate(
    chat,
    structured_output_config=Structure(structural_tags_config=forecast | clock),
    parsers=[relume.Llama3PythonicToolParser()],
    max_new_tokens=100,
)
[call] = result.parsed[0]["tool_calls"]
print(call["name"], call["arguments"])
