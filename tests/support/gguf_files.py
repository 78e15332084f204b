"""Small GGUF files with any keys and tensors, written by the `gguf` package."""

import gguf


def write_gguf(path, keys=None, tensors=None, alignment=None, **options):
    """A tensor is an array, or a pair of raw bytes and their type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in (keys or {}).items():
        is_id = key.endswith("_token_id")
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_id else gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        data, stored_as = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
