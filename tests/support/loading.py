"""Shortcuts for the tests of loading and of the model cache."""

from relume.engine.graph_cache import GraphCache
from relume.engine.replay import Chunk
from relume.loading.loader import Loader
from relume.loading.model import load_model
from relume.loading.options import LoadOptions
from relume.loading.recipe import Recipe
from relume.models.families import plan_model
from relume.sources.resolve import resolve
from tests.support.passes import PlainRunner


def load(model, cache_dir=None, tokenizer=None, **options):
    return load_model(model, LoadOptions(**{"cache_dir": cache_dir, "threads": 1, **options}), tokenizer)


def read_recipe(checkpoint):
    return Recipe(plan_model(checkpoint), {})


def plain_weights(model, **options):
    return Loader(LoadOptions(**options)).load(resolve(model), "decoder", read_recipe, PlainBackend()).weights


def logit_bits(loaded):
    runner = PlainRunner(loaded.decoder, loaded.backend, GraphCache(), 1, 32)
    return b"".join(row.tobytes() for row in runner.run([Chunk([5, 40, 77, 200, 9], 0, [0], 5)]))


def entry_folders(cache_dir):
    return sorted(folder for folder in cache_dir.glob("relume-" + "[0-9a-f]" * 32) if folder.is_dir())


def flip_byte(path):
    """Change a bit in the middle of a file, in place."""
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        flipped = file.read(1)[0] ^ 1
        file.seek(-1, 1)
        file.write(bytes([flipped]))


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


class PlainBackend:
    """Keeps rows as files store them, and gives weights back as they came, so that tests can read them."""

    layout = "plain"
    prefers_bf16 = False

    def packed_size(self, stored_as, rows, columns):
        return rows * stored_as.row_bytes(columns)

    def pack(self, stored_as, rows, out):
        out[:] = rows.ravel()

    def matrix(self, parts):
        return parts

    def vector(self, values):
        return values
