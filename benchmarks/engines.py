"""Run one workload on one engine and print its figures as JSON: python engines.py ENGINE WORKLOAD MODEL

Every figure is a rate, so more is better. All engines get the same token ids, decode greedily and use every core.
"""

import base64
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

os.environ["CI"] = "true"  # otherwise importing OpenVINO may report its use to Intel

THREADS = len(os.sched_getaffinity(0))
CACHE_DIR = str(Path(tempfile.gettempdir(), "relume-race-cache"))
STEP_TOKENS = 512
QUESTION = "What is in this picture?"
rng = np.random.default_rng(0)


def random_tokens(count: int) -> list[int]:
    return rng.integers(100, 30_000, count).tolist()


class Pipeline:
    """Relume or OpenVINO GenAI, through the API that they share."""

    def __init__(self, engine: str, model: str, sequences: int, context: int, shared: list[int]) -> None:
        if engine == "relume":
            import relume as api

            self.tensor, properties = np.array, {"cache_dir": CACHE_DIR}
        else:
            import openvino
            import openvino_genai as api

            self.tensor, properties = lambda ids: openvino.Tensor(np.array(ids)), {}
        scheduler = api.SchedulerConfig()
        scheduler.max_num_batched_tokens = STEP_TOKENS
        scheduler.num_kv_blocks = sequences * context // 32 + 8
        scheduler.enable_prefix_caching = bool(shared)
        self.api, self.shared, self.requests = api, shared, 0
        self.pipeline = api.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)

    def run(self, prompts: list[list[int]], new_tokens: int) -> dict[str, float]:
        config = self.api.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        start, handles = time.perf_counter(), []
        for prompt in prompts:
            self.requests += 1
            handles.append(self.pipeline.add_request(self.requests, self.tensor([self.shared + prompt]), config))
        made, marks = [0] * len(prompts), []
        while self.pipeline.has_non_finished_requests():
            all_running = max(made) < new_tokens
            self.pipeline.step()
            for index, handle in enumerate(handles):
                while handle.can_read():
                    made[index] += sum(len(output.generated_ids) for output in handle.read().values())
            if all_running and min(made) > 0:
                marks.append((time.perf_counter(), sum(made)))
        if made != [new_tokens] * len(prompts):
            raise SystemExit(f"asked for {new_tokens} tokens a prompt, got {made}")
        (first, before), (last, after) = marks[0], marks[-1]
        return {"prompt": sum(map(len, prompts)) / (first - start), "decode": (after - before) / (last - first)}


class LlamaCpp:
    """llama.cpp through its C API, which adds next to nothing to the time of a step."""

    def __init__(self, engine: str, model: str, sequences: int, context: int, shared: list[int]) -> None:
        import llama_cpp as api

        api.llama_backend_init()
        weights = api.llama_model_load_from_file(model.encode(), api.llama_model_default_params())
        params = api.llama_context_default_params()
        params.n_seq_max = sequences + bool(shared)
        params.n_ctx, params.n_batch, params.n_ubatch = params.n_seq_max * context, STEP_TOKENS, STEP_TOKENS
        params.n_threads = params.n_threads_batch = THREADS
        params.flash_attn_type = int(engine.endswith("+flash"))
        self.api, self.shared, self.sequences = api, shared, sequences
        self.context = api.llama_init_from_model(weights, params)
        self.vocabulary = api.llama_model_get_vocab(weights)
        self.batch = api.llama_batch_init(STEP_TOKENS, 0, 1)
        self.decode([(sequences, position, token, False) for position, token in enumerate(shared)])

    def decode(self, rows: list[tuple[int, int, int, bool]]) -> list[int]:
        """Feed (sequence, position, token, wants logits) rows; return the best token of each row that wants one."""
        batch, best, size = self.batch, [], self.api.llama_vocab_n_tokens(self.vocabulary)
        for begin in range(0, len(rows), STEP_TOKENS):
            chunk = rows[begin : begin + STEP_TOKENS]
            batch.n_tokens = len(chunk)
            for i, row in enumerate(chunk):
                batch.seq_id[i][0], batch.pos[i], batch.token[i], batch.logits[i] = row
                batch.n_seq_id[i] = 1
            if self.api.llama_decode(self.context, batch):
                raise SystemExit("llama_decode failed")
            wanted = (self.api.llama_get_logits_ith(self.context, i) for i, row in enumerate(chunk) if row[3])
            best += [int(np.ctypeslib.as_array(logits, (size,)).argmax()) for logits in wanted]
        return best

    def run(self, prompts: list[list[int]], new_tokens: int) -> dict[str, float]:
        memory, base = self.api.llama_get_memory(self.context), len(self.shared)
        start = time.perf_counter()
        for sequence in range(len(prompts)):
            self.api.llama_memory_seq_rm(memory, sequence, -1, -1)
            if base:
                self.api.llama_memory_seq_cp(memory, self.sequences, sequence, -1, -1)
        tokens = self.decode(
            [(s, base + i, t, i == len(p) - 1) for s, p in enumerate(prompts) for i, t in enumerate(p)]
        )
        first = time.perf_counter()
        for step in range(new_tokens - 1):
            tokens = self.decode([(s, base + len(p) + step, tokens[s], True) for s, p in enumerate(prompts)])
        decoded = len(prompts) * (new_tokens - 1)
        return {"prompt": sum(map(len, prompts)) / (first - start), "decode": decoded / (time.perf_counter() - first)}


