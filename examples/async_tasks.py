"""Answer several questions at once with asyncio, then stream one more for at most two seconds."""

import argparse
import asyncio

import relume

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-m", "--model", required=True, help="a GGUF file, a Hugging Face folder or a hub name")
parser.add_argument("-n", "--max-new-tokens", type=int, default=100)
arguments = parser.parse_args()


async def main(pipe: relume.LLMPipeline) -> None:
    async def ask(question: str) -> None:
        print(question, await pipe.agenerate(question, max_new_tokens=arguments.max_new_tokens))

    async with asyncio.TaskGroup() as tasks:  # they share each step of the model
        for country in ("France", "Japan", "Peru"):
            tasks.create_task(ask(f"What is the capital of {country}?"))

    try:
        async with asyncio.timeout(2):
            async for piece in pipe.astream("Tell a long story.", max_new_tokens=arguments.max_new_tokens):
                print(piece, end="", flush=True)
        print()
    except TimeoutError:
        print(" [out of time]")


with relume.LLMPipeline(arguments.model) as pipeline:
    asyncio.run(main(pipeline))