def load(engine: str, model: str, sequences: int, context: int, shared: int = 0) -> Pipeline | LlamaCpp:
    kind = LlamaCpp if engine.startswith("llama.cpp") else Pipeline
    runner = kind(engine, model, sequences, context, random_tokens(shared))
    runner.run([random_tokens(8)], 4)
    return runner


def single(engine: str, model: str) -> dict[str, float]:
    """A 512-token prompt; then 64 tokens after a short one."""
    runner = load(engine, model, 1, 1024)
    return {
        "prompt": runner.run([random_tokens(512)], 2)["prompt"],
        "decode": runner.run([random_tokens(8)], 65)["decode"],
    }


def batch(engine: str, model: str) -> dict[str, float]:
    """16 sequences decoding together after 64-token prompts."""
    return {"decode": load(engine, model, 16, 256).run([random_tokens(64) for _ in range(16)], 33)["decode"]}


def long(engine: str, model: str) -> dict[str, float]:
    """A 4,096-token prompt and 32 tokens after it."""
    return load(engine, model, 1, 4352).run([random_tokens(4096)], 33)


def shared(engine: str, model: str) -> dict[str, float]:
    """24 requests, 8 at a time: one 273-token system prompt, 20 to 220 tokens of their own, 64 generated."""
    runner = load(engine, model, 8, 768, shared=273)
    waves = [[random_tokens(length) for length in rng.integers(20, 220, 8)] for _ in range(3)]
    began = time.perf_counter()
    for prompts in waves:
        runner.run(prompts, 64)
    return {"generated": 24 * 64 / (time.perf_counter() - began)}


def start(engine: str, model: str) -> dict[str, float]:
    """From text to one token. The caller times the whole process."""
    if engine == "relume":
        import relume

        relume.LLMPipeline(model, "CPU", cache_dir=CACHE_DIR).generate(
            "Hello", max_new_tokens=1, apply_chat_template=False
        )
    elif engine == "openvino":
        import openvino_genai

        pipeline = openvino_genai.LLMPipeline(model, "CPU", CACHE_DIR=CACHE_DIR + "-openvino")
        pipeline.generate("Hello", max_new_tokens=1, apply_chat_template=False)
    else:
        import llama_cpp

        llama_cpp.Llama(model, n_ctx=2048, n_threads=THREADS, n_threads_batch=THREADS, verbose=False)(
            "Hello", max_tokens=1
        )
    return {}


def picture(engine: str, model: str) -> dict[str, float]:
    """First token about a 640x200 picture (SmolVLM cuts it into 8 tiles and an overview), in pictures a minute."""
    from PIL import Image

    pixels = rng.integers(0, 256, (200, 640, 3), dtype=np.uint8)
    tower = str(Path(model).with_name("mmproj-smolvlm-f16.gguf"))
    if engine == "relume":
        import relume

        pipeline = relume.VLMPipeline(model, "CPU", mmproj=tower, cache_dir=CACHE_DIR)
        began = time.perf_counter()
        tokens = pipeline.generate(QUESTION, images=[pixels], max_new_tokens=1).perf_metrics.get_num_input_tokens()
    else:
        import llama_cpp
        from llama_cpp.llama_chat_format import MTMDChatHandler

        handler, png = MTMDChatHandler(tower, verbose=False), io.BytesIO()
        options = {"n_threads": THREADS, "n_threads_batch": THREADS, "flash_attn": engine.endswith("+flash")}
        llama = llama_cpp.Llama(model, chat_handler=handler, n_ctx=2048, verbose=False, **options)
        Image.fromarray(pixels).save(png, "PNG")
        url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
        began = time.perf_counter()
        tokens = llama.create_chat_completion([{"role": "user", "content": content}], max_tokens=1)["usage"][
            "prompt_tokens"
        ]
    if tokens < 9 * 64:
        raise SystemExit(f"the prompt has only {tokens} tokens: tiles were left out")
    return {"pictures": 60 / (time.perf_counter() - began)}


def ik(engine: str, workload: str, model: str) -> dict[str, float]:
    """ik_llama.cpp, through its own benchmark programs in the folder IK_BIN. "ik+rtr" repacks the weights at load."""
    repack = engine.endswith("+rtr")

    def output(program: str, options: str) -> str:
        command = [Path(os.environ["IK_BIN"], program).resolve(), "-m", Path(model).resolve(), "-t", str(THREADS)]
        with tempfile.TemporaryDirectory() as folder:  # it leaves a log where it runs
            return subprocess.check_output(
                [*command, *options.split()], cwd=folder, stderr=subprocess.STDOUT, text=True, errors="replace"
            )

    if workload == "batch":
        table = output("llama-batched-bench", f"-tb {THREADS} -c 4096 -npp 64 -ntg 32 -npl 16" + " -rtr" * repack)
        last_row = re.findall(r"^\|.*", table, re.MULTILINE)[-1]
        return {"decode": float(last_row.split("|")[8])}
    tests = {"single": "-p 512 -n 64", "long": "-p 4096 -n 0 -gp 4096,32"}[workload]
    rates = re.findall(r'"avg_ts": ([\d.]+)', output("llama-bench", f"-r 1 -rtr {int(repack)} -o json {tests}"))
    return dict(zip(("prompt", "decode"), map(float, rates), strict=True))


WORKLOADS = {workload.__name__: workload for workload in (single, batch, long, shared, start, picture)}

if __name__ == "__main__":
    name, work, file = sys.argv[1:]
    print(json.dumps(ik(name, work, file) if name.startswith("ik") else WORKLOADS[work](name, file)))
